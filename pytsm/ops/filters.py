"""The shape of a dense series: how often dilated filters respond above their thresholds.

The idea is that of ROCKET and MiniRocket (Dempster, Petitjean, Schmidt and Webb). These filters
only look back, so that rows that share a first step are served in one pass.
"""

from typing import NamedTuple

import numpy as np
import torch

from pytsm.ops import backends
from pytsm.ops.filling import latest_lines
from pytsm.ops.running import StoredRows

TAPS, FILTERS, THRESHOLDS = 10, 16, 4
BANK_WIDTH = THRESHOLDS * FILTERS


class Banks(NamedTuple):
    """Sets of ``FILTERS`` filters, each set on one variable and with one dilation."""

    variables: np.ndarray  # int64 [V], distinct
    centers: np.ndarray  # float32 [V]: a variable's value before its first measurement
    reads: np.ndarray  # int64 [banks]: places in `variables`
    dilations: np.ndarray  # int64 [banks]: steps between neighbouring taps
    skips: np.ndarray  # int64 [banks]: how many of a row's first steps do not count
    weights: np.ndarray  # float32 [banks, TAPS, FILTERS]; tap 0 is the newest step
    thresholds: np.ndarray  # float32 [banks, THRESHOLDS, FILTERS]


def signals_of(
    stored: StoredRows, owners: np.ndarray, steps: np.ndarray, banks: Banks
) -> np.ndarray:
    """float32 [steps, V]: each variable's latest value in its row, less its center; else zero."""
    places, columns, values = stored.cells.observed(steps)
    slots = np.full(stored.variables, -1)
    slots[banks.variables] = np.arange(len(banks.variables))
    read = slots[columns] >= 0
    cells = places[read], slots[columns[read]]
    signals = np.zeros((len(steps), len(banks.variables)), np.float32)
    signals[cells] = values[read] - banks.centers[cells[1]]
    seen = np.zeros(signals.shape, bool)
    seen[cells] = seen[np.searchsorted(owners, owners)] = True  # no value passes a row's first step
    return np.take_along_axis(signals, latest_lines(seen), axis=0)


def responses(
    signal: np.ndarray, steps: np.ndarray, ages: np.ndarray, dilation: int, weights: np.ndarray
) -> np.ndarray:
    """[steps, FILTERS] at ``steps`` of ``signal``, which are ``ages`` steps into their rows."""
    lags = np.arange(TAPS)[:, None] * dilation
    taps = np.where(lags <= ages, signal.take(steps - lags, mode="clip"), 0)
    return np.add.reduce(taps[:, :, None] * weights[:, None])  # tap by tap, as the kernel adds


def filters_reference(stored: StoredRows, banks: Banks, features: np.ndarray, start: int) -> None:
    """:func:`filters` in plain NumPy, which computes each row by itself."""
    features[:, start : start + len(banks.reads) * BANK_WIDTH] = np.nan
    for chunk in stored.chunks():
        owners, steps = stored.steps_of(chunk)
        signals = signals_of(stored, owners, steps, banks)
        places, ages = np.arange(len(steps)), steps - stored.firsts[owners]
        rows, firsts = np.unique(owners, return_index=True)
        for bank, slot in enumerate(banks.reads if len(rows) else ()):
            found = responses(
                signals[:, slot], places, ages, banks.dilations[bank], banks.weights[bank]
            )
            above = (found[:, None] > banks.thresholds[bank]).reshape(len(steps), BANK_WIDTH)
            counted = (ages >= banks.skips[bank])[:, None]
            counts = np.add.reduceat(above & counted, firsts, dtype=np.int64)
            totals = np.add.reduceat(counted, firsts, dtype=np.int64)
            first = start + bank * BANK_WIDTH
            features[rows, first : first + BANK_WIDTH] = counts / np.where(totals, totals, np.nan)


def filters(stored: StoredRows, banks: Banks, features: np.ndarray, start: int) -> None:
    """Writes the share of each row's steps at which each filter exceeds each of its thresholds.

    The shares go to ``banks * BANK_WIDTH`` columns of ``features``, float32 [rows, width], from
    ``start`` on. A gap takes the last value before it. A row without steps that count gets NaN.
    """
    if not (kernels := backends.cpu_kernels()):
        return filters_reference(stored, banks, features, start)
    buffers, sizes = stored.for_kernel()
    buffers |= banks._asdict() | {"features": features}
    shape = len(banks.reads), len(banks.variables), features.shape[1], start
    kernels.filters(buffers, sizes, *shape, torch.get_num_threads())
