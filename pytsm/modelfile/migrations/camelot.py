"""Migrations of CAMELOTClassifier."""

from pytsm.modelfile.migrations.edits import Migrations

MIGRATIONS: Migrations = {}
