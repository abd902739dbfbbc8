"""Scaled series as batches of tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pytsm.data import Visits
from pytsm.data.cells import DenseCells
from pytsm.features.batch import Batch
from pytsm.features.scaling import Scaling
from pytsm.ops import backends
from pytsm.ops.gather import gather
from pytsm.ops.sparse import SparseValues
from pytsm.training.batching import shuffled_batches, sorted_batches

_TRAINING_CELLS = 1 << 24  # very long or very wide rows make smaller batches, to bound the memory
_PREDICTION_ROWS = 1024
_PREDICTION_CELLS = 1 << 21  # keeps a batch's values within the cache
_REMEMBERED_CELLS = 1 << 25


@dataclass(frozen=True)
class Inputs:
    """Rows that are ready to be cut into batches."""

    data: Any  # a Panel of scaled values, or Visits
    static: np.ndarray  # float32 [rows, Scaling.static_size]
    time_scale: float
    device: torch.device
    # Gives what stands in a batch as `static`, where that is more than the static features.
    describe: Callable[[Batch], Tensor] | None = field(default=None, kw_only=True)

    @classmethod
    def of(cls, scaling: Scaling, X: Any, device: torch.device) -> Self:
        """``X`` matched to the training data by name, and scaled."""
        data = scaling.match(X)
        static = scaling.scaled_static(data)
        if scaling.variables:
            data = data.map_values(scaling.values.transform)
        return cls(data, static, scaling.time_scale, device)

    def __len__(self) -> int:
        return len(self.data)

    def _width(self, least: int) -> int:
        return max(least, len(getattr(self.data, "variables", ())))

    def batch(self, rows: np.ndarray) -> Batch:
        def tensor(array: Any) -> Tensor:
            return torch.as_tensor(array, device=self.device)

        values: Tensor | SparseValues
        ticks, cells, firsts, unit = self.data.storage
        if (kernels := backends.cpu_kernels()) and isinstance(cells, DenseCells):
            stored = cells.table, ticks, firsts[rows], self.data.lengths[rows], unit
            x, times, lengths = gather(kernels, self.time_scale, *stored)
            values, width = tensor(x), x.shape[2]
        else:
            parts = self.data.batch(rows)
            times, lengths = parts.times / self.time_scale, parts.lengths
            if isinstance(self.data, Visits):
                ones = torch.ones(len(parts.codes), device=self.device)
                values = SparseValues(ones, tensor(parts.codes), tensor(parts.offsets))
                width = len(self.data.codes)
            else:
                values, width = tensor(parts.x), parts.x.shape[2]
        batch = Batch(values, width, tensor(times), tensor(lengths), tensor(self.static[rows]))
        return replace(batch, static=self.describe(batch)) if self.describe else batch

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
