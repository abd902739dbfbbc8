"""GRU-D as an encoder."""

from typing import Any

import torch
from torch import Tensor, nn

from pytsm.encoders.base import Encoder
from pytsm.features.batch import Batch
from pytsm.nn.grud import GRUD
from pytsm.ops import backends
from pytsm.ops.sparse import SparseValues


class GRUDEncoder(Encoder):
    """Gives GRU-D's state as each series' vector.

    Args:
        variables: The number of variables or codes.
        hidden_size: The width of the state.
        duration: That of a typical row, in the unit of a batch's times.
        merge: The layer reads the mean of each run of this many steps. It reads a run only once the
            run is complete, so a row never sees its future.
        options: These go to ``pytsm.nn.GRUD``.

    Example:
        >>> vectors = GRUDEncoder(variables=12)(batch)
    """

    def __init__(
        self,
        variables: int,
        hidden_size: int = 64,
        duration: float = 1.0,
        merge: int = 1,
        **options: Any,
    ) -> None:
        super().__init__()
        self.layer = GRUD(variables, hidden_size, **options)
        self.width, self.causal = self.layer.output_size, not self.layer.bidirectional
        self.merge = merge
        # Gates that read the gaps themselves need them near 1, as the values are.
        self.time_unit = duration if hasattr(self.layer, "weight_dh") else None

    @property
    def takes_sparse(self) -> bool:  # type: ignore[override]
        """Whether the sparse kernel applies. Otherwise batches must be sized as padded ones."""
        has_kernel = self.layer.mean.is_cpu and backends.cpu_kernels() is not None
        return has_kernel and self.merge == 1 and not hasattr(self.layer, "weight_dh")

    def start_for_prediction(self) -> "GRUDEncoder":
        """Sets the starting weights from which a supervised model learns best.

        Values reach the gates' curved range at once, last values are trusted for long, and the
        pattern of gaps, which is easy to overfit, starts without a say.
        """
        for name, parameter in self.layer.named_parameters():
            match name.removesuffix("_reverse"):
                case "weight_ih":
                    nn.init.normal_(parameter, std=min(1.0, 1.75 / self.layer.input_size**0.5))
                case "weight_mh" | "weight_dh":
                    nn.init.zeros_(parameter)
                case "decay_x_weight":
                    nn.init.uniform_(parameter, 0.001, 0.01)
        return self

    def _series(self, batch: Batch) -> tuple[Tensor | SparseValues, Tensor, Tensor]:
        """The values, times and lengths that the layer reads."""
        times = batch.times / self.time_unit if self.time_unit else batch.times
        if self.merge == 1:
            return batch.values, times, batch.lengths
        x = batch.x
        if x.shape[1] < self.merge:  # no run is complete
            return x, times, torch.zeros_like(batch.lengths)
        runs = x[:, : x.shape[1] - x.shape[1] % self.merge].unflatten(1, (-1, self.merge))
        observed = torch.empty_like(runs)  # as floats, which add up more quickly than bools
        torch.eq(runs.detach(), runs.detach(), out=observed)
        means = runs.nansum(2) / observed.sum(2)  # NaN where a run has no value
        return means, times[:, self.merge - 1 :: self.merge], batch.lengths // self.merge

    def forward(self, batch: Batch) -> Tensor:
        return self.layer.final(*self._series(batch)).hidden

    def steps(self, batch: Batch) -> Tensor:
        states = self.layer(*self._series(batch))[0]
        if self.merge == 1:
            return states
        complete = torch.arange(1, batch.times.shape[1] + 1, device=states.device) // self.merge
        return nn.functional.pad(states, (0, 0, 1, 0)).index_select(1, complete)
