"""The variables of a long table, and the codes in it that come without a value."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from pytsm.data import names
from pytsm.data.occurrences import OCCURRED
from pytsm.data.reading.ids import Numbering, grown

MANY_CODES = 20


class Variables:
    """Gives each row a slot, and at the end each slot a place among the Panel's variables.

    Code number ``c`` has the slot ``2c`` for its values and ``2c + 1`` for its occurrences.
    """

    def __init__(self, chosen: Sequence[str] | None, occurrences: bool | None) -> None:
        self.chosen, self._occurrences = chosen, occurrences
        self._codes = Numbering()
        self._rows = np.zeros(0, np.int64)  # in each slot
        if chosen:
            codes = [name.removesuffix(OCCURRED) if occurrences else name for name in chosen]
            self._codes.add(pa.array(map(names.tidy, codes), pa.string()))

    def number(self, codes: pa.Array) -> np.ndarray:
        """Each code's number; -1 for a missing one, or one that was not chosen."""
        return self._codes.find(codes) if self.chosen else self._codes.add(codes)

    def slots(self, numbers: np.ndarray, has_value: np.ndarray, counted: np.ndarray) -> np.ndarray:
        """Each row's slot. Those under the mask ``counted`` show what kinds of row a code has."""
        slots = 2 * numbers + ~has_value
        counts = np.bincount(slots if counted.all() else slots[counted])
        self._rows = grown(self._rows, len(counts), 0)
        self._rows[: len(counts)] += counts
        return slots

    def _counts(self) -> tuple[np.ndarray, np.ndarray]:
        """For each code, its rows with a value and its rows without one."""
        rows = grown(self._rows, 2 * len(self._codes), 0)[: 2 * len(self._codes)]
        return rows[::2], rows[1::2]

    def finish(self) -> tuple[tuple[str, ...], np.ndarray]:
        """The variables' names, and each slot's place among them, or -1."""
        slots: dict[str, int] = {}
        wanted = list(map(names.tidy, self.chosen or ()))
        named_apart = set(wanted)
        for number, (code, values, bare) in enumerate(
            zip(self._codes.keys(), *self._counts(), strict=True)
        ):
            if values or not self._occurrences:
                slots[code] = 2 * number
            if bare and self._occurrences:
                apart = values or code + OCCURRED in named_apart
                slots[code + OCCURRED if apart else code] = 2 * number + 1
        wanted = wanted or sorted(slots)
        places = np.full(2 * len(self._codes), -1)
        for place, name in enumerate(wanted):
            if name in slots:
                places[slots[name]] = place
        return tuple(self.chosen or wanted), places

    def refuse_lost_codes(self, source: str) -> None:
        """Many codes that never have a value are events, and the caller must say what to do."""
        if self._occurrences is not None or self.chosen:
            return
        values, bare = self._counts()
        lost = np.flatnonzero((values == 0) & (bare > 0))
        # A melted wide table has as many rows for each variable, and its empty ones are just gaps.
        if len(lost) >= MANY_CODES and np.ptp(values + bare):
            codes = self._codes.keys()
            raise ValueError(
                f"{source} has {len(lost):,} codes that never have a value, such as "
                f"{names.preview(codes[number] for number in lost[:3])}; pass occurrences=True to "
                "keep each as a variable of its own, or occurrences=False to leave their rows out"
            )
