"""What an add does to the rows that are stored: they are confirmed, outgrown or contradicted."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from pytsm.estimators.retriever.catalog import Catalog

OTHER_VALUES = "is already stored with other values"
OTHER_SPAN = (
    "is already stored, and a new row covers some of it but is not that row grown (windows of "
    "several sizes must come in one add)"
)
GIVEN_TWICE = "is given twice, with different values"


class AddCounts(NamedTuple):
    """What one add did."""

    added: int = 0  # rows that it stored, those that took another's place included
    skipped: int = 0  # rows that were there already
    grown: int = 0  # stored rows that gave way to a longer one that contains them
    replaced: int = 0  # other stored rows that gave way, because of replace=True


def clash_error(rows: pd.DataFrame, catalog: Catalog, problem: str) -> ValueError:
    """Names the first of ``rows``, which have a ``group``, a ``start`` and an ``end``."""
    assert catalog.clock is not None
    series = catalog.ids(rows["group"].to_numpy()[:1])[0]
    start, end = pd.Index(catalog.clock.times(rows[["start", "end"]].to_numpy()[0]))
    others = f"; {len(rows) - 1:,} more rows clash" if len(rows) > 1 else ""
    return ValueError(
        f"series {series} from {start} to {end} {problem}{others}. Nothing was added. "
        "Use replace=True to keep the newer rows, or give a different series an id of its own"
    )


@dataclass
class Comparison:
    """How the input so far compares with the history.

    A stored row is challenged by a new row that would take its place. It stays if any part of the
    input confirms it, by holding it unchanged.
    """

    added: int = 0
    skipped: int = 0
    confirmed: list[np.ndarray] = field(default_factory=list)  # ids in the index
    challenged: list[pd.DataFrame] = field(default_factory=list)  # id, group, start, end, grown

    def include(self, other: "Comparison") -> None:
        self.added += other.added
        self.skipped += other.skipped
        self.confirmed += other.confirmed
        self.challenged += other.challenged

    def settle(self, catalog: Catalog, replace: bool) -> tuple[np.ndarray, AddCounts]:
        """The ids of the stored rows that give way, and the counts. Raises for a clash."""
        if not self.challenged:
            return np.empty(0, np.int64), AddCounts(self.added, self.skipped)
        rows = pd.concat(self.challenged).sort_values("grown", kind="stable").drop_duplicates("id")
        rows = rows[~rows["id"].isin(np.concatenate(self.confirmed))]
        clashes = rows[~rows["grown"]]
        if len(clashes) and not replace:
            raise clash_error(clashes, catalog, OTHER_SPAN)
        counts = AddCounts(self.added, self.skipped, len(rows) - len(clashes), len(clashes))
        return rows["id"].to_numpy(), counts
