"""What GAINImputer knows of each column: its kind, classes, scale and limits."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from pytsm.data import names
from pytsm.missingness.grid import Grid
from pytsm.modelfile import storable

MAX_CLASSES = 1000
_WILD = 5  # a value this many ranges beyond its column's usual range is a fault of the data
_TIES = 3  # an extreme that occurs this often is a limit, as 100 is for a percentage
_LARGEST = 1e15  # on the network's scale

Scale = Literal["unit_range", "equal_ranges", "standard"]


@storable("Columns")
@dataclass(frozen=True)
class Columns:
    """The columns that are modelled. Arrays have an entry for each."""

    places: np.ndarray  # among all columns
    classes: dict[int, np.ndarray]  # of the categorical ones, by their position in `places`
    integer: np.ndarray
    offset: np.ndarray  # the network sees (x - offset) / unit
    unit: np.ndarray
    usual: np.ndarray  # [2, columns] on the network's scale: the range without wild values
    limits: np.ndarray  # [2, columns] in the data's units: no fill lies beyond them

    @classmethod
    def fit(cls, grid: Grid, scale: Scale, **declared: Any) -> Self:
        """``declared`` lists columns under "categorical", "integer" or "ignore"."""
        kinds, taken = grid.kinds.copy(), set[int]()
        for kind, columns in declared.items():
            chosen = grid.places(columns, kind)
            if twice := taken.intersection(chosen):
                raise ValueError(
                    f"column {grid.names[twice.pop()]!r} is in two of {', '.join(declared)}; "
                    "keep it in one"
                )
            kinds[chosen] = kind
            taken.update(chosen)
        kinds[grid.missing.all(0)] = "other"
        found = {}
        for place in np.flatnonzero(kinds == "categorical"):
            column = grid.frame.iloc[:, place]
            found[place] = labels = np.asarray(pd.factorize(column, sort=True)[1].to_numpy())
            if place in taken and len(labels) > MAX_CLASSES:
                raise ValueError(
                    f"column {grid.names[place]!r} has {len(labels):,} classes, and the limit is "
                    f"{MAX_CLASSES:,}; merge the rare ones, or list it in ignore"
                )
            is_name = place not in taken and 20 < len(labels) == column.count()
            if is_name or len(labels) > MAX_CLASSES:
                kinds[place] = "other"
        places = np.flatnonzero((kinds != "other") & (kinds != "ignore"))
        if not len(places):
            raise ValueError(
                f"X has no values to learn from in its {len(grid.frame)} rows; "
                "it needs a column of numbers or classes that is not empty"
            )
        classes = {at: found[place] for at, place in enumerate(places) if place in found}
        numeric = np.flatnonzero(kinds[places] != "categorical")
        offset, unit = np.zeros(len(places)), np.ones(len(places))
        usual = np.repeat([[-np.inf], [np.inf]], len(places), 1)
        limits = usual.copy()
        if len(numeric):
            values = grid.numbers(places[numeric])
            summary = np.array([_summarize(column) for column in values.T]).T
            mean, spread, low, high = summary[:4]
            limits[:, numeric] = summary[4:]
            span = np.where(high > low, high - low, 1.0)
            if scale == "unit_range":
                offset[numeric], unit[numeric] = low, span
            elif scale == "standard":
                offset[numeric], unit[numeric] = mean, np.where(high > low, spread, 1.0)
            else:  # errors count as they do on the min-max scale, and spreads average 1
                typical = np.sqrt(np.mean((spread / span) ** 2)) or 1.0
                offset[numeric], unit[numeric] = mean, span * typical
            usual[:, numeric] = (summary[2:4] - offset[numeric]) / unit[numeric]
        return cls(places, classes, kinds[places] == "integer", offset, unit, usual, limits)

    @property
    def categories(self) -> list[int]:
        """Each column's number of classes, or 0."""
        return [len(self.classes.get(at, ())) for at in range(len(self.places))]

    @property
    def numeric(self) -> np.ndarray:
        """Positions in ``places``."""
        return np.delete(np.arange(len(self.places)), list(self.classes))

    def encode(self, grid: Grid) -> np.ndarray:
        """float32 [rows, columns] of scaled values and class numbers. A new class gives NaN."""
        x, numeric = np.empty((len(grid.frame), len(self.places)), np.float32), self.numeric
        values = grid.numbers(self.places[numeric])
        values -= self.offset[numeric]
        values /= self.unit[numeric]
        x[:, numeric] = values.clip(-_LARGEST, _LARGEST, out=values)
        for at, labels in self.classes.items():
            codes, present = pd.factorize(grid.frame.iloc[:, self.places[at]])
            known = pd.Index(labels, object).get_indexer(present.astype(object))
            if len(present) and known.max() < 0 and _is_text(labels) != _is_text(present):
                raise ValueError(
                    f"column {grid.names[self.places[at]]!r} holds {names.preview(present, 3)}, "
                    f"and was fitted on {names.preview(labels, 3)}; give it the same dtype"
                )
            x[:, at] = np.append(np.where(known < 0, np.nan, known), np.nan)[codes]
        return x

    def tame(self, x: np.ndarray) -> np.ndarray:
        """``x`` held to the usual range, widened on each side by its own length."""
        low, high = self.usual
        extra = np.nan_to_num(high - low, posinf=0.0)
        return x.clip((low - extra).astype(x.dtype), (high + extra).astype(x.dtype))

    def unusual(self, x: np.ndarray) -> np.ndarray:
        """True beyond the usual range."""
        low, high = self.usual.astype(x.dtype)
        return (x < low) | (x > high)

    def decode(self, x: np.ndarray, limits: Any = None) -> np.ndarray:
        """float64 values in the data's units, within the limits, and whole where they must be."""
        values = x * self.unit
        values += self.offset
        values.clip(*(self.limits if limits is None else limits), out=values)
        values[:, self.integer] = values[:, self.integer].round() + 0.0  # no -0
        return values


def _is_text(labels: Any) -> bool:
    return isinstance(labels[0], str)


def _summarize(column: np.ndarray) -> tuple[float, ...]:
    """Mean, spread, least and most without wild values, and the limits of fills."""
    values = np.sort(column[~np.isnan(column)])
    least, most = values[0], values[-1]
    floor = least if values[:_TIES][-1] == least else 0.0 if least >= 0 else -np.inf
    ceiling = most if values[-_TIES:][0] == most else 0.0 if most <= 0 else np.inf
    if len(values) >= 20:
        outer = 1 + len(values) // 1000
        low, high = values[outer], values[-1 - outer]
        if (reach := _WILD * (high - low)) > 0:
            values = values[(values >= low - reach) & (values <= high + reach)]
    span = values[-1] - values[0] or 1.0  # keeps the squares within float64
    return values.mean(), (values / span).std() * span, values[0], values[-1], floor, ceiling
