"""Migrations of classifiers and regressors."""

from pytsm.modelfile.migrations.edits import Migrations

MIGRATIONS: Migrations = {}
