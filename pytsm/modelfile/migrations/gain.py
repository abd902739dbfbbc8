"""Migrations of GAINImputer."""

from pytsm.modelfile.migrations.edits import Migrations

MIGRATIONS: Migrations = {}
