"""Draws the filters that describe the shape of dense series."""

import numpy as np

from pytsm.ops.filters import FILTERS, TAPS, THRESHOLDS, Banks, responses, signals_of
from pytsm.ops.running import StoredRows

_SAMPLE_STEPS = 1 << 15  # thresholds come from rows with about this many steps in all
_RESPONSES = 256  # and from this many steps of those rows
_REACH = 1.5  # the widest filter spans this many typical rows, so that it also sees their start


def draw_banks(stored: StoredRows, variables: np.ndarray, centers: np.ndarray, count: int) -> Banks:
    """``count`` random banks on these variables, with thresholds that the rows often cross.

    The rows should be in random order. Any first few banks are a fair sample of them all.
    """
    rng = np.random.default_rng(0)
    chosen = np.sort(rng.permutation(len(variables))[:count])
    steps = np.median(stored.lengths)
    dilations = (max(_REACH * steps / (TAPS - 1), 1) ** rng.random(count)).astype(np.int64)
    # A filter counts once half or all of its taps are inside the row, where rows are long enough.
    skips = dilations * rng.choice([TAPS // 2 - 1, TAPS - 1], count)
    skips[skips > 0.8 * steps] = 0
    # The taps add up to 0, so a filter is blind to a series' level.
    signs = np.tile(np.array([1, -1], np.float32), (count, FILTERS, TAPS // 2))
    banks = Banks(
        variables[chosen],
        centers[chosen].astype(np.float32),
        reads=np.resize(np.arange(len(chosen)), count),
        dilations=dilations,
        skips=skips,
        weights=rng.permuted(signs, axis=2).transpose(0, 2, 1).copy(),
        thresholds=np.empty((count, THRESHOLDS, FILTERS), np.float32),
    )
    if count:
        _place_thresholds(stored, banks, rng)
    return banks


def _place_thresholds(stored: StoredRows, banks: Banks, rng: np.random.Generator) -> None:
    """Gives each filter one random quantile of its responses in each quarter of their range."""
    rows = np.flatnonzero(np.cumsum(stored.lengths) - stored.lengths < _SAMPLE_STEPS)
    owners, steps = stored.steps_of(rows)
    signals, ages = signals_of(stored, owners, steps, banks), steps - stored.firsts[owners]
    for bank, slot in enumerate(banks.reads):
        counted = np.flatnonzero(ages >= min(banks.skips[bank], ages.max()))
        places = counted[rng.integers(len(counted), size=_RESPONSES)]
        found = responses(
            signals[:, slot], places, ages[places], banks.dilations[bank], banks.weights[bank]
        )
        found.sort(axis=0)
        levels = (np.arange(THRESHOLDS)[:, None] + rng.random((THRESHOLDS, FILTERS))) / THRESHOLDS
        # A flat stretch repeats one response, which rounding must not carry across a threshold.
        margin = 1e-3 * (found[-_RESPONSES // 10] - found[_RESPONSES // 10])
        banks.thresholds[bank] = np.take_along_axis(found, (levels * _RESPONSES).astype(int), 0)
        banks.thresholds[bank] += margin
