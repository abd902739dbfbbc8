"""Migrations of a Retriever's history."""

from pytsm.modelfile.migrations.edits import Migrations

MIGRATIONS: Migrations = {}
