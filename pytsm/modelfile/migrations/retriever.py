"""Migrations of a Retriever's codes."""

from pytsm.modelfile.migrations.edits import Fields, Migrations, add_options


def _add_metric(model: Fields) -> None:
    """The codes of 0.1.0 followed each row's statistics."""
    add_options(model, metric="auto")
    model["fitted"]["metric_"] = None


MIGRATIONS: Migrations = {(2, "Retriever"): _add_metric}
