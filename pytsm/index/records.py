"""What goes into an index and what comes out, and the checks on the way in."""

import contextlib
import datetime
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

MAX_ID = 2**63 - 1
FILTER_COLUMNS = {"before": "times", "exclude_group": "groups"}  # what each filter reads
_UINT8 = np.dtype(np.uint8)

ArrayOrTensor: TypeAlias = np.ndarray | Tensor
Integers: TypeAlias = ArrayLike | set[int]  # one or several
Times: TypeAlias = ArrayLike | datetime.date  # integers or datetimes; one or several
# A checked search: "queries", and those of "before", "exclude_group" and "allow" that were given.
Question: TypeAlias = dict[str, Any]


class Batch(NamedTuple):
    """Rows of an index, as arrays or tensors. All columns but the codes are optional."""

    codes: Any  # uint8 [N, bits/8]
    ids: Any = None  # int64 [N]
    times: Any = None  # int64 [N]
    groups: Any = None  # int64 [N]
    payload: Any = None  # uint8 [N, any width], kept but never read


class Hits(NamedTuple):
    """The hits of a search, as [Q, k] arrays or tensors. A column that the index lacks is None."""

    distances: Any
    ids: Any
    times: Any = None
    groups: Any = None
    payload: Any = None


def _array(values: object) -> np.ndarray:
    if isinstance(values, Tensor):
        return values.numpy(force=True)
    return np.asarray(values)


def as_bytes(name: str, values: ArrayLike, width: int | None = None) -> np.ndarray:
    """A contiguous uint8 [N, width] array, which may share the caller's memory."""
    array = values if type(values) is np.ndarray else _array(values)
    if array.dtype != _UINT8:
        remedy = "; numpy.packbits(bits, axis=1) packs them" if width else ""
        raise TypeError(f"{name} must be uint8, not {array.dtype}{remedy}")
    if array.ndim != 2 or array.shape[1] == 0 or width not in (None, array.shape[1]):
        shape = f"[rows, {width}] for {8 * width} bits" if width else "[rows, bytes]"
        raise ValueError(f"{name} must have shape {shape}, not {list(array.shape)}")
    return np.ascontiguousarray(array)


def _nanoseconds(name: str, array: np.ndarray) -> np.ndarray:
    if np.isnat(array).any():
        raise ValueError(f"{name} holds a missing time (NaT); drop it or give it a time")
    with contextlib.suppress(OverflowError):  # newer NumPy raises where older wraps round
        nanoseconds = array.astype(f"{array.dtype.kind}8[ns]", copy=False)
        if nanoseconds is array or (nanoseconds.astype(array.dtype) == array).all():
            return nanoseconds.view(np.int64)
    raise ValueError(f"{name} must be whole nanoseconds within the years 1678 to 2261")


def _with_datetimes(values: object) -> np.ndarray:
    """Turns pandas' and Python's datetimes, which NumPy sees as objects, into datetime64 in UTC."""
    dtype = getattr(values, "dtype", None)
    if getattr(dtype, "tz", None):
        return np.asarray(values, dtype=dtype.base)  # type: ignore[union-attr]
    array = _array(values)
    if array.dtype != object or not all(hasattr(item, "isoformat") for item in array.flat):
        return array

    def convert(item: Any) -> np.datetime64:
        if hasattr(item, "to_datetime64"):
            return item.to_datetime64()
        offset = item.utcoffset() if hasattr(item, "utcoffset") else None
        return np.datetime64(item if offset is None else item.replace(tzinfo=None) - offset)

    return np.array([convert(item) for item in array.flat]).reshape(array.shape)


def as_integers(
    name: str, values: Integers | Times, count: int | None = None, dates: bool = False
) -> np.ndarray:
    """A contiguous int64 [count] array. One value stands for ``count`` equal ones."""
    if isinstance(values, set | frozenset):
        values = list(values)
    array = _with_datetimes(values) if dates else _array(values)
    kind = array.dtype.kind
    if dates and kind in "mM":
        array = _nanoseconds(name, array)
    elif kind == "f" and array.size:
        exact = 2.0 ** (np.finfo(array.dtype).nmant + 1)
        if not ((array == np.floor(array)) & (np.abs(array) <= exact)).all():
            raise ValueError(f"{name} must be whole numbers; convert them to int64 in a finer unit")
    elif kind not in "iu" and array.size:
        kinds = "64-bit integers or datetimes" if dates else "64-bit integers"
        raise TypeError(f"{name} must be {kinds}, not {array.dtype}")
    elif kind == "u" and array.max(initial=0) > MAX_ID:
        raise ValueError(f"{name} must be below 2**63")
    if array.ndim == 0:
        return np.full(1 if count is None else count, array, np.int64)
    if array.ndim != 1 or count not in (None, len(array)):
        wanted = "rows" if count is None else count
        raise ValueError(f"{name} must have shape [{wanted}], not {list(array.shape)}")
    return np.require(array, np.int64, ["C", "A"])


def checked(batch: Batch, width: int) -> Batch:
    """The batch as contiguous arrays of the right types and lengths."""
    codes = as_bytes("codes", batch.codes, width)
    count = len(codes)
    ids, times, groups = (
        None if values is None else as_integers(name, values, count, dates=name == "times")
        for name, values in (("ids", batch.ids), ("times", batch.times), ("groups", batch.groups))
    )
    if ids is not None and ids.min(initial=0) < 0:
        raise ValueError(f"ids must not be negative, but one is {ids.min()}")
    payload = None if batch.payload is None else as_bytes("payload", batch.payload)
    if payload is not None and len(payload) != count:
        raise ValueError(f"payload must have {count} rows, one for each code, not {len(payload)}")
    return Batch(codes, ids, times, groups, payload)
