"""What a search must know of a history: each variable's spread, and how long its steps are.

Series ``s`` is the steps from ``firsts[s]`` to ``firsts[s] + lengths[s]``.
"""

from typing import NamedTuple

import numpy as np
import torch

from pytsm.ops import backends

_REFERENCE_STEPS = 1 << 16  # read at a time


class Moments(NamedTuple):
    """Of each variable's observed values, as float64 [variables]."""

    observed: np.ndarray
    mean: np.ndarray
    squares: np.ndarray  # the summed squared deviations from the mean

    @classmethod
    def pooled(cls, parts: np.ndarray) -> "Moments":
        """The moments of the whole, from those of its parts [parts, 3, variables]."""
        counts, means, squares = parts.swapaxes(0, 1)
        count = counts.sum(0)
        # Measured from one part's mean, so that a constant keeps a spread of exactly 0.
        origin = np.take_along_axis(means, counts.argmax(0)[None], 0)[0]
        mean = origin + (counts * (means - origin)).sum(0) / np.maximum(count, 1)
        return cls(count, mean, (squares + counts * (means - mean) ** 2).sum(0))

    @property
    def spread(self) -> np.ndarray:
        """The population standard deviation; 1 where that is 0 or nothing was observed."""
        return np.sqrt(np.where(self.squares > 0, self.squares / np.maximum(self.observed, 1), 1))


def column_moments(
    table: np.ndarray, columns: np.ndarray, firsts: np.ndarray, lengths: np.ndarray
) -> Moments:
    """The moments of these columns of a float32 ``table`` [steps, width], where NaN is missing."""
    if kernels := backends.cpu_kernels():
        buffers = {"table": table, "columns": columns, "firsts": firsts, "lengths": lengths}
        sizes = *table.shape, len(columns), len(firsts)
        return Moments.pooled(kernels.column_moments(buffers, *sizes, torch.get_num_threads()))
    parts = [np.zeros((3, len(columns)))]
    for first, end in zip(firsts, firsts + lengths, strict=True):
        for start in range(first, end, _REFERENCE_STEPS):
            block = table[start : min(start + _REFERENCE_STEPS, end), columns].astype(float)
            count = (block == block).sum(0)
            mean = np.nansum(block, 0) / np.maximum(count, 1)
            parts.append(np.stack([count, mean, np.nansum((block - mean) ** 2, 0)]))
    return Moments.pooled(np.stack(parts))


def step_range(ticks: np.ndarray, firsts: np.ndarray, lengths: np.ndarray) -> tuple[float, float]:
    """The shortest and the longest time from a step to its series' next; (inf, 0) without any."""
    whole = ticks.dtype.kind == "i"
    if kernels := backends.cpu_kernels():
        kernel = kernels.whole_step_ranges if whole else kernels.float_step_ranges
        buffers = {"ticks": ticks, "firsts": firsts, "lengths": lengths}
        shortest, longest = kernel(buffers, len(ticks), len(firsts), torch.get_num_threads()).T
        return float(shortest.min()), float(longest.max())
    shortest, longest = np.inf, 0.0
    for first, length in zip(firsts[lengths > 1], lengths[lengths > 1], strict=True):
        steps = np.diff(ticks[first : first + length]).view(np.uint64 if whole else np.float64)
        shortest, longest = min(shortest, float(steps.min())), max(longest, float(steps.max()))
    return shortest, longest
