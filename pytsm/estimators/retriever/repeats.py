"""Finds the rows that the input of one add holds more than once."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.util import hash_array

from pytsm.estimators.retriever.catalog import Catalog, is_among
from pytsm.estimators.retriever.clashes import GIVEN_TWICE, clash_error
from pytsm.estimators.retriever.entries import SPAN


def _span_hashes(rows: pd.DataFrame) -> np.ndarray:
    group, start, end = (rows[name].to_numpy().view(np.uint64) for name in SPAN)
    return hash_array(hash_array(group) + start) + end


def repeated_rows(
    pieces: Sequence[pd.DataFrame], catalog: Catalog, replace: bool
) -> dict[int, np.ndarray]:
    """The positions of the rows to leave out, for each piece that has any.

    The pieces have the columns of SPAN and a ``digest``. Where two disagree about a span, the
    later one wins with ``replace``, and without it that is an error.
    """
    hashes = np.concatenate([np.empty(0, np.uint64), *map(_span_hashes, pieces)])
    hashes.sort()
    shared = hashes[1:][hashes[1:] == hashes[:-1]]
    if not len(shared):
        return {}
    suspects = [
        piece[is_among(_span_hashes(piece), shared)].assign(piece=number)
        for number, piece in enumerate(pieces)
    ]
    rows = pd.concat(suspects).reset_index(names="position")
    # Steps at equal times can give one piece different rows of one span, and those all stay.
    rows["in_last"] = rows["piece"] == rows.groupby(SPAN)["piece"].transform("max")
    outdated = ~rows.groupby([*SPAN, "digest"])["in_last"].transform("any")
    if outdated.any() and not replace:
        raise clash_error(rows[outdated], catalog, GIVEN_TWICE)
    dropped = rows[outdated | rows.duplicated([*SPAN, "digest"])]
    return {number: own.to_numpy() for number, own in dropped.groupby("piece")["position"]}
