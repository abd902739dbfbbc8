"""Joins two sets of series by id."""

from typing import Any

import numpy as np
import pandas as pd

from pytsm.data import clock, names
from pytsm.data.cells import Cells, DenseCells, from_observed, run_starts
from pytsm.data.ids import places_of_ids, spelled
from pytsm.data.sequences import Sequences
from pytsm.data.visits import Visits


def joined(left: Sequences, right: Sequences, how: str) -> dict[str, Any]:
    """The arguments of ``Panel.of_series`` for :meth:`Panel.join`."""
    _check(left, right, how)
    places = places_of_ids(right.ids, pd.Index(left.ids))
    if len(left) and len(right) and np.all(places < 0):
        raise ValueError(
            f"the two have no id in common: they look like {names.preview(left.ids[:3])} and "
            f"{names.preview(right.ids[:3])}"
        )
    if how == "left":
        right, places = right[places >= 0], places[places >= 0]
    added = right.ids[places < 0]
    places[places < 0] = len(left) + np.arange(len(added))
    ids = left.ids
    if len(added):
        alike = ids.dtype.kind == added.dtype.kind
        ids = np.concatenate([ids, added] if alike else [spelled(ids), spelled(added)])

    series = np.concatenate(
        [np.repeat(np.arange(len(left)), left.lengths), np.repeat(places, right.lengths)]
    )
    times = np.concatenate([left.times, right.times])
    # Steps that share a time on one side stay apart, so that no value is merged with another.
    repeats = np.concatenate([_repeat_numbers(left), _repeat_numbers(right)])
    # With one key for series and time, each side is a sorted run, and sorting just merges the two.
    ranks, distinct = pd.factorize(clock.ticks(times), sort=True)
    keys = series * len(distinct) + ranks
    order = np.lexsort([repeats, keys])
    fresh = run_starts(keys[order], repeats[order])
    new_step = np.empty(len(order), np.int64)
    new_step[order] = np.cumsum(fresh) - 1

    static, new_names = _static(left, right, places, len(ids)), _added_names(left, right)
    occurrences = new_names if isinstance(right, Visits) else getattr(right, "occurrences", ())
    return {
        "times": times[order[fresh]],
        "cells": _cells(left, right, new_step, int(fresh.sum())),
        "ids": ids,
        "lengths": np.bincount(series[order[fresh]], minlength=len(ids)),
        "variables": (*left.column_names, *new_names),
        "occurrences": frozenset([*getattr(left, "occurrences", ()), *occurrences]),
        "_static": static.to_numpy(np.float32),
        "static_names": tuple(static.columns),
        "timezone": left.timezone,
        "numbering": None if len(added) else left.numbering,
        "whole": left.whole and right.whole,
        "filled_from_future": left.filled_from_future or right.filled_from_future,
        "bin_ticks": max(left.bin_ticks, right.bin_ticks),
    }


def _cells(left: Sequences, right: Sequences, new_step: np.ndarray, count: int) -> Cells:
    """Both sides' columns on ``count`` steps. ``new_step`` places left's steps, then right's."""
    left_steps, right_steps = np.split(new_step, [left.lengths.sum()])
    boundary = len(left.column_names)
    width = boundary + len(right.column_names)
    if all(isinstance(side.storage.cells, DenseCells) for side in (left, right)):
        table = np.full((count, width), np.nan, np.float32)
        table[left_steps, :boundary] = left.storage.cells.dense(left.stored_steps())
        table[right_steps, boundary:] = right.storage.cells.dense(right.stored_steps())
        return DenseCells(table)
    ours, theirs = left.measurements(), right.measurements()
    steps = np.concatenate([left_steps[ours.steps], right_steps[theirs.steps]])
    columns = np.concatenate([ours.columns, theirs.columns + boundary])
    values = np.concatenate([ours.values, theirs.values])
    order = np.argsort(steps, kind="stable")
    return from_observed(steps[order], columns[order], values[order], count, width)


def _check(left: Sequences, right: Sequences, how: str) -> None:
    if not isinstance(right, Sequences):
        raise TypeError(f"join takes a Panel or Visits, not {type(right).__name__}")
    if how not in ("outer", "left"):
        raise ValueError(f"how must be 'outer' or 'left', not {how!r}")
    for side in (left, right):
        if side.prediction_times is not None or len(np.unique(side.groups)) < len(side):
            raise ValueError("join needs whole series; join first, and then cut rows from them")
    if _kind_of_time(left) != _kind_of_time(right):
        raise ValueError(
            f"the times are {_kind_of_time(left)} on one side and {_kind_of_time(right)} on the "
            "other; read both with the same origin= and timezone="
        )


def _added_names(left: Sequences, right: Sequences) -> list[str]:
    """The names of ``right``'s columns. A code that is also a variable stays apart from it."""
    added = list(right.column_names)
    if isinstance(right, Visits):
        taken = names.positions(added, left.column_names) >= 0
        added = [
            f"{code}:occurred" if clash else code for code, clash in zip(added, taken, strict=True)
        ]
    places = names.positions(added, left.column_names)
    if np.any(places >= 0):
        shared = [left.column_names[place] for place in places[places >= 0]]
        raise ValueError(f"both have {names.preview(shared)}; rename or leave out one side's")
    return added


def _kind_of_time(data: Sequences) -> str:
    dates = "datetimes with a time zone" if data.timezone else "datetimes without a time zone"
    return {"M": dates, "m": "durations"}.get(data.starts.dtype.kind, "numbers")


def _repeat_numbers(data: Sequences) -> np.ndarray:
    """For each step, how many steps before it in its row have the same time."""
    fresh = run_starts(np.repeat(np.arange(len(data)), data.lengths), data.times)
    steps = np.arange(len(fresh))
    return steps - np.maximum.accumulate(np.where(fresh, steps, 0))


def _static(left: Sequences, right: Sequences, places: np.ndarray, count: int) -> pd.DataFrame:
    """The static features of both. One that both have must agree wherever both know it."""
    ours = pd.DataFrame(left.static, columns=list(left.static_names)).reindex(range(count))
    theirs = pd.DataFrame(right.static, places, list(right.static_names)).reindex(range(count))
    for name, column in theirs.items():
        if name in ours and ((ours[name] - column).abs() > 0).any():
            raise ValueError(f"the two disagree on the static feature {name!r}; leave one out")
        ours[name] = ours[name].fillna(column) if name in ours else column
    return ours
