"""How many neighbouring steps GRU-D can read as one without losing what matters."""

import numpy as np

from pytsm.data.cells import DenseCells
from pytsm.data.sequences import Sequences

_DENSE_STEPS_LEFT, _GAPPY_STEPS_LEFT = 128, 24  # at least, in a typical series
_MOST_GAPPY_STEPS = 3  # that are merged
_GAPPY_SHARE = 0.25  # of cells that have a value
_SAMPLE_STEPS = 4096


def steps_to_merge(data: Sequences, has_shapes: bool) -> int:
    """For a network that also reads summaries, which hold the newest values.

    Long dense series are merged, since their shapes keep the detail. So are series whose steps each
    hold few of the variables, since neighbouring steps then mostly hold different ones.
    """
    if has_shapes:
        return max(1, int(np.median(data.lengths)) // _DENSE_STEPS_LEFT)
    cells = data.storage.cells
    if not isinstance(cells, DenseCells):  # sparse batches are quicker as they are
        return 1
    sample = cells.table[:: 1 + len(cells.table) // _SAMPLE_STEPS]
    if (sample == sample).mean() > _GAPPY_SHARE:
        return 1
    longest = np.zeros(data.groups.max() + 1, np.int64)  # of each series' rows
    np.maximum.at(longest, data.groups, data.lengths)
    steps = np.median(longest[np.unique(data.groups)])
    return int(np.clip(steps // _GAPPY_STEPS_LEFT, 1, _MOST_GAPPY_STEPS))
