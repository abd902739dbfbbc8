"""Numbers ids, variables and codes in order of first appearance."""

from itertools import repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pytsm.data.reading.table import Table
from pytsm.data.reading.text import matches

PLAIN_INTEGER = "0|-?[1-9][0-9]{0,17}"


class _Numbers(dict[str | None, int]):
    """Looking up a new key gives it the next number. None is always there, as -1."""

    def __missing__(self, key: str) -> int:
        return self.setdefault(key, len(self) - 1)


class Numbering:
    """Gives each distinct text the next number."""

    def __init__(self) -> None:
        self._numbers = _Numbers({None: -1})
        self._known = pa.array([None], pa.string())  # its earlier keys, for Arrow to search

    def __len__(self) -> int:
        return len(self._numbers) - 1

    def add(self, keys: pa.Array) -> np.ndarray:
        """Each key's number, or -1 for null."""
        numbers = np.full(len(keys), -1, np.int32)
        if len(self) <= 8 * len(keys):  # as in a shuffled table, where Arrow beats the dict
            if len(self._known) < 0.99 * len(self):
                self._known = pa.array(list(self._numbers), pa.string())
            numbers += pc.index_in(keys, self._known).fill_null(0).to_numpy()
        rest = np.flatnonzero(numbers < 0)
        texts = keys.take(rest).to_numpy(zero_copy_only=False)
        numbers[rest] = np.fromiter(map(self._numbers.__getitem__, texts), np.int32)
        return numbers

    def find(self, keys: pa.Array) -> np.ndarray:
        """Like ``add``, but a new key gets -1."""
        return np.fromiter(map(self._numbers.get, keys.to_pylist(), repeat(-1)), np.int32)

    def keys(self) -> list[str]:
        return [key for key in self._numbers if key is not None]


def is_typed_text(table: Table, cells: pa.Array) -> bool:
    """Whether the source itself says that these cells are text, which a CSV file cannot."""
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    is_text = kind in (pa.string(), pa.large_string(), pa.string_view())
    return is_text and not table.separator


def id_array(keys: pa.Array, keep_text: bool) -> np.ndarray:
    """Integers where that loses nothing, such as a leading zero; text otherwise."""
    may_be_integers = not keep_text and matches(keys[:1], PLAIN_INTEGER).all()
    if may_be_integers and matches(keys, PLAIN_INTEGER).all():
        keys = keys.cast(pa.int64())
    return keys.to_numpy(zero_copy_only=False, writable=True)


def grown(array: np.ndarray, size: int, fill: float | None) -> np.ndarray:
    """``array`` with room for at least ``size`` series."""
    if len(array) >= size:
        return array
    return np.concatenate([array, np.full(max(size, len(array)), fill, array.dtype)])
