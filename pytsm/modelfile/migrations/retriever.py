"""Migrations of a Retriever's codes."""

from pytsm.modelfile.migrations.edits import Migrations

MIGRATIONS: Migrations = {}
