"""Brings what an older release stored up to the present format, before any class is built.

A migration edits the fields of one record in place. An estimator's fields are its ``options``,
its ``fitted`` attributes (``options_`` among them) and its ``weights`` by path. Each module here
lists its migrations as ``MIGRATIONS = {(version that it makes, tag): function}``.
"""

from pytsm.modelfile.codec import Record, map_records
from pytsm.modelfile.migrations import camelot, features, gain, history, retriever, supervised
from pytsm.modelfile.migrations.edits import add_options

VERSION = 2

_MODULES = (camelot, features, gain, history, retriever, supervised)


def migrate(model: Record, version: int) -> Record:
    """``model``, which a file of this format version held, as the present format would hold it."""
    for target in range(version + 1, VERSION + 1):

        def upgrade(record: Record, target: int = target) -> Record:
            for module in _MODULES:
                if migration := module.MIGRATIONS.get((target, record.tag)):
                    migration(record.fields)
            return record

        if target == 2:  # for every estimator, users' subclasses too
            add_options(model.fields, allow_absent=(), unknown_categories="refuse")
        model = map_records(model, upgrade)
    return model
