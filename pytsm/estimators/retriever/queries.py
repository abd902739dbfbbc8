"""Decides which queries a code can stand for."""

from collections.abc import Sequence

import numpy as np

from pytsm.data import Panel, names
from pytsm.data.cells import DenseCells
from pytsm.data.sequences import Sequences

_ALWAYS, _NEARLY_ALWAYS, _USUALLY = 0.999, 0.99, 0.9  # shares of the training rows
_CHANCE = 1e-4  # below which many queries' lack of a variable is no accident
_CELLS = 1 << 22  # looked through at a time


def _variables_held(panel: Panel) -> np.ndarray:
    """bool [rows, variables]: whether each row has a value of each variable."""
    cells, width = panel.compact().storage.cells, len(panel.variables)
    if isinstance(cells, DenseCells) and not np.isnan(cells.table).any():
        return np.broadcast_to(panel.lengths[:, None] > 0, (len(panel), width))
    parts = np.array_split(np.arange(len(panel)), 1 + int(panel.lengths.sum()) * width // _CELLS)
    return np.vstack([panel[rows].presence() for rows in parts])


def _telling_gaps(lacking: np.ndarray, presence: np.ndarray) -> np.ndarray:
    """Those of the gaps ``lacking`` [queries, usual variables] that are too many to be outages.

    A sensor's outage in a few queries among many is ordinary. Two cases are not: a variable that
    most queries lack, and a query without half of the variables that training always had.
    """
    counts, always = lacking.sum(axis=0), presence >= _ALWAYS
    unlikely = (presence >= _NEARLY_ALWAYS) | ((1 - presence) ** counts < _CHANCE)
    mostly_absent = unlikely & (2 * counts > len(lacking))  # [variables]
    half_empty = 2 * lacking[:, always].sum(axis=1) >= always.sum()  # [queries]
    return lacking & (mostly_absent | (always & half_empty[:, None]))


def answerable(data: Sequences, presence: np.ndarray | None, allowed: Sequence[str]) -> np.ndarray:
    """The positions of the queries that hold a value. Raises if they lack the usual variables.

    A code describes all the variables at once, so such queries would find the rows that have the
    same gaps. ``presence`` is the share of training rows that had each of ``data``'s variables.
    """
    if not isinstance(data, Panel):
        return np.unique(data.measurements().rows)
    held = _variables_held(data)
    rows = np.flatnonzero(held.any(axis=1))
    if presence is None or held.all():
        return rows
    usual = (presence >= _USUALLY) & (names.positions(data.variables, allowed) < 0)
    refused = _telling_gaps(~held[:, usual][rows], presence[usual].astype(np.float64))
    if refused.any():
        first = refused.any(axis=1).argmax()
        absent = np.array(data.variables, object)[usual][refused[first]]
        raise ValueError(
            f"query {rows[first]} has no value of {names.preview(absent)}, which nearly every "
            "training row had, so its code would match the gaps and not the signal. pytsm.find "
            "searches on any of the variables; to search by code anyway, name them in allow_absent="
        )
    return rows
