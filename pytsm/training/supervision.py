"""Rows with their targets and weights: what one network is trained or validated on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pytsm.training.inputs import ScaledRows

RowLoss = Callable[[Tensor, Tensor], Tensor]  # from outputs [R, outputs] and targets to [R]

# A row's summaries cost as much as several steps of an encoder, and neighbouring rows say nearly
# the same. So an epoch draws about one row for this many steps, but never fewer than so many rows.
_STEPS_A_ROW = 10
_FEWEST_DRAWN = 4096


@dataclass(frozen=True)
class Supervision:
    """The rows at the positions ``rows``. The other fields cover all the rows of ``inputs``."""

    inputs: ScaledRows
    rows: np.ndarray
    targets: Tensor
    weights: np.ndarray | None  # with a mean of 1; None if all are 1
    chances: np.ndarray | None = None  # that an epoch draws each row; None if it takes them all

    def thinned(self, strata: np.ndarray | None) -> Self:
        """Draws a sample where there is a row at most steps, with more of the rare strata.

        A drawn row also stands for those left out, so the loss is unbiased.
        """
        pasts = self.inputs.pasts
        if pasts is None:
            return self
        longest = pasts.longest(self.rows)[0]
        budget = max(pasts.lengths[longest].sum() / _STEPS_A_ROW, len(longest), _FEWEST_DRAWN)
        if budget >= len(self.rows):
            return self
        rarity: np.ndarray = np.ones(len(self.inputs))
        if strata is not None:
            _, places, counts = np.unique(strata, return_inverse=True, return_counts=True)
            rarity = counts[places] ** -0.5
        return replace(self, chances=np.minimum(rarity * budget / rarity[self.rows].sum(), 1))

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """The rows of one epoch."""
        if self.chances is None:
            return self.rows
        # Evenly spaced draws, so that every stretch of a series is seen and none is drawn twice.
        passed = np.floor(rng.random() + np.append(0, self.chances[self.rows].cumsum()))
        drawn = self.rows[np.diff(passed) > 0]
        return drawn if len(drawn) else self.rows[:1]

    def drawn_weights(self) -> np.ndarray | None:
        """The weight that each row has when it is drawn."""
        if self.chances is None:
            return self.weights
        return (1 if self.weights is None else self.weights) / self.chances

    def on(self, rows: np.ndarray) -> Self:
        return replace(self, rows=rows)

    def units(self) -> int:
        """What ``batch_size`` counts: the rows, or their pasts if they share them."""
        pasts = self.inputs.pasts
        return len(self.rows if pasts is None else pasts.longest(self.rows)[0])

    def total_weight(self) -> float:
        """What an epoch's rows weigh together, on average."""
        return float(len(self.rows) if self.weights is None else self.weights[self.rows].sum())

    def drawn_weight(self, rows: np.ndarray) -> float:
        weights = self.drawn_weights()
        return float(len(rows) if weights is None else weights[rows].sum())

    def summed(self, row_loss: RowLoss) -> Callable[[Tensor, Tensor], Tensor]:
        """A function from the outputs and the positions of some rows to their summed loss."""
        drawn = self.drawn_weights()
        device = self.targets.device
        weights = None if drawn is None else torch.from_numpy(drawn.astype(np.float32)).to(device)

        def loss(outputs: Tensor, rows: Tensor) -> Tensor:
            losses = row_loss(outputs, self.targets[rows])
            return losses.sum() if weights is None else losses @ weights[rows]

        return loss
