"""Maps each column of a table through its own curve, from values to normal scores.

A value's normal score is where its rank would lie in a normal distribution. Networks learn more
from such scores than from skewed values, and more again if they also get each score's size.
"""

from typing import NamedTuple

import numpy as np
import torch

from pytsm.ops import backends

KNOTS = 13


class Curves(NamedTuple):
    """Each column's curve is straight between its knots, and flat outside them."""

    knots: np.ndarray  # float32 [KNOTS, F], rising; knots that are equal have equal scores
    scores: np.ndarray  # float32 [KNOTS, F]
    sizes: np.ndarray  # float32 [A]: the mean absolute score of each of the first A columns


def normal_scores_reference(table: np.ndarray, curves: Curves) -> np.ndarray:
    """:func:`normal_scores` in plain NumPy."""
    scores = np.empty_like(table)
    for column, values in enumerate(table.T):
        scores[:, column] = np.interp(values, curves.knots[:, column], curves.scores[:, column])
    sizes = np.abs(scores[:, : len(curves.sizes)]) - curves.sizes
    return np.nan_to_num(np.hstack([scores, sizes]), copy=False)


def normal_scores(table: np.ndarray, curves: Curves) -> np.ndarray:
    """float32 [rows, F + A] from the float32 ``table`` [rows, F]. NaN gives 0.

    The scores come first, and then the absolute scores of the first A columns, less their means.
    """
    if not (kernels := backends.cpu_kernels()):
        return normal_scores_reference(table, curves)
    out = np.empty((len(table), table.shape[1] + len(curves.sizes)), np.float32)
    inputs = {"table": table, **curves._asdict()}
    buffers = {name: np.ascontiguousarray(array) for name, array in inputs.items()}
    shape = *table.shape, len(curves.sizes)
    kernels.normal_scores(buffers | {"out": out}, *shape, torch.get_num_threads())
    return out
