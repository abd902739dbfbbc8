"""Collects the features that a series has once, such as age."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from pytsm.data import arrays, names
from pytsm.data.reading import text
from pytsm.data.reading.cursor import Cursor
from pytsm.data.reading.ids import grown
from pytsm.data.reading.kinds import ColumnKind

MAX_CATEGORIES = 1000


class StaticColumn:
    """A series' rows may repeat its value or leave it out, but not contradict it."""

    def __init__(self, name: str, categorical: bool) -> None:
        self._name, self._kind = name, ColumnKind(name, "categorical", categorical)
        self._texts, self._numbers = np.empty(0, object), np.empty(0)
        self._says_na = np.empty(0, bool)

    def add(self, cursor: Cursor, series: np.ndarray) -> None:
        """Rows whose series is -1 are ignored."""
        cells = self._kind.read(cursor)
        self._reserve(series.max() + 1)
        texts = text.without_point_zero(cells.texts).to_numpy(zero_copy_only=False)
        pairs = pd.unique(series.astype(np.int64) * len(texts) + cells.places)
        owners, places = np.divmod(pairs, len(texts))
        says_na = (texts == "NA")[places]
        self._says_na[owners[says_na & (owners >= 0)]] = True
        known = (owners >= 0) & pd.notna(texts)[places] & ~says_na
        owners, places = owners[known], places[known]
        texts, numbers = texts[places], cells.numbers[places]
        # A cell like "none" is a category among words, and a gap among numbers. So each series
        # keeps both its first text and its first number; in reverse, the first is written last.
        fresh = np.flatnonzero(pd.isna(self._texts[owners]))[::-1]
        self._texts[owners[fresh]] = texts[fresh]
        fresh = np.flatnonzero(np.isnan(self._numbers[owners]) & np.isfinite(numbers))[::-1]
        self._numbers[owners[fresh]] = numbers[fresh]
        kept = self._numbers[owners]
        other_number = np.isfinite(numbers) & (numbers != kept)
        differs = np.where(np.isnan(kept), self._texts[owners] != texts, other_number)
        if differs.any():
            at = differs.argmax()
            raise cursor.error(
                int(np.argmax((series == owners[at]) & (cells.places == places[at]))),
                self._name,
                f"{texts[at]!r} differs from {self._texts[owners[at]]!r} in an earlier row of its "
                "series; a static feature has one value a series, so read this one as a variable",
            )

    def _reserve(self, count: int) -> None:
        self._texts = grown(self._texts, count, None)
        self._numbers = grown(self._numbers, count, np.nan)
        self._says_na = grown(self._says_na, count, False)

    def finish(self, count: int) -> tuple[np.ndarray, list[str]]:
        """One feature, or one named ``column=category`` for each category."""
        self._reserve(count)
        if not self._kind.is_text():
            values = self._numbers[:count, None]
            arrays.refuse_infinite(arrays.as_values(values, self._name), self._name)
            return values, [self._name]
        if self._kind.na_is_a_word():
            self._texts[self._says_na & pd.isna(self._texts)] = "NA"
        codes, categories = pd.factorize(self._texts[:count], sort=True)
        if len(categories) > MAX_CATEGORIES:
            raise ValueError(
                f"the static column {self._name!r} has {len(categories):,} categories, such as "
                f"{names.preview(categories[:3])}; the limit is {MAX_CATEGORIES:,}, so leave it out"
            )
        values = (codes[:, None] == np.arange(len(categories))).astype(np.float32)
        values[codes < 0] = np.nan
        return values, [f"{self._name}={category}" for category in categories]


def static_columns(columns: Sequence[str], categorical: Sequence[str]) -> list[StaticColumn]:
    places = names.positions(categorical, columns)
    if np.any(places < 0):
        raise ValueError(
            f"categorical names {categorical[int(places.argmin())]!r}, which is not a static column"
        )
    return [StaticColumn(name, place in places) for place, name in enumerate(columns)]
