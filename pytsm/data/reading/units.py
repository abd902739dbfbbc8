"""Keeps a long table's variable from mixing two units, such as mg/dL and mmol/L."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from pytsm.data import names
from pytsm.data.reading import text
from pytsm.data.reading.cursor import Cursor
from pytsm.data.reading.ids import Numbering, grown
from pytsm.data.reading.table import Table

Units = Literal["split", "ignore"]
UNIT_COLUMNS = "valueuom", "uom", "units", "unit"  # the clearest first: "unit" may be a ward


def unit_column(table: Table, used: Sequence[str]) -> str | None:
    unused = {names.fold(name): name for name in table.other_columns(used)}
    return next((unused[name] for name in UNIT_COLUMNS if name in unused), None)


class UnitCheck:
    """Refuses a variable's second unit."""

    def __init__(self) -> None:
        self._numbering = Numbering()
        self._spellings: dict[int, str | None] = {}  # by a unit's number
        self._first_units = np.empty(0, np.int32)  # by a variable's number

    def add(
        self, cursor: Cursor, column: str, variable: str, codes: np.ndarray, measured: np.ndarray
    ) -> None:
        """``codes`` number the column ``variable``. Only rows under the mask ``measured`` count."""
        spellings, places = _distinct_units(cursor, column)
        keys = pa.array([unit and _folded(unit) for unit in spellings], pa.string())
        numbers = self._numbering.add(keys)
        for number, unit in zip(numbers.tolist(), spellings, strict=True):
            self._spellings.setdefault(number, unit)
        rows = np.flatnonzero(measured & (numbers >= 0)[places])
        codes, units = codes[rows], numbers[places[rows]]
        self._first_units = grown(self._first_units, codes.max(initial=0) + 1, -1)
        fresh = np.flatnonzero(self._first_units[codes] < 0)[::-1]  # so the first row wins
        self._first_units[codes[fresh]] = units[fresh]
        if (differs := self._first_units[codes] != units).any():
            at = differs.argmax()
            row, first = int(rows[at]), self._spellings[self._first_units[codes[at]]]
            raise cursor.error(
                row,
                column,
                f"the variable {cursor[variable][row].as_py()!r} has two units, {first!r} and "
                f"{spellings[places[row]]!r}; pass units='split' to make a variable for each "
                "unit, or units='ignore' if the values are on one scale",
            )


class UnitSplit:
    """Names each variable with its unit, as in "glucose (mg/dL)"."""

    def __init__(self, chosen: Sequence[str]) -> None:
        self._chosen = set(map(names.tidy, chosen))
        self._spellings = {_folded(name): name for name in self._chosen}

    def apply(
        self, cursor: Cursor, column: str, codes: pa.Array, places: np.ndarray
    ) -> tuple[pa.Array, np.ndarray]:
        """Takes the distinct codes and each row's place among them, and gives both with units."""
        units, unit_places = _distinct_units(cursor, column)
        places, pairs = pd.factorize(places.astype(np.int64) * len(units) + unit_places)
        code_of_pair, unit_of_pair = np.divmod(pairs, len(units))
        variables = [
            self._name(code, units[unit])
            for code, unit in zip(codes.take(code_of_pair).to_pylist(), unit_of_pair, strict=True)
        ]
        return pa.array(variables, pa.string()), places

    def _name(self, code: str | None, unit: str | None) -> str | None:
        if code is None or unit is None:
            return code
        name = f"{code} ({unit.replace(' ', '')})"
        name = self._spellings.setdefault(_folded(name), name)
        if code in self._chosen and name not in self._chosen:
            raise ValueError(f"with units='split', columns= must name the unit too, as in {name!r}")
        return name


def _distinct_units(cursor: Cursor, column: str) -> tuple[list[str | None], np.ndarray]:
    """The distinct units, None for an empty one, and each row's place among them."""
    with cursor.blaming(column):
        cells, places = text.distinct(cursor[column])
    decoded = (x.decode(errors="replace") if isinstance(x, bytes) else x for x in cells.to_pylist())
    units = (names.tidy(unit).strip('"') for unit in decoded)
    return [None if unit.lower() in text.BLANK else unit for unit in units], places


def _folded(unit: str) -> str:
    return names.fold(unit).replace(" ", "")
