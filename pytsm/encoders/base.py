"""What an encoder is, and a user's own module as one."""

import copy

import torch
from torch import Tensor, nn

from pytsm.features.batch import Batch


class Encoder(nn.Module):
    """Turns each series of a :class:`Batch` into a vector of ``width`` numbers.

    In eval mode a series' vector does not depend on the others, and is finite for one without
    steps. A ``causal`` encoder also gives the vector after every step, from that step and earlier
    ones alone, so that rows which share a past are computed in one pass.

    An estimator's ``encoder`` option takes a subclass, or any other module with these methods.

    Example:
        >>> class Mean(pytsm.encoders.Encoder):
        ...     def forward(self, batch):
        ...         return batch.x.nanmean(1).nan_to_num()
        >>> model = pytsm.Classifier(encoder=Mean())
    """

    width: int
    causal: bool = False
    takes_sparse: bool = False  # whether it is quicker on ``SparseValues`` where data is sparse

    def forward(self, batch: Batch) -> Tensor:
        """[B, width]. If causal: the last of ``steps``, or zeros for a series without steps."""
        raise NotImplementedError

    def steps(self, batch: Batch) -> Tensor:
        """[B, T, width], if the encoder is causal."""
        raise NotImplementedError

    def of_rows(self, batch: Batch) -> Tensor:
        """[R, width]: the vector of each row, whether or not rows share their series."""
        if batch.owners is None or batch.ends is None:
            return self(batch)
        steps = self.steps(batch)
        places = batch.owners * steps.shape[1] + (batch.ends - 1).clamp(min=0)
        # Where two rows end at one step, index_select's gradient would not repeat on a GPU.
        vectors = nn.functional.embedding(places, steps.flatten(0, 1))
        return vectors.masked_fill(batch.ends[:, None] == 0, 0)


class OwnEncoder(Encoder):
    """A copy of any module that turns a :class:`Batch` into [B, width]."""

    def __init__(self, module: nn.Module, width: int) -> None:
        super().__init__()
        self.module, self.width = copy.deepcopy(module), width
        self.causal = is_causal(module)
        self.takes_sparse = getattr(module, "takes_sparse", False)

    def forward(self, batch: Batch) -> Tensor:
        vectors = self.module(batch)
        return vectors.masked_fill(batch.lengths[:, None] == 0, 0) if self.causal else vectors

    def steps(self, batch: Batch) -> Tensor:
        return self.module.steps(batch)  # type: ignore[operator]


def is_causal(module: nn.Module) -> bool:
    return getattr(module, "causal", False) is True and hasattr(module, "steps")


def width_of(module: nn.Module, batch: Batch) -> int:
    """The width of a user's module, found by trying a copy of it on a batch."""
    with torch.no_grad():
        vectors = copy.deepcopy(module).to(batch.times.device).eval()(batch)
    if not (
        isinstance(vectors, Tensor) and vectors.dim() == 2 and len(vectors) == len(batch.times)
    ):
        given = list(vectors.shape) if isinstance(vectors, Tensor) else type(vectors).__name__
        raise ValueError(f"encoder must give a [series, width] tensor for a Batch, not {given}")
    if not vectors.isfinite().all():
        raise ValueError("encoder gives NaN; in batch.x, NaN marks missing values and padding")
    return vectors.shape[1]
