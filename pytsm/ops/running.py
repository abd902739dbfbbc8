"""Statistics of each variable of each row, as of the row's prediction time.

A row is a view of stored steps. The kernel serves all rows that share a first step in one pass, so
a row for each step of a series costs little more than writing its results.
"""

from typing import NamedTuple, Protocol

import numpy as np
import torch

from pytsm.ops import backends

# `change` is the last value less the one before, and `trend` is the least-squares slope.
OVERALL = (
    *("count", "last", "since_last", "mean", "min", "max"),
    *("first", "change", "std", "trend", "since_first"),
)
# A window holds the measurements that are younger than its span. `mean_before` is of the others.
WINDOWED = ("count", "mean", "min", "max", "mean_before")
MOST_WINDOWS = 8

_REFERENCE_STEPS = 1 << 16  # the reference reads about this many steps at a time


class StoredCells(Protocol):
    """``DenseCells`` or ``SparseCells``, whose fields the kernels read by name."""

    def observed(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]: ...


class StoredRows(NamedTuple):
    """Rows that are views of one long table of timed steps."""

    cells: StoredCells
    variables: int
    ticks: np.ndarray  # int64 or float64 [steps]
    ticks_per_unit: float
    firsts: np.ndarray  # int64 [rows]: each row's first stored step
    lengths: np.ndarray  # int64 [rows]
    waits: np.ndarray  # float64 [rows]: from a row's last step to its prediction time

    def for_kernel(self) -> tuple[dict[str, np.ndarray], dict[str, float]]:
        """The buffers and sizes that csrc/bindings/cpu/running.cpp takes."""
        arrays = {k: v for k, v in vars(self.cells).items() if isinstance(v, np.ndarray)}
        arrays |= {"firsts": self.firsts, "lengths": self.lengths, "waits": self.waits}
        arrays["whole_ticks" if self.ticks.dtype.kind == "i" else "real_ticks"] = self.ticks
        sizes = {"rows": len(self.firsts), "steps": len(self.ticks), "variables": self.variables}
        buffers = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        return buffers, sizes | {"ticks_per_unit": self.ticks_per_unit}

    def elapsed(self, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The time from the first step of each of ``rows`` to one of its stored ``steps``."""
        ticks = self.ticks[steps] - self.ticks[self.firsts[rows]]
        return (ticks.view(np.uint64) if ticks.dtype.kind == "i" else ticks) / self.ticks_per_unit

    def durations(self) -> np.ndarray:
        """float64 [rows]: the time from each row's first step to its prediction time."""
        rows = np.flatnonzero(self.lengths)
        durations = self.waits.copy()
        durations[rows] += self.elapsed(rows, self.firsts[rows] + self.lengths[rows] - 1)
        return durations

    def steps_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each step of these sorted rows: its row, and its stored step."""
        owners = np.repeat(rows, self.lengths[rows])
        places = np.arange(len(owners)) - np.searchsorted(owners, owners)
        return owners, self.firsts[owners] + places

    def chunks(self) -> list[np.ndarray]:
        """All rows, in groups that are small enough for a reference to read at once."""
        chunk = np.cumsum(self.lengths + self.variables) // _REFERENCE_STEPS
        return np.split(np.arange(len(chunk)), np.flatnonzero(np.diff(chunk)) + 1)


def _statistics(
    keys: np.ndarray, values: np.ndarray, ages: np.ndarray, size: int
) -> dict[str, np.ndarray]:
    """The ``OVERALL`` statistics, [size] each, of measurements sorted by key and then by time."""
    count = np.bincount(keys, minlength=size)
    first = np.cumsum(count) - count
    last = first + count - 1

    def total(terms: np.ndarray) -> np.ndarray:
        return np.bincount(keys, terms, size)

    def pick(array: np.ndarray, places: np.ndarray, needed: int = 1) -> np.ndarray:
        return np.append(array, np.nan)[np.where(count >= needed, places, -1)]

    low, high = np.full(size, np.nan), np.full(size, np.nan)
    with np.errstate(invalid="ignore", divide="ignore"):
        np.fmin.at(low, keys, values)
        np.fmax.at(high, keys, values)
        mean = total(values) / count
        deviations = values - mean[keys]
        times = ages[first[keys]] - ages
        times -= (total(times) / count)[keys]
        return {
            "count": count,
            "last": pick(values, last),
            "since_last": pick(ages, last),
            "mean": mean,
            "min": low,
            "max": high,
            "first": pick(values, first),
            "change": pick(values, last) - pick(values, last - 1, needed=2),
            "std": np.sqrt(total(deviations**2) / np.maximum(count - 1, 0)),
            "trend": total(times * deviations) / total(times**2),
            "since_first": pick(ages, first),
        }


def running_reference(
    stored: StoredRows,
    spans: np.ndarray,
    variables: np.ndarray,
    statistics: np.ndarray,
    features: np.ndarray,
) -> None:
    """:func:`running` in plain NumPy, which computes each row by itself."""
    durations = stored.durations()
    for rows in stored.chunks():
        owners, steps = stored.steps_of(rows)
        places, columns, values = stored.cells.observed(steps)
        keys = np.searchsorted(rows, owners)[places] * stored.variables + columns
        ages = (durations[owners] - stored.elapsed(owners, steps))[places]
        order = np.argsort(keys, kind="stable")
        keys, values, ages = keys[order], values[order].astype(float), ages[order]
        size = len(rows) * stored.variables
        overall = _statistics(keys, values, ages, size)
        results = [overall[name] for name in OVERALL]
        for span in spans:
            recent, earlier = (
                _statistics(keys[part], values[part], ages[part], size)
                for part in (ages < span, ages >= span)
            )
            recent["mean_before"] = earlier["mean"]
            results += [recent[name] for name in WINDOWED]
        table = np.stack(results, axis=1).reshape(len(rows), stored.variables, len(results))
        features[rows, : len(variables)] = table[:, variables, statistics]


def running(
    stored: StoredRows,
    spans: np.ndarray,
    variables: np.ndarray,
    statistics: np.ndarray,
    features: np.ndarray,
) -> None:
    """Writes statistic ``statistics[i]`` of variable ``variables[i]`` to ``features[:, i]``.

    Statistics are numbered as ``OVERALL``, followed by ``WINDOWED`` for each of ``spans``. One that
    has too few measurements is NaN. ``variables`` must be sorted. ``features`` is float32
    [rows, width], and its further columns are left as they are.
    """
    if not (kernels := backends.cpu_kernels()):
        return running_reference(stored, spans, variables, statistics, features)
    described, starts = np.unique(variables, return_index=True)
    buffers, sizes = stored.for_kernel()
    buffers |= {"spans": spans, "variables": described, "statistics": statistics}
    buffers |= {"bounds": np.append(starts, len(variables)), "features": features}
    shape = len(spans), len(described), features.shape[1]
    kernels.running(buffers, sizes, *shape, torch.get_num_threads())
