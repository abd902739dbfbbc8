"""Migrations of CAMELOTClassifier."""

from pytsm.modelfile.migrations.edits import Fields, Migrations
from pytsm.modelfile.migrations.supervised import classifier_to_2


def _camelot_to_2(model: Fields) -> None:
    classifier_to_2(model)
    totals = model["fitted"]["cluster_counts_"].sum(0)
    model["fitted"]["class_prior_"] = totals / totals.sum()


MIGRATIONS: Migrations = {(2, "CAMELOTClassifier"): _camelot_to_2}
