"""A series as a fixed vector of statistics, for a network to read."""

import torch
from torch import Tensor

from pytsm.ops.summary import summary

_SMALLEST_SPREAD = 0.05  # keeps the logarithms of a constant variable near the others'


def summarize(x: Tensor, lengths: Tensor | None = None, segments: int = 0) -> Tensor:
    """Features [B, 7 + segments, D] of ``x`` [B,T,D], which should be scaled to about 1.

    They are each variable's mean, last, smallest and largest value; the logarithms of its spread,
    its mean change between observations and its number of observations; and how far it lies above
    its mean in each of ``segments`` equal runs of steps. NaN marks a missing value.
    """
    statistics = summary(x, lengths, max(segments, 1))[:, : 7 + segments]
    levels, variance, roughness, count, shape = statistics.split([4, 1, 1, 1, segments], dim=1)
    spread = 0.5 * (variance + _SMALLEST_SPREAD**2).log()
    return torch.cat(
        [levels, spread, (roughness + _SMALLEST_SPREAD).log(), count.log1p(), shape], 1
    )
