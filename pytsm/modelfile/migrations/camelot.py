"""Migrations of CAMELOTClassifier."""

from pytsm.modelfile.migrations.edits import Migrations
from pytsm.modelfile.migrations.supervised import classifier_to_2

MIGRATIONS: Migrations = {(2, "CAMELOTClassifier"): classifier_to_2}
