"""What GAINImputer knows of each column: its kind, classes, scale and limits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import numpy as np
import pandas as pd

from pytsm.estimators.gain.classes import class_numbers
from pytsm.estimators.gain.distributions import TIES, Distributions, quantile_points
from pytsm.missingness.table import TableView
from pytsm.modelfile import storable

MAX_CLASSES = 1000
_WILD = 5  # a value this many ranges beyond its column's usual range is a fault of the data
_LARGEST = 1e15  # on the network's scale
_ENOUGH = 20  # values to tell a column's shape

Scale = Literal["unit_range", "equal_ranges", "standard"]
Positions = int | slice | np.ndarray  # of columns; they broadcast against the values
Declared = dict[str, Sequence[str | int]]  # columns under "categorical", "integer" or "ignore"
_ALL = slice(None)


class _Summary(NamedTuple):
    """One numeric column, without its wild values. The defaults serve a categorical one."""

    mean: float = 0.0
    spread: float = 1.0
    least: float = -np.inf
    most: float = np.inf
    floor: float = -np.inf  # no fill lies below it
    ceiling: float = np.inf
    # Only for a skewed column: where its values crowd, their usual distance from there, and the
    # median and spread of asinh((x - edge) / knee).
    edge: float = np.nan
    knee: float = np.nan
    bent_median: float = np.nan
    bent_spread: float = np.nan


@storable("Columns")
@dataclass(frozen=True)
class Columns:
    """The columns that are modelled. Arrays have an entry for each.

    The network sees ``z = (x - offset) / unit``. For a skewed variable of a series it sees
    ``asinh(z)``, standardised by ``bend``, so that small values are told apart as well as large.
    """

    places: np.ndarray  # among all columns
    classes: dict[int, np.ndarray]  # of the categorical ones, by their position in `places`
    integer: np.ndarray
    offset: np.ndarray
    unit: np.ndarray
    bend: np.ndarray  # [2, columns] the median and spread of asinh(z); NaN where z is used as it is
    usual: np.ndarray  # [2, columns] on the network's scale: the range without wild values
    limits: np.ndarray  # [2, columns] in the data's units: no fill lies beyond them
    distributions: Distributions | None  # None in a file of format 1

    @classmethod
    def fit(cls, view: TableView, scale: Scale, declared: Declared) -> Self:
        places, kinds, classes = _choose_columns(view, declared)
        summaries, points = [], []
        for at, place in enumerate(places):
            if at in classes:
                summaries.append(_Summary())
                points.append((np.empty(0), np.empty(0)))
            else:
                values = np.sort(view.observed_numbers(place)[1])
                usual = _without_wild(values)
                summaries.append(_summarize(values, usual))
                points.append(quantile_points(usual))
        table: list[np.ndarray] = list(np.array(summaries).T)
        mean, spread, least, most, floor, ceiling, edge, knee, *bent = table
        numeric, bend = np.isfinite(least), np.full((2, len(places)), np.nan)
        span: np.ndarray = np.where(numeric & (most > least), most - least, 1.0)
        if scale == "unit_range":
            offset, unit = np.where(numeric, least, 0.0), span
        elif scale == "standard":
            skewed = ~np.isnan(knee)
            bend = np.array(bent)
            offset = np.where(skewed, edge, mean)
            unit = np.where(skewed, knee, np.where(most > least, spread, 1.0))
        else:  # errors count as they do on the min-max scale, and spreads average 1
            shares = (spread / span)[numeric]
            typical = np.sqrt(np.mean(shares**2)) if shares.any() else 1.0
            offset, unit = mean, np.where(numeric, span * typical, 1.0)
        ranges, limits = np.array([least, most]), np.array([floor, ceiling])
        integer, distributions = kinds == "integer", Distributions.of(points)
        columns = cls(places, classes, integer, offset, unit, bend, ranges, limits, distributions)
        return replace(columns, usual=np.where(numeric, columns.scaled(ranges), ranges))

    @property
    def categories(self) -> list[int]:
        """Each column's number of classes, or 0."""
        return [len(self.classes.get(at, ())) for at in range(len(self.places))]

    @property
    def numeric(self) -> np.ndarray:
        """Positions in ``places``."""
        return np.delete(np.arange(len(self.places)), list(self.classes))

    def scaled(self, values: np.ndarray, at: Positions = _ALL) -> np.ndarray:
        """Numbers in the data's units, on the network's scale."""
        x = values - self.offset[at]
        x /= self.unit[at]
        x.clip(-_LARGEST, _LARGEST, out=x)
        median, spread = self.bend[:, at]
        if np.isnan(median).all():
            return x
        return np.where(np.isnan(median), x, (np.arcsinh(x) - median) / spread)

    def unscaled(self, x: np.ndarray, at: Positions = _ALL) -> np.ndarray:
        """The inverse of :meth:`scaled`, as float64."""
        median, spread = self.bend[:, at]
        if not np.isnan(median).all():
            largest = np.arcsinh(_LARGEST)
            x = np.where(
                np.isnan(median), x, np.sinh((x * spread + median).clip(-largest, largest))
            )
        values = np.multiply(x, self.unit[at], dtype=float)
        values += self.offset[at]
        return values

    def encode(self, view: TableView, rows: slice, numbers: np.ndarray) -> np.ndarray:
        """float32 [rows, columns] of scaled values and class numbers. A new class gives NaN.

        ``numbers`` holds the numeric columns of these rows, as ``view.numbers`` reads them.
        """
        numeric = self.numeric
        x = np.empty((len(numbers), len(self.places)), np.float32)
        x[:, numeric] = self.scaled(numbers, numeric)
        for at, classes in self.classes.items():
            x[:, at] = class_numbers(classes, view.frame.iloc[rows, self.places[at]])
        return x

    def training_values(self, view: TableView) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each column, its observed rows and their encoded values. Wild ones teach nothing."""
        for at, place in enumerate(self.places):
            if at in self.classes:
                rows, values = view.observed(place)
                x = class_numbers(self.classes[at], values).astype(np.float32)
            else:
                rows, numbers = view.observed_numbers(place)
                x = self.scaled(numbers, at).astype(np.float32)
            kept = ~self.unusual(x, at)
            yield rows[kept], x[kept]

    def tame(self, x: np.ndarray, at: Positions = _ALL) -> np.ndarray:
        """``x`` held to the usual range, widened on each side by its own length."""
        low, high = self.usual[:, at]
        extra = np.nan_to_num(high - low, posinf=0.0)
        return x.clip((low - extra).astype(x.dtype), (high + extra).astype(x.dtype))

    def unusual(self, x: np.ndarray, at: Positions = _ALL) -> np.ndarray:
        """True beyond the usual range."""
        low, high = self.usual[:, at].astype(x.dtype)
        return (x < low) | (x > high)

    def bounded(self, values: np.ndarray, limits: np.ndarray | None = None) -> np.ndarray:
        """``values`` in the data's units, within the limits, and whole where they must be."""
        values = values.clip(*(self.limits if limits is None else limits))
        values[:, self.integer] = values[:, self.integer].round() + 0.0  # no -0
        return values


