"""Migrations of GAINImputer."""

import numpy as np

from pytsm.modelfile.migrations.edits import Fields, Migrations


def _straight_columns(columns: Fields) -> None:
    """Format 1 scaled every column linearly, and kept no distributions for the draws."""
    columns.update(bend=np.full((2, len(columns["places"])), np.nan), distributions=None)


def _one_kind_of_error(calibration: Fields) -> None:
    calibration["absent_errors"] = calibration["errors"]


def _no_ranges(model: Fields) -> None:
    model["fitted"]["ranges_"] = None


MIGRATIONS: Migrations = {
    (2, "Calibration"): _one_kind_of_error,
    (2, "Columns"): _straight_columns,
    (2, "GAINImputer"): _no_ranges,
}
