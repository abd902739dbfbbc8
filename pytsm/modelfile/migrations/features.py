"""Migrations of fitted preprocessing."""

from pytsm.modelfile.migrations.edits import Fields, Migrations


def _scaling_to_2(scaling: Fields) -> None:
    scaling.update(wait=0.0, profile=None)


MIGRATIONS: Migrations = {(2, "Scaling"): _scaling_to_2}
