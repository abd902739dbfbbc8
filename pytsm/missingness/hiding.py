"""Hides observed cells, by the usual mechanisms of missingness."""

from typing import Any, Literal

import numpy as np
import pandas as pd

from pytsm.missingness.table import TableView

Mechanism = Literal["mcar", "mar", "mnar", "block"]
_STRENGTH = 2.0  # log odds of being hidden for each standard deviation of the cause


def _pick(view: TableView, scores: np.ndarray, seen: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """In each column, the ``counts`` cells of highest score among those ``seen``.

    A step that several windows of a Panel show is picked in all of them or in none.
    """
    if view.panel is not None:
        _, first, same = np.unique(
            view.panel.stored_steps(), return_index=True, return_inverse=True
        )
        scores = scores[first[same]]
    picked = np.zeros_like(seen)
    for place in np.flatnonzero(counts):
        rows = np.flatnonzero(seen[:, place])
        column = scores[rows, place]
        picked[rows, place] = column >= np.partition(column, -counts[place])[-counts[place]]
    return picked


def _standard_ranks(view: TableView, places: np.ndarray) -> np.ndarray:
    """Each value's rank in its column, with mean 0 and spread 1; 0 where it is missing."""
    codes = [pd.factorize(view.frame.iloc[:, place], sort=True)[0] for place in places]
    ranks = pd.DataFrame(np.column_stack(codes)).mask(view.missing[:, places]).rank()
    return ((ranks - ranks.mean()) / ranks.std()).fillna(0).to_numpy(float)


def hide(
    X: Any,
    rate: float = 0.2,
    mechanism: Mechanism = "mcar",
    *,
    given: Any = None,
    block_size: int = 6,
    random_state: int | np.random.Generator | None = None,
) -> Any:
    """A copy of a table or Panel in which a share ``rate`` of each column's values is missing.

    Args:
        mechanism: ``"mcar"`` hides completely at random. ``"mar"`` hides at random given the
            columns ``given`` (by default a random quarter), which stay whole. ``"mnar"`` hides a
            column's high values more often. ``"block"`` hides runs of ``block_size`` rows or steps.
        random_state: The same seed hides the same cells.

    Returns:
        The copy, of the type of ``X``.

    Example:
        >>> hidden = pytsm.missingness.hide(table, 0.2, random_state=0)
    """
    if not 0 <= rate <= 1:
        raise ValueError(f"rate must lie between 0 and 1, not {rate}")
    if given is not None and mechanism != "mar":
        raise ValueError("given belongs to mechanism='mar'; pass that, or leave given out")
    view, rng = TableView(X), np.random.default_rng(random_state)
    seen = ~view.missing
    height, width = seen.shape
    counts = (rate * seen.sum(0) + rng.random(width)).astype(int)  # right on average, however few
    scores = rng.logistic(size=seen.shape)
    if mechanism == "mar":
        causes = rng.permutation(width)[: -(-width // 4)]
        causes = causes if given is None else view.places(given, "given")
        if not 0 < len(causes) < width:
            raise ValueError("mechanism='mar' needs some columns in given, and some others to hide")
        signs = rng.choice([-1, 1], (len(causes), width)) / np.sqrt(len(causes))
        scores += _STRENGTH * _standard_ranks(view, causes) @ signs
        counts[causes] = 0
    elif mechanism == "mnar":
        scores += _STRENGTH * _standard_ranks(view, np.arange(width))
    elif mechanism == "block":
        if not isinstance(block_size, int | np.integer) or block_size < 1:
            raise ValueError(f"block_size must be a whole number from 1, not {block_size!r}")
        firsts = np.searchsorted(view.series, view.series)[:, None]
        offsets = rng.integers(block_size, size=(view.series.max(initial=0) + 1, width))
        rows = np.arange(height)[:, None]
        starts = np.maximum(rows - (rows + offsets[view.series]) % block_size, firsts)
        scores = np.take_along_axis(scores, starts, 0) + 1e-9 * rows / max(height, 1)
    elif mechanism != "mcar":
        raise ValueError(f"mechanism must be 'mcar', 'mar', 'mnar' or 'block', not {mechanism!r}")
    return view.without(_pick(view, scores, seen, counts))
