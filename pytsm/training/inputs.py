"""Scaled rows as batches of tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pytsm.data.cells import DenseCells, SparseCells
from pytsm.features.batch import Batch
from pytsm.features.scaling import Scaling
from pytsm.ops import backends
from pytsm.ops.gather import gather
from pytsm.ops.sparse import SparseValues
from pytsm.training.batching import shuffled_batches, sorted_batches
from pytsm.training.pasts import Pasts

_TRAINING_CELLS = 1 << 24  # very long or very wide rows make smaller batches, to bound the memory
_PREDICTION_ROWS = 1024
_PREDICTION_CELLS = 1 << 21  # keeps a batch's values within the cache
_REMEMBERED_CELLS = 1 << 23  # summaries of this size are kept, however small the data is
# From this many variables, with at most this share of cells observed, sparse batches are quicker.
_SPARSE_WIDTH, _SPARSE_SHARE = 128, 1 / 16
_SAMPLE_STEPS = 256


@dataclass(frozen=True)
class ScaledRows:
    """Rows that are ready to be cut into batches."""

    data: Any  # a Panel of scaled values, or Visits
    static: np.ndarray  # float32 [rows, Scaling.static_size]
    time_scale: float
    device: torch.device
    waits: np.ndarray | None = field(default=None, kw_only=True)  # float32 [rows, wait_size]
    # Gives the scaled summaries of the rows at some positions, float32 [len(rows), F].
    summarize: Callable[[np.ndarray], np.ndarray] | None = field(default=None, kw_only=True)
    pasts: Pasts | None = field(default=None, kw_only=True)  # if rows that share one go together
    sparse: bool = field(default=False, kw_only=True)  # whether a batch's values are SparseValues
    with_steps: bool = field(default=True, kw_only=True)  # false if nothing reads a batch's values

    @classmethod
    def of(cls, scaling: Scaling, X: Any, device: torch.device, **leeway: Any) -> Self:
        """``X`` matched to the training data and scaled. ``leeway`` goes to ``Scaling.match``."""
        data = scaling.match(X, **leeway)
        static, waits = scaling.scaled_static(data), scaling.scaled_waits(data)
        if scaling.variables:
            data = data.map_values(scaling.values.transform)
        is_visits = not hasattr(data, "variables")
        return cls(data, static, scaling.time_scale, device, waits=waits, sparse=is_visits)

    def __len__(self) -> int:
        return len(self.data)

    def sparse_if_quicker(self) -> Self:
        """The same rows, batched as ``SparseValues`` if they are wide and mostly empty."""
        cells = self.data.storage.cells
        if self.sparse:  # Visits, whose rare codes were renamed to one
            return replace(self, data=self.data.as_sparse())
        if isinstance(cells, SparseCells):
            return replace(self, sparse=True)
        if cells.table.shape[1] < _SPARSE_WIDTH or not len(cells.table):
            return self
        sample = cells.table[:: 1 + len(cells.table) // _SAMPLE_STEPS]
        if (sample == sample).mean() > _SPARSE_SHARE:
            return self
        return replace(self, data=self.data.as_sparse(), sparse=True)

    def for_many_passes(self) -> Self:
        """The same batches, with each row summarised once if that takes little memory."""
        if self.summarize is None:
            return self
        cells = len(self) * self.summarize(np.arange(0)).shape[1]
        if cells > max(_REMEMBERED_CELLS, self.data.storage.cells.nbytes // 4):
            return self
        pieces = np.array_split(np.arange(len(self)), 1 + cells // _PREDICTION_CELLS)
        table = np.concatenate([self.summarize(rows) for rows in pieces])
        return replace(self, summarize=lambda rows: table.take(rows, axis=0))

    def batch(self, rows: np.ndarray) -> Batch:
        def tensor(array: Any) -> Tensor:
            return torch.as_tensor(array, device=self.device)

        series, owners, ends = rows, None, None
        if self.pasts is not None:
            series, places = self.pasts.longest(rows)
            owners, ends = tensor(places), tensor(self.data.lengths[rows])
        values, times, lengths = self._steps(series)
        nothing = np.empty((len(rows), 0), np.float32)
        return Batch(
            values=SparseValues(*map(tensor, values))
            if isinstance(values, tuple)
            else tensor(values),
            times=tensor(times),
            lengths=tensor(lengths),
            static=tensor(self.static[series]),
            rows=tensor(rows),
            summaries=tensor(nothing if self.summarize is None else self.summarize(rows)),
            waits=tensor(nothing if self.waits is None else self.waits[rows]),
            owners=owners,
            ends=ends,
            width=len(self.data.column_names),
            step_count=int(lengths.sum()),
        )

    def _steps(self, rows: np.ndarray) -> tuple[Any, Any, np.ndarray]:
        """The values, times and lengths of these rows, on the host."""
        ticks, cells, firsts, unit = self.data.storage
        if not self.with_steps:
            no_steps = np.zeros(len(rows), np.int64)
            return np.empty((len(rows), 0, 0), np.float32), np.empty((len(rows), 0)), no_steps
        if self.sparse:
            steps, padding, times, lengths = self.data.padded_steps(rows)
            taken = cells.take(steps[~padding])
            values = taken.values, taken.columns.astype(np.int64), taken.offsets
            return values, times / self.time_scale, lengths
        if (kernels := backends.cpu_kernels()) and isinstance(cells, DenseCells):
            stored = cells.table, ticks, firsts[rows], self.data.lengths[rows], unit
            return gather(kernels, self.time_scale, *stored)
        padded = self.data.batch(rows)
        return padded.x, padded.times / self.time_scale, padded.lengths

    def _most_steps(self, cells: int, width: int) -> int:
        """How many steps fit in ``cells``, if a step takes ``width`` numbers beside its values."""
        if not self.with_steps and self.pasts is None:
            return np.iinfo(np.int64).max
        return cells // max(width, 0 if self.sparse else len(self.data.column_names))

    def shuffled(self, rows: np.ndarray, size: int, rng: np.random.Generator) -> list[np.ndarray]:
        """One epoch's batches of ``rows``: ``size`` rows or shared pasts, of like length."""
        steps = self._most_steps(_TRAINING_CELLS, 64)
        if self.pasts is None:
            lengths = self.data.lengths if self.with_steps else None
            return shuffled_batches(rows, size, rng, lengths, steps)
        batches = self.pasts.batches(
            rows, lambda series, lengths: shuffled_batches(series, size, rng, lengths, steps)
        )
        return [rows[places] for places in batches]

    def in_order_of_length(self, rows: np.ndarray, width: int = 0) -> list[np.ndarray]:
        """Batches for prediction, as places in ``rows``. ``width`` is as in :meth:`map`."""
        steps = self._most_steps(_PREDICTION_CELLS, max(width, 32))

        def cut(series: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
            return sorted_batches(series, lengths, _PREDICTION_ROWS, steps)

        if self.pasts is None:
            return cut(np.arange(len(rows)), self.data.lengths[rows])
        return self.pasts.batches(rows, cut)

    def map(
        self, function: Callable[[Batch], Tensor], rows: np.ndarray | None = None, width: int = 0
    ) -> Tensor:
        """``function(batch)``, [R, ...], for all rows or for ``rows`` in order, without gradients.

        ``width`` is about how many numbers the function holds for each step, which bounds a batch.
        """
        rows = np.arange(len(self)) if rows is None else rows
        result = None
        with torch.no_grad():
            for places in self.in_order_of_length(rows, width) or [np.arange(0)]:
                part = function(self.batch(rows[places]))
                if result is None:
                    result = part.new_empty(len(rows), *part.shape[1:])
                result[places] = part
        assert result is not None
        return result