def _choose_columns(
    view: TableView, declared: Declared
) -> tuple[np.ndarray, np.ndarray, dict[int, np.ndarray]]:
    """The places of the columns to model, their kinds, and the classes of the categorical ones."""
    kinds, taken = view.kinds.copy(), set[int]()
    for kind, columns in declared.items():
        chosen = view.places(columns, kind)
        if twice := taken.intersection(chosen):
            raise ValueError(
                f"column {view.names[twice.pop()]!r} is in two of {', '.join(declared)}; "
                "keep it in one"
            )
        kinds[chosen] = kind
        taken.update(chosen)
    places: list[int] = []
    classes = {}
    for place in np.flatnonzero((kinds != "other") & (kinds != "ignore")).tolist():
        values = view.observed(place)[1]
        if not len(values):
            continue
        if kinds[place] == "categorical":
            labels = np.asarray(pd.factorize(values, sort=True)[1].to_numpy())
            if place in taken and len(labels) > MAX_CLASSES:
                raise ValueError(
                    f"column {view.names[place]!r} has {len(labels):,} classes, and the limit is "
                    f"{MAX_CLASSES:,}; merge the rare ones, or list it in ignore"
                )
            is_name = place not in taken and _ENOUGH < len(labels) == len(values)
            if is_name or len(labels) > MAX_CLASSES:
                continue
            classes[len(places)] = labels
        elif kinds[place] == "integer" and place not in taken and _is_id(values):
            continue
        places.append(place)
    if not places:
        raise ValueError(
            f"X has no values to learn from in its {len(view)} rows; "
            "it needs a column of numbers or classes that is not empty"
        )
    return np.array(places), kinds[places], classes


def _is_id(integers: pd.Series) -> bool:
    """Whether a column never repeats where measurements would, or is too long to be measured."""
    least, most = int(integers.min()), int(integers.max())
    if max(-least, most) > 2**53:
        return True
    # About this many pairs would be equal if the values were spread at random over their range.
    expected_repeats = len(integers) ** 2 / (2 * (most - least + 1))
    return expected_repeats > 10 and integers.is_unique


def _without_wild(values: np.ndarray) -> np.ndarray:
    """Sorted ``values`` without those that lie far from all the rest."""
    if len(values) >= _ENOUGH:
        outer = 1 + len(values) // 1000
        low, high = values[outer], values[-1 - outer]
        if (reach := _WILD * (high - low)) > 0:
            return values[(values >= low - reach) & (values <= high + reach)]
    return values


def _summarize(values: np.ndarray, usual: np.ndarray) -> _Summary:
    """From a column's sorted values, with and without the wild ones."""
    least, most = values[0], values[-1]
    floor = least if values[:TIES][-1] == least else 0.0 if least >= 0 else -np.inf
    ceiling = most if values[-TIES:][0] == most else 0.0 if most <= 0 else np.inf
    span = usual[-1] - usual[0] or 1.0  # keeps the squares within float64
    spread = (usual / span).std() * span
    summary = _Summary(usual.mean(), spread, usual[0], usual[-1], floor, ceiling)
    if len(usual) < _ENOUGH:
        return summary
    # A column is skewed if half its values lie within one spread of an edge; for a normal one it
    # takes two. Such a column ends at its extreme on that side.
    outer, long_above = len(usual) // 50, summary.mean >= np.median(usual)
    edge = usual[outer] if long_above else usual[-1 - outer]
    distances = usual[usual > edge] - edge if long_above else edge - usual[usual < edge]
    if not len(distances) or (knee := np.median(distances)) >= spread:
        return summary
    summary = summary._replace(floor=least) if long_above else summary._replace(ceiling=most)
    bent = np.arcsinh(((usual - edge) / knee).clip(-_LARGEST, _LARGEST))
    return summary._replace(
        edge=edge, knee=knee, bent_median=np.median(bent), bent_spread=bent.std()
    )
