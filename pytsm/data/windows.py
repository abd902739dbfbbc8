"""Where windows lie. Both functions return each window's row, first step in it and length."""

from typing import Any

import numpy as np

from pytsm.data import clock
from pytsm.data.cells import offsets_of, ranges, run_starts

Spans = tuple[np.ndarray, np.ndarray, np.ndarray]


def by_steps(lengths: np.ndarray, size: int, stride: int) -> Spans:
    """Every full window of ``size`` steps."""
    counts = np.maximum((lengths - size) // stride + 1, 0)
    rows = np.repeat(np.arange(len(lengths)), counts)
    return rows, ranges(np.zeros_like(counts), counts) * stride, np.full(len(rows), size)


def by_duration(elapsed: np.ndarray, lengths: np.ndarray, size: int, stride: int) -> Spans:
    """Window k spans [k * stride, k * stride + size), up to the first to pass a row's last step.

    ``elapsed`` holds the rows' times one after another, each from its own origin. Only the k at
    which a step enters or leaves are visited, so a long gap costs nothing, and no window is empty
    or repeats the one before.
    """
    offsets = offsets_of(lengths)
    enters = np.maximum((elapsed - size) // stride + 1, 0)
    leaves = elapsed // stride + 1
    filled = lengths > 0
    lasts = offsets[1:][filled] - 1
    final = np.repeat(enters[lasts], lengths[filled])
    # Rows are laid on one axis of k, so that one sorted search serves them all.
    room = np.maximum(enters[lasts], leaves[lasts]) + 1
    if room.sum(dtype=np.float64) >= 2**62:
        raise ValueError("stride is too short for series this long; give a longer one")
    shift = np.repeat(offsets_of(room)[:-1], lengths[filled])
    inside = leaves <= final
    enters += shift
    leaves += shift
    changes = np.sort(np.concatenate([enters, leaves[inside]]), kind="stable")
    changes = changes[run_starts(changes)]
    firsts = np.searchsorted(leaves, changes, "right")
    counts = np.searchsorted(enters, changes, "right") - firsts
    firsts, counts = firsts[counts > 0], counts[counts > 0]
    rows = np.searchsorted(offsets, firsts, "right") - 1
    return rows, firsts - offsets[rows], counts


def window_shape(size: Any, stride: Any, times: np.ndarray) -> tuple[int, int, bool]:
    """Size and stride in steps or in nanoseconds, and whether they are durations."""
    stride = size if stride is None else stride
    given = {"size": size, "stride": stride}
    if all(isinstance(value, clock.Duration) for value in given.values()):
        size, stride = (int(clock.duration_ticks(v, times, name)) for name, v in given.items())
        return size, stride, True
    for name, value in given.items():
        if isinstance(value, clock.Duration) or not isinstance(value, int | np.integer):
            raise TypeError(
                "size and stride must both be whole numbers of steps, or both durations such as "
                f"'6h', not {size!r} and {stride!r}"
            )
        if value < 1:
            raise ValueError(f"{name} must be at least 1, not {value}")
    return int(size), int(stride), False
