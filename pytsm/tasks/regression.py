"""Regression of one or several numbers: their mean, their median or any quantiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pytsm.modelfile import storable
from pytsm.tasks.base import (
    Task,
    TreeProblem,
    as_numbers,
    column_names,
    known_mean,
    place_of,
    refuse_empty_columns,
)


@storable("Regression")
@dataclass(frozen=True)
class Regression(Task):
    """The outputs are standardised targets: each target's mean, or its quantiles side by side."""

    center: np.ndarray  # float64 [targets]
    spread: np.ndarray  # 0 for a constant target, which is then predicted exactly
    levels: tuple[float, ...]  # the quantiles, in the caller's order; none for the mean

    @classmethod
    def fit(cls, labels: pd.DataFrame, levels: Sequence[float] = ()) -> Self:
        values, names = as_numbers(labels), column_names(labels)
        refuse_empty_columns(values, names)
        center, spread = np.nanmean(values, axis=0), np.nanstd(values, axis=0)
        if len(levels):  # these losses shrug off wild targets, so their scale should too
            center = np.nanmedian(values, axis=0)
            spread = np.nanmean(np.abs(values - center), axis=0)
        return cls(names, center, spread, tuple(map(float, levels)))

    @property
    def _each(self) -> int:
        """The outputs for each target."""
        return max(len(self.levels), 1)

    @property
    def outputs(self) -> int:
        return len(self.names) * self._each

    def targets(self, labels: pd.DataFrame) -> np.ndarray:
        spread = np.where(self.spread > 0, self.spread, 1)
        return ((as_numbers(labels) - self.center) / spread).astype(np.float32)

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if not self.levels:
            return (outputs - targets).square()
        errors = (targets[..., None] - outputs.unflatten(1, (-1, self._each))).unbind(2)
        pairs = zip(errors, self.levels, strict=True)
        pinball = [(error.abs() + (2 * level - 1) * error) for error, level in pairs]
        return torch.stack(pinball).mean(0)

    def start(self, targets: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        if not self.levels:
            return known_mean(targets, weights)
        return np.nanquantile(targets, self.levels, axis=0).T.ravel()

    def predictions(self, outputs: Tensor) -> Tensor:
        """[..., targets, outputs for each], in the targets' own units. Quantiles never cross."""
        values = outputs.unflatten(-1, (-1, self._each))
        if self._each > 1:
            values = values.sort(-1).values[..., np.argsort(np.argsort(self.levels))]
        center, spread = (torch.tensor(part)[:, None] for part in (self.center, self.spread))
        return values * spread + center

    def tree_problems(self, targets: np.ndarray) -> list[TreeProblem]:
        problems = []
        for place, output in enumerate(np.eye(self.outputs)):
            target, level = divmod(place, self._each)
            alpha = self.levels[level] if self.levels else 0.5
            objective = "l2" if not self.levels else "l1" if self.levels == (0.5,) else "quantile"
            problems.append(TreeProblem(objective, targets[:, target], output[None], alpha))
        return problems

    def explained(self, target: object, outputs: Tensor) -> tuple[Tensor, np.ndarray]:
        """A target's mean or its most central quantile, in its own unit."""
        place = 0 if target is None else place_of(target, self.names)
        central = int(np.abs(np.array(self.levels or [0.5]) - 0.5).argmin())
        factors = torch.zeros_like(outputs)
        factors[:, place * self._each + central] = self.spread[place]
        return factors, np.full(len(outputs), self.names[place], object)
