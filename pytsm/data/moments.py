"""Prediction times: brings a caller's times to the clock of the data, and subtracts times."""

from typing import Any

import numpy as np
import pandas as pd

from pytsm.data import arrays, clock, names


def like(times: Any, stored: np.ndarray, zone: str | None) -> np.ndarray:
    """``times`` as a one-dimensional array of the kind of ``stored``, in UTC if that is zoned."""
    if not isinstance(times, pd.Series | pd.Index):
        times = np.atleast_1d(arrays.to_numpy(times))
    if times.ndim != 1:
        raise ValueError(f"times must be one time or a list of them, not of shape {times.shape}")
    given = pd.Index(times).infer_objects()
    if not len(given):
        return stored[:0]
    if given.hasnans:
        raise ValueError("times holds a missing value; every row needs a time")
    kind = stored.dtype.kind
    try:
        if (given.dtype.kind in "iuf") == clock.is_clock(stored):
            raise TypeError
        if kind == "M":
            given = pd.to_datetime(given, format="ISO8601")
        elif kind == "m":
            if given.dtype.kind == "O" and pd.to_numeric(given, errors="coerce").notna().any():
                raise TypeError  # pandas would take "24" for nanoseconds
            given = pd.to_timedelta(given)
    except (TypeError, ValueError):
        wanted = {
            "M": "datetimes, such as '2024-03-01 08:00'. To count from an event such as "
            "admission, read the data with origin=",
            "m": "durations, such as '24h'",
        }.get(kind, "numbers")
        raise ValueError(
            f"times holds {names.preview(given[:2])}, but the data's times are {wanted}"
        ) from None
    if kind == "M" and given.tz is None and zone is not None:
        given = given.tz_localize(zone)
    elif kind == "M" and given.tz is not None and zone is None:
        raise ValueError("times have a time zone, and the data has none; read it with timezone=")
    result = clock.as_times(given)[0]
    if result.dtype.kind == "f" and not np.isfinite(result).all():
        raise ValueError("times holds an infinite value")
    return result


def difference(later: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """``later - earlier`` in ticks. Whole ticks come unsigned, which holds any span of dates."""
    ticks = later - earlier
    return ticks.view(np.uint64) if ticks.dtype.kind == "i" else ticks


def earlier(ticks: np.ndarray, span: float) -> np.ndarray:
    """``ticks - span``, which stops at the earliest time that whole ticks can hold."""
    if ticks.dtype.kind == "f" or span != int(span):
        return ticks - span
    span = min(int(span), np.iinfo(np.int64).max)
    return np.maximum(ticks, np.iinfo(np.int64).min + span) - span


def count_until(
    ticks: np.ndarray, firsts: np.ndarray, lengths: np.ndarray, limits: np.ndarray
) -> np.ndarray:
    """How many of each row's steps are no later than its limit, by a binary search of all rows."""
    low, high = firsts, firsts + lengths
    for _ in range(int(lengths.max(initial=0)).bit_length()):
        middle = (low + high) // 2
        inside = (low < high) & (ticks.take(middle, mode="clip") <= limits)
        low, high = np.where(inside, middle + 1, low), np.where(inside, high, middle)
    return low - firsts
