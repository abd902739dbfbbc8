"""Panels and Visits in a torch ``DataLoader``."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from pytsm.data.sequences import Sequences


def collate(rows: Any) -> Any:
    """The ``collate_fn`` of a torch ``DataLoader`` over a Panel or Visits.

    Args:
        rows: Rows of one Panel or Visits, or tuples or dictionaries that hold a row each, as
            ``torch.utils.data.StackDataset(panel, labels)`` gives.

    Returns:
        What ``panel.batch`` or ``visits.batch`` gives, as tensors. For a Panel that is ``x``
        [B,T,D], ``times`` [B,T], ``lengths`` [B] and ``static`` [B,S]. Anything beside the rows
        is collated as torch does it.

    Example:
        >>> loader = DataLoader(StackDataset(panel, y), batch_size=32, collate_fn=pytsm.collate)
        >>> for (x, times, lengths, static), labels in loader: ...
    """
    if not isinstance(rows, Sequences):
        first = rows[0]
        if isinstance(first, dict):
            return {key: collate([row[key] for row in rows]) for key in first}
        if isinstance(first, tuple | list):
            return tuple(collate(list(column)) for column in zip(*rows, strict=True))
        if not isinstance(first, Sequences):
            return default_collate(rows)
        rows = _as_one_view(rows)
    batch = rows.batch()
    return batch._make(map(torch.from_numpy, batch))


def _as_one_view(rows: list[Sequences]) -> Sequences:
    first = rows[0]
    if any(row.storage.cells is not first.storage.cells for row in rows):
        raise ValueError("a batch must come from one Panel; read all the files in one call")
    return replace(
        first,
        _firsts=np.concatenate([row.storage.firsts for row in rows]),
        lengths=np.concatenate([row.lengths for row in rows]),
        groups=np.concatenate([row.groups for row in rows]),
        prediction_times=None,
    )
