"""Sets aside some observed cells, which choose the epoch and calibrate the draws."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from pytsm.estimators.gain.columns import Columns
from pytsm.missingness.table import TableView

_BLOCK_STEPS, _HELD_BLOCKS = 1024, 32
_ABSENT_SHARE = 0.2  # of each series' variables


class CellList(NamedTuple):
    """Observed cells, one to an entry, so that gaps take no memory."""

    rows: np.ndarray
    columns: np.ndarray  # positions among the modelled columns
    values: np.ndarray  # float32, encoded

    def take(self, entries: np.ndarray) -> "CellList":
        return CellList(*(part[entries] for part in self))

    def by_row(self) -> "CellList":
        return self.take(np.argsort(self.rows, kind="stable"))

    def dense(self, shape: tuple[int, int]) -> np.ndarray:
        """float32 [rows, columns], with NaN in the gaps."""
        x = np.full(shape, np.nan, np.float32)
        x[self.rows, self.columns] = self.values
        return x


def hold_out(
    view: TableView, columns: Columns, share: float, timed: bool, rng: np.random.Generator
) -> tuple[CellList, np.ndarray]:
    """All the cells to learn from, and a mask of those that are held out.

    Each column gives ``share`` of its cells, up to a few hundred. A step that several rows of a
    Panel show is held out in all of them or in none.
    """
    most = int(np.clip(6000 // len(columns.places), 100, 150))
    steps = np.arange(len(view)) if view.panel is None else view.panel.stored_steps()
    pool = np.ones(len(view), bool)
    if timed:  # a check runs whole series, so the cells are taken from a few of them
        pool, most = _some_blocks(len(view), rng), 3 * most
    parts, held = [], []
    for at, (rows, values) in enumerate(columns.training_values(view)):
        candidates = steps[rows[pool[rows]]]
        count = min(int(share * len(candidates)), most)
        held.append(np.isin(steps[rows], rng.choice(candidates, count, replace=False)))
        parts.append((rows, np.full(len(rows), at, np.int32), values))
    return CellList(*map(np.concatenate, zip(*parts, strict=True))), np.concatenate(held)


def hide_variables(
    view: TableView, cells: CellList, rng: np.random.Generator
) -> tuple[CellList, CellList]:
    """Hides some variables from whole series. Returns the cells left, and one of each hidden."""
    pairs = view.series[cells.rows] * len(view.names) + cells.columns
    pair, distinct = pd.factorize(pairs)
    hidden = (rng.random(len(distinct)) < _ABSENT_SHARE)[pair]
    candidates = rng.permutation(np.flatnonzero(hidden & _some_blocks(len(view), rng)[cells.rows]))
    scored = candidates[np.unique(pair[candidates], return_index=True)[1]]
    return cells.take(~hidden), cells.take(scored).by_row()


def _some_blocks(steps: int, rng: np.random.Generator) -> np.ndarray:
    """A mask of a limited number of steps, in random blocks."""
    blocks = np.arange(steps) // _BLOCK_STEPS
    return rng.permutation(blocks[-1] + 1)[blocks] < _HELD_BLOCKS
