"""The measurements of a padded batch, without its gaps."""

from typing import NamedTuple

import torch
from torch import Tensor


class SparseValues(NamedTuple):
    """What ``x`` [B,T,D] holds, as compressed rows: one for each real step, series after series.

    A variable stands at most once in a step, and a step's variables are in any order. A value of
    NaN is missing, as it is in ``x``.

    Example:
        >>> # One series of two steps: variables 7 and 2 are measured at the first, 7 at the second.
        >>> values, columns = torch.tensor([0.5, 1.0, -0.3]), torch.tensor([7, 2, 7])
        >>> x = SparseValues(values, columns, offsets=torch.tensor([0, 2, 3]))
    """

    values: Tensor  # float [measurements]
    columns: Tensor  # int64 [measurements]: each value's variable
    offsets: Tensor  # int64 [lengths.sum() + 1]: where each real step's measurements begin

    @classmethod
    def from_dense(cls, x: Tensor, lengths: Tensor | None = None) -> "SparseValues":
        """Collects the measurements of a padded batch.

        Args:
            x: Values [B,T,D], NaN where missing.
            lengths: [B], the number of real steps in each series. By default all have T.
        """
        steps = x.flatten(0, 1) if lengths is None else x[_real(lengths, x.shape[1])]
        observed = ~steps.isnan()
        offsets = torch.nn.functional.pad(observed.sum(1).cumsum(0), (1, 0))
        return cls(steps[observed], observed.nonzero()[:, 1], offsets)

    def dense(self, lengths: Tensor, steps: int, width: int) -> Tensor:
        """[B, steps, width], with NaN where missing and in the padding."""
        places = self.places(lengths, steps)
        x = self.values.new_full((len(lengths) * steps, width), torch.nan)
        return x.index_put((places, self.columns), self.values).unflatten(0, (len(lengths), steps))

    def places(self, lengths: Tensor, steps: int) -> Tensor:
        """Each measurement's step in the flattened [B, steps] batch."""
        real = _real(lengths, steps).flatten().nonzero()[:, 0]
        return real.repeat_interleave(self.offsets.diff(), output_size=self.values.shape[0])


def _real(lengths: Tensor, steps: int) -> Tensor:
    return torch.arange(steps, device=lengths.device) < lengths[:, None]
