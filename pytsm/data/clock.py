"""Kinds of time: float64, int64, and nanosecond datetimes and durations."""

import datetime
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

Duration = str | datetime.timedelta | np.timedelta64
NANOSECONDS = 1e9  # in a second


def is_clock(times: np.ndarray) -> bool:
    return times.dtype.kind in "Mm"


def ticks(times: np.ndarray) -> np.ndarray:
    """The times as plain numbers, without a copy."""
    return times.view(np.int64) if is_clock(times) else times


def as_times(times: Any) -> tuple[np.ndarray, str | None]:
    """An array of one of the four kinds, and its time zone. Zoned times come back in UTC."""
    zone = None
    if getattr(getattr(times, "dtype", None), "tz", None) is not None:
        zone = pa.timestamp("ns", times.dtype.tz).tz
        times = pd.DatetimeIndex(times).tz_convert(None)
    times = np.asarray(times)
    if times.dtype.kind in "iu":
        return times.astype(np.int64), None
    if times.dtype.kind == "f":
        return times.astype(np.float64), None
    if not is_clock(times):
        raise TypeError(f"times must be numbers or datetime64, not {times.dtype}")
    if out_of_range(times).any():
        raise ValueError("times must lie between the years 1678 and 2261")
    return times.astype(f"{times.dtype.kind}8[ns]"), zone


def out_of_range(times: np.ndarray) -> np.ndarray:
    """Which datetimes or durations nanoseconds cannot hold."""
    if np.datetime_data(times.dtype)[0] == "ns":
        return np.zeros(times.shape, bool)
    seconds = times.astype(f"{times.dtype.kind}8[s]").view(np.int64)
    return (np.abs(seconds) > np.iinfo(np.int64).max // 10**9) & ~np.isnat(times)


def with_zone(times: np.ndarray, zone: str | None) -> Any:
    """The times as a table column shows them."""
    return times if zone is None else pd.DatetimeIndex(times, tz="UTC").tz_convert(zone)


def duration_ticks(duration: Duration | float, times: np.ndarray, name: str) -> float:
    """A positive duration in the ticks of ``times``. For datetimes a number means seconds."""
    span: float
    if isinstance(duration, Duration):
        if not is_clock(times):
            raise ValueError(
                f"{name}={duration!r} is a duration, but the times are plain numbers; "
                "give a number, or read them as datetimes, with time_format='unix' for Unix times"
            )
        try:
            if isinstance(duration, str) and not any(c.isalpha() or c == ":" for c in duration):
                raise ValueError("no unit")
            span = pd.Timedelta(duration).value
        except ValueError:
            raise ValueError(
                f"{name}={duration!r} is not a duration; write one like '90s', '6h' or '2D'"
            ) from None
    else:
        span = round(duration * NANOSECONDS) if is_clock(times) else duration
    if not 0 < span < np.inf:
        raise ValueError(f"{name} must be positive, not {duration!r}")
    return span
