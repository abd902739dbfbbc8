"""Checks the arrays from which a Panel or Visits is built."""

from typing import Any

import numpy as np
import pandas as pd

from pytsm.data import clock, names


def to_numpy(array: Any) -> np.ndarray:
    """Tensors on any device, masked arrays and anything that NumPy reads."""
    if hasattr(array, "detach"):
        array = array.detach().cpu()
        return (array.float() if "bfloat16" in str(array.dtype) else array).numpy()
    if np.ma.isMaskedArray(array):
        return np.ma.filled(array.astype(float), np.nan)
    return np.asarray(array)


def as_values(array: Any, argument: str) -> np.ndarray:
    """Contiguous float32, without a copy where it is that already."""
    try:
        given = to_numpy(array)
        if given.dtype.kind not in "biufO":
            raise TypeError(f"its dtype is {given.dtype}")
        with np.errstate(over="ignore"):
            return np.asarray(given, np.float32, order="C")
    except (TypeError, ValueError) as error:
        raise TypeError(f"{argument} must be one array of real numbers: {error}") from None


def refuse_infinite(values: np.ndarray, argument: str) -> None:
    infinite = np.isinf(values)
    if infinite.any():
        place = np.argwhere(infinite)[0].tolist()
        raise ValueError(
            f"{argument}{place} is infinite or too large for float32; mark a missing value with NaN"
        )


def as_ids(ids: Any, count: int) -> np.ndarray:
    """Distinct ids as int64 or as text."""
    if ids is None:
        return np.arange(count)
    ids = to_numpy(ids)
    if ids.shape != (count,):
        raise ValueError(f"ids must have shape ({count},), one for each series, not {ids.shape}")
    if pd.isna(ids).any():
        raise ValueError("ids holds a missing value; every series needs an id")
    if pd.api.types.infer_dtype(ids) in ("integer", "empty"):
        ids = ids.astype(np.int64)
    else:
        ids = np.array([str(id) for id in ids], object)
    repeated = ids[pd.Index(ids).duplicated()]
    if len(repeated):
        raise ValueError(f"ids repeats {names.preview(repeated[:1])}; give each series its own")
    return ids


def as_lengths(lengths: Any, count: int, steps: int) -> np.ndarray:
    if lengths is None:
        return np.full(count, steps)
    lengths = to_numpy(lengths)
    if lengths.shape != (count,) or (count and lengths.dtype.kind not in "iu"):
        raise ValueError(
            f"lengths must be {count} whole numbers, not {lengths.dtype} of shape {lengths.shape}"
        )
    if np.any((lengths < 0) | (lengths > steps)):
        raise ValueError(f"lengths must lie between 0 and the number of steps, {steps}")
    return lengths.astype(np.int64)


def check_times(times: np.ndarray, lengths: np.ndarray) -> None:
    """``times`` holds all series' steps, one series after another."""
    series = np.repeat(np.arange(len(lengths)), lengths)
    unknown = np.isnat(times) if clock.is_clock(times) else ~np.isfinite(times)
    if unknown.any():
        raise ValueError(
            f"times of series {series[unknown.argmax()]} hold a missing or infinite value; "
            "every step needs a time, and lengths= marks the padding"
        )
    backwards = (times[1:] < times[:-1]) & (series[1:] == series[:-1])
    if backwards.any():
        raise ValueError(
            f"times run backwards in series {series[backwards.argmax()]}; "
            "sort its steps by time, or mark the padding with lengths="
        )
