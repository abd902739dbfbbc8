"""What a search in the signal asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pytsm.data import names
from pytsm.data.bounds import Time

Metric = Literal["euclidean", "shape"]
Scale = ArrayLike | Mapping[str, float]


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a whole number from 1, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class Search:
    """Holds the options of a search, and checks them.

    Args:
        k, metric, variables, scale, collapse, check_steps: As in :func:`pytsm.find`.
        among, since, until, radius, exclude_own_series, past_only: Its filters.

    Example:
        >>> hits = refine(queries, history, shortlist, Search(k=5, past_only=True))
    """

    k: int = 10
    metric: Metric = "euclidean"
    variables: Sequence[str] | None = None
    scale: Scale | None = None
    collapse: bool = True
    among: ArrayLike | None = None
    since: Time | None = None
    until: Time | None = None
    radius: float | None = None
    exclude_own_series: bool = False
    past_only: bool = False
    check_steps: bool = True

    def __post_init__(self) -> None:
        check_count("k", self.k)
        if self.metric not in get_args(Metric):
            raise ValueError(f"metric must be 'euclidean' or 'shape', not {self.metric!r}")
        if self.metric == "shape" and self.scale is not None:
            raise ValueError("scale has no effect on metric='shape'; leave one of them out")
        if self.radius is not None and not (isinstance(self.radius, Real) and self.radius >= 0):
            raise ValueError(f"radius must be a distance from 0, not {self.radius!r}")

    def given_scales(self, variables: Sequence[str]) -> np.ndarray:
        """``scale`` as float64 [variables]."""
        scale = self.scale
        if isinstance(scale, Mapping | pd.Series):
            by_name = dict(scale.items())
            places = names.positions(variables, list(map(str, by_name)))
            if np.any(places < 0):
                raise ValueError(f"scale has nothing for {variables[int(places.argmin())]!r}")
            scale = np.array(list(by_name.values()))[places]
        scales = np.asarray(scale, float)
        if scales.shape not in ((), (len(variables),)):
            raise ValueError(
                f"scale must be one number, or one for each of {names.preview(variables)}"
            )
        if not np.all((scales > 0) & np.isfinite(scales)):
            raise ValueError(f"scale must be above 0 and finite, not {self.scale!r}")
        return np.broadcast_to(scales, len(variables))
