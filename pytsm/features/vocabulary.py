"""The codes that a model knows."""

import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np

from pytsm.data import Visits, names
from pytsm.data.aliases import SeriesData
from pytsm.modelfile import storable

_OTHER = "<other>"  # stands for every code without a vector of its own


@storable("Vocabulary")
@dataclass(frozen=True)
class Vocabulary:
    """The codes that a model has vectors for. All others, rare or never seen, share the last."""

    codes: tuple[str, ...]
    coverage: float  # the share of the training data's codes that have a vector of their own

    @classmethod
    def fit(cls, visits: Visits, min_count: int = 2) -> Self:
        """The codes that stand in at least ``min_count`` visits, sorted."""
        counts = visits.code_counts()
        common = counts >= min_count
        if not common.any():
            raise ValueError(
                f"X has no code that stands in {min_count} or more visits to learn from"
            )
        codes = sorted({visits.codes[place] for place in np.flatnonzero(common)} - {_OTHER})
        return cls((*codes, _OTHER), float(counts[common].sum() / counts.sum()))

    def apply(self, X: SeriesData) -> Visits:
        """``X`` with its codes numbered as the model knows them."""
        if not isinstance(X, Visits):
            raise TypeError(
                f"the model was fitted on Visits, and X is {type(X).__name__}; "
                "read coded visits with pytsm.read_visits"
            )
        visits = X.select(self.codes, other=_OTHER)
        counts = visits.code_counts()
        if counts.sum() >= 20 and counts[:-1].sum() < counts.sum() * self.coverage / 2:
            warnings.warn(
                f"the model knows only {counts[:-1].sum() / counts.sum():.0%} of the codes in X. "
                f"They look like {names.preview(X.codes[:3])}, and the model's like "
                f"{names.preview(self.codes[:3])}; check the coding system, dots and leading zeros",
                stacklevel=2,
            )
        return visits
