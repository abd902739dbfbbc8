"""Scaled series as batches of tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pytsm.data import panel
from pytsm.estimators.batching import shuffled_batches, sorted_batches
from pytsm.ops import backends
from pytsm.ops.gather import gather

# What Panel.batch or Visits.batch gives, with tensors for its arrays: `times` (float64 [B, T], in
# units of time_scale), `lengths`, `static` (no NaN), and `x` or else `codes` and `offsets`.
Batch = Any

_TRAINING_CELLS = 1 << 24  # very long or very wide rows make smaller batches, to bound the memory
_PREDICTION_ROWS = 1024
_PREDICTION_CELLS = 1 << 21  # keeps a batch's values within the cache
_REMEMBERED_CELLS = 1 << 25


@dataclass(frozen=True)
class Inputs:
    """What ``Scaling.apply`` returns."""

    data: Any  # a Panel of scaled values, or Visits
    static: np.ndarray  # float32 [rows, Scaling.static_size]
    time_scale: float
    device: torch.device
    # Gives what stands in a batch as `static`, where that is more than the static features.
    describe: Callable[[Batch], Tensor] | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.data)

    def _width(self, least: int) -> int:
        return max(least, len(getattr(self.data, "variables", ())))

    def batch(self, rows: np.ndarray) -> Batch:
        if (kernels := backends.cpu_kernels()) and (stored := panel.dense_rows(self.data, rows)):
            parts: Any = panel.Batch._make(
                (*gather(kernels, self.time_scale, *stored), self.static[rows])
            )
        else:
            parts = self.data.batch(rows)
            parts = parts._replace(times=parts.times / self.time_scale, static=self.static[rows])
        batch = parts._make(torch.as_tensor(part, device=self.device) for part in parts)
        return batch._replace(static=self.describe(batch)) if self.describe else batch

    def for_many_passes(self) -> Self:
        """The same batches, with ``describe`` done once for each row if its results fit."""
        if self.describe is None:
            return self
        if len(self) * self.batch(np.arange(0)).static.shape[1] > _REMEMBERED_CELLS:
            return self
        static = self.map(lambda batch: batch.static).cpu().numpy()
        return replace(self, static=static, describe=None)

    def shuffled(self, rows: np.ndarray, size: int, rng: np.random.Generator) -> list[np.ndarray]:
        """One epoch's batches of ``rows``, each of rows of like length."""
        return shuffled_batches(
            rows, size, rng, self.data.lengths, _TRAINING_CELLS // self._width(64)
        )

    def map(
        self, function: Callable[[Batch], Tensor], rows: np.ndarray | None = None, width: int = 0
    ) -> Tensor:
        """``function(batch)``, [B, ...], for all rows or for ``rows`` in order, without gradients.

        ``width`` is about how many numbers the function holds for each step, which bounds a batch.
        """
        rows = np.arange(len(self)) if rows is None else rows
        steps = _PREDICTION_CELLS // self._width(max(width, 32))
        batches = sorted_batches(
            np.arange(len(rows)), self.data.lengths[rows], _PREDICTION_ROWS, steps
        )
        result = None
        with torch.no_grad():
            for places in batches or [np.arange(0)]:
                part = function(self.batch(rows[places]))
                if result is None:
                    result = part.new_empty(len(rows), *part.shape[1:])
                result[places] = part
        assert result is not None
        return result
