"""Numbers ids, variables and codes in order of first appearance."""

import re
from collections.abc import Iterable
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from pytsm.data.reading.table import Table

PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


class _Numbers(dict[str | None, int]):
    def __missing__(self, key: str) -> int:
        return self.setdefault(key, len(self) - 1)


class Numbering:
    def __init__(self) -> None:
        self._numbers = _Numbers({None: -1})

    def __len__(self) -> int:
        return len(self._numbers) - 1

    def add(self, keys: Iterable[str | None]) -> np.ndarray:
        """Each key's number, or -1 for None."""
        return np.fromiter(map(self._numbers.__getitem__, keys), np.int32)

    def find(self, keys: Iterable[str | None]) -> np.ndarray:
        return np.fromiter(map(self._numbers.get, keys, repeat(-1)), np.int32)

    def keys(self) -> list[str]:
        return [key for key in self._numbers if key is not None]

    def sorted(self) -> tuple[tuple[str, ...], np.ndarray]:
        """The keys in an order that does not depend on the rows', and each number's place in it."""
        keys = sorted(self.keys())
        return tuple(keys), np.argsort(self.find(keys))


def is_typed_text(table: Table, cells: pa.Array) -> bool:
    """Whether the source itself says that these cells are text, which a CSV file cannot."""
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    return not table.separator and kind in (pa.string(), pa.large_string(), pa.string_view())


def id_array(keys: list[str], keep_text: bool) -> np.ndarray:
    """Integers where that loses nothing, such as a leading zero; text otherwise."""
    if not keep_text and all(map(PLAIN_INTEGER.fullmatch, keys)):
        return np.array(list(map(int, keys)), np.int64)
    return np.array(keys, object)


def grown(array: np.ndarray, size: int, fill: Any) -> np.ndarray:
    """``array`` with room for at least ``size`` series."""
    if len(array) >= size:
        return array
    return np.concatenate([array, np.full(max(size, len(array)), fill, array.dtype)])
