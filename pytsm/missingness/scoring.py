"""Scores fills on the cells that were hidden."""

from typing import Any, Literal

import numpy as np
import pandas as pd

from pytsm.data import names
from pytsm.missingness.fills import Method, fill
from pytsm.missingness.table import TableView

Scale = Literal["minmax", "standard"] | None


def aligned(truth: TableView, other: TableView) -> np.ndarray:
    """Where the columns of ``truth`` stand in ``other``, which must have the same rows."""
    places = np.arange(len(truth.names))
    if truth.named and other.named:
        places = names.positions(truth.names, other.names)
    elif len(other.names) != len(places):
        places -= len(places)
    same = len(truth.frame) == len(other.frame) and places.min(initial=0) >= 0
    if same and truth.named and other.named:
        same = truth.frame.index.equals(other.frame.index)
        if truth.panel is not None and other.panel is not None:
            same = np.array_equal(truth.panel.ids[truth.series], other.panel.ids[other.series])
    if not same:
        raise ValueError(
            f"{other.argument} must have the columns of {truth.argument}, and its rows in order"
        )
    return places


def score(truth: Any, hidden: Any, filled: Any, scale: Scale = "minmax") -> pd.Series:
    """The errors of ``filled`` on the cells that ``truth`` has and ``hidden`` lacks.

    Args:
        truth: The table or Panel before values were hidden.
        hidden: The same with more gaps, as :func:`hide` gives it.
        filled: ``hidden`` after imputation.
        scale: Divides each numeric column by its range in ``truth`` (``"minmax"``), by its
            standard deviation (``"standard"``), or by nothing (None).

    Returns:
        ``rmse`` and ``mae`` over the numeric columns. With categorical columns, also
        ``error_rate``, the share of wrong classes.

    Example:
        >>> pytsm.missingness.score(table, hidden, imputer.transform(hidden))["rmse"]
    """
    if scale not in ("minmax", "standard", None):
        raise ValueError(f"scale must be 'minmax', 'standard' or None, not {scale!r}")
    true, gappy, full = (
        TableView(truth, "truth"),
        TableView(hidden, "hidden"),
        TableView(filled, "filled"),
    )
    cells = gappy.missing[:, aligned(true, gappy)] & ~true.missing & (true.kinds != "other")
    if not cells.any():
        raise ValueError("hidden lacks no value that truth has; make it with hide(truth)")
    places = aligned(true, full)
    if (left := (cells & full.missing[:, places]).any(0)).any():
        raise ValueError(f"filled still has gaps in column {true.names[left.argmax()]!r}")
    scores: dict[str, float] = {}
    if len(numeric := true.numeric[cells[:, true.numeric].any(0)]):
        values, unit = true.numbers(numeric), np.ones(len(numeric))
        if scale == "minmax":
            unit = np.nanmax(values, 0) - np.nanmin(values, 0)
        elif scale == "standard":
            unit = np.nanstd(values, 0)
        errors = (full.numbers(places[numeric]) - values) / np.where(unit > 0, unit, 1)
        errors = errors[cells[:, numeric]]
        scores |= {"rmse": np.sqrt(np.mean(errors**2)), "mae": np.abs(errors).mean()}
    wrong = [
        true.frame.iloc[cells[:, at], at].to_numpy(object)
        != full.frame.iloc[cells[:, at], places[at]].to_numpy(object)
        for at in np.flatnonzero((true.kinds == "categorical") & cells.any(0))
    ]
    if wrong:
        scores["error_rate"] = np.concatenate(wrong).mean()
    return pd.Series(scores)


def compare(
    truth: Any, hidden: Any, fills: dict[str, Any] | None = None, scale: Scale = "minmax"
) -> pd.DataFrame:
    """Scores several imputations beside the simple fills.

    Args:
        truth: As for :func:`score`, like ``hidden`` and ``scale``.
        fills: Each method's name, and ``hidden`` as that method filled it.

    Returns:
        A table with a row of errors for each method.

    Example:
        >>> pytsm.missingness.compare(table, hidden, {"gain": imputer.transform(hidden)})
    """
    methods: list[Method] = ["mean", "median"]
    if TableView(hidden, "hidden").panel is not None:
        methods += ["last", "linear"]
    rows = {name: score(truth, hidden, filled, scale) for name, filled in (fills or {}).items()}
    for method in methods:
        rows.setdefault(method, score(truth, hidden, fill(hidden, method), scale))
    return pd.DataFrame(rows).T
