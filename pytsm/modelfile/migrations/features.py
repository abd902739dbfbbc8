"""Migrations of fitted preprocessing."""

from pytsm.modelfile.migrations.edits import Migrations

MIGRATIONS: Migrations = {}
