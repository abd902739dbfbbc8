"""Names for the kinds of argument that public calls take."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias, Union

import numpy as np
import pandas as pd

if TYPE_CHECKING:  # reading data does not load torch, and Sequences uses these names itself
    from torch import Tensor

    from pytsm.data.sequences import Sequences

# Numbers, times or ids in order.
Array: TypeAlias = Union[np.ndarray, "Tensor", pd.Series, pd.Index, Sequence[object]]

# What an estimator takes as X: a Panel, Visits, or an [N, T, D] array with NaN where missing.
SeriesData: TypeAlias = Union["Sequences", np.ndarray, "Tensor"]

# Labels, weights or groups: in the order of the rows, or by id in a pandas object or a dictionary.
PerRow: TypeAlias = Array | pd.DataFrame | Mapping[object, object]

# Some rows of a Panel or of Visits: a position, a slice, positions or a mask.
RowChoice: TypeAlias = int | slice | np.ndarray | Sequence[int]
