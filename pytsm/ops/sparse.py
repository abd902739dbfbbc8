"""The measurements of a padded batch, without its gaps."""

from typing import NamedTuple

import torch
from torch import Tensor


class SparseValues(NamedTuple):
    """What ``x`` [B,T,D] holds, as compressed rows: one for each real step, series after series.

    A variable stands at most once in a step, and a step's variables are in any order.
    """

    values: Tensor  # float [measurements]
    columns: Tensor  # int64 [measurements]: each value's variable
    offsets: Tensor  # int64 [lengths.sum() + 1]: where each real step's measurements begin

    @classmethod
    def from_dense(cls, x: Tensor, lengths: Tensor) -> "SparseValues":
        """From ``x`` [B,T,D], in which NaN marks a missing value."""
        steps = x[torch.arange(x.shape[1], device=x.device) < lengths[:, None]]
        observed = ~steps.isnan()
        offsets = torch.nn.functional.pad(observed.sum(1).cumsum(0), (1, 0))
        return cls(steps[observed], observed.nonzero()[:, 1], offsets)

    def dense(self, lengths: Tensor, steps: int, width: int) -> Tensor:
        """[B, steps, width], with NaN where missing and in the padding."""
        real = torch.arange(steps, device=lengths.device) < lengths[:, None]
        places = real.flatten().nonzero()[:, 0].repeat_interleave(self.offsets.diff())
        x = self.values.new_full((len(lengths) * steps, width), torch.nan)
        return x.index_put((places, self.columns), self.values).unflatten(0, (len(lengths), steps))
