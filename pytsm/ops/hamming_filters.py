"""The filters of a Hamming search, which every backend takes."""

from typing import NamedTuple

from torch import Tensor


class Filters(NamedTuple):
    """Which of N rows each of Q queries may return. ``times`` and ``groups`` need their partner."""

    live: Tensor | None = None  # uint8 [ceil(N/8)]: bit i % 8 of byte i // 8 admits row i
    times: Tensor | None = None  # int64 [N]
    before: Tensor | None = None  # int64 [Q]: admits rows with times < before
    groups: Tensor | None = None  # int64 [N]
    exclude_group: Tensor | None = None  # int64 [Q]: admits rows with groups != exclude_group


NO_FILTERS = Filters()
