"""Keeps the best of each set of overlapping hits."""

import numpy as np
import torch

from pytsm.ops import backends


def collapse_reference(
    groups: np.ndarray, starts: np.ndarray, ends: np.ndarray, real: np.ndarray, k: int
) -> np.ndarray:
    """:func:`collapse` in plain NumPy."""
    kept, free, rows = np.zeros_like(real), real.copy(), np.arange(len(real))[:, None]
    for _ in range(k):
        if not free.any():
            break
        best = rows, free.argmax(1, keepdims=True)
        kept[best] |= free[best]
        free &= (groups != groups[best]) | (starts > ends[best]) | (ends < starts[best])
    return kept


def collapse(
    groups: np.ndarray, starts: np.ndarray, ends: np.ndarray, real: np.ndarray, k: int
) -> np.ndarray:
    """Which candidates [Q,C], best first, to keep: at most ``k`` of the ``real`` ones a query.

    One is kept unless its span, from ``start`` to ``end`` inclusive, meets that of a better kept
    one of its group. Groups and times are int64.
    """
    if not (kernels := backends.cpu_kernels()):
        return collapse_reference(groups, starts, ends, real, k)
    kept, columns = real.copy(), {"groups": groups, "starts": starts, "ends": ends}
    buffers = {name: np.ascontiguousarray(column) for name, column in columns.items()}
    kernels.collapse(buffers | {"kept": kept}, *kept.shape, k, torch.get_num_threads())
    return kept
