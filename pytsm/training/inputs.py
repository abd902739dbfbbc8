"""Scaled rows as batches of tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pytsm.data import Panel, Visits
from pytsm.data.aliases import SeriesData
from pytsm.data.cells import DenseCells, SparseCells
from pytsm.data.sequences import Sequences
from pytsm.features.batch import Batch
from pytsm.features.scaling import Scaling
from pytsm.ops import backends
from pytsm.ops.gather import gather
from pytsm.ops.sparse import SparseValues
from pytsm.training.batching import shuffled_batches, sorted_batches
from pytsm.training.pasts import Pasts
from pytsm.training.transfer import DeviceMeasurements, DeviceTable, fits_on, send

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

    data: Sequences  # a Panel of scaled values, or Visits
    static: np.ndarray  # float32 [rows, Scaling.static_size]
    time_scale: float
    device: torch.device
    waits: np.ndarray | None = field(default=None, kw_only=True)  # float32 [rows, wait_size]
    # Gives the scaled summaries of the rows at some positions, float32 [len(rows), F].
    summarize: Callable[[np.ndarray], np.ndarray] | None = field(default=None, kw_only=True)
    pasts: Pasts | None = field(default=None, kw_only=True)  # if rows that share one go together
    sparse: bool = field(default=False, kw_only=True)  # whether a batch's values are SparseValues
    with_steps: bool = field(default=True, kw_only=True)  # false if nothing reads a batch's values
    # What ``for_many_passes`` keeps: the values on a GPU, and the summaries of all rows.
    kept_cells: DeviceTable | DeviceMeasurements | None = field(default=None, kw_only=True)
    kept_summaries: DeviceTable | None = field(default=None, kw_only=True)

    @classmethod
    def of(cls, scaling: Scaling, X: SeriesData, device: torch.device, **leeway: Any) -> Self:
        """``X`` matched to the training data and scaled. ``leeway`` goes to ``Scaling.match``."""
        data = scaling.match(X, **leeway)
        static, waits = scaling.scaled_static(data), scaling.scaled_waits(data)
        if scaling.variables:
            data = data.map_values(scaling.values.transform)
        sparse = isinstance(data, Visits)
        return cls(data, static, scaling.time_scale, device, waits=waits, sparse=sparse)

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
        """The same batches, made more quickly. The stored cells may not be replaced afterwards.

        A GPU keeps the values if they fit, and each row is summarised once if that takes little
        memory.
        """
        return replace(self, kept_cells=self._cells_on_gpu(), kept_summaries=self._all_summaries())

    def _cells_on_gpu(self) -> DeviceTable | DeviceMeasurements | None:
        cells = self.data.storage.cells
        if not self.with_steps:
            return None
        if isinstance(cells, DenseCells):
            table = DeviceTable(cells.table, self.device)
            return table if table.is_on_gpu else None
        fits = fits_on(self.device, cells.nbytes)
        return DeviceMeasurements(cells, self.device) if fits else None

    def _all_summaries(self) -> DeviceTable | None:
        if self.summarize is None:
            return None
        cells = len(self) * self.summarize(np.arange(0)).shape[1]
        if cells > max(_REMEMBERED_CELLS, self.data.storage.cells.nbytes // 4):
            return None
        pieces = np.array_split(np.arange(len(self)), 1 + cells // _PREDICTION_CELLS)
        return DeviceTable(np.concatenate([self.summarize(rows) for rows in pieces]), self.device)

    def batch(self, rows: np.ndarray) -> Batch:
        """The rows at these positions, on the device. The host never waits for a GPU here."""
        series, owners, ends = rows, None, None
        if self.pasts is not None:
            series, places = self.pasts.longest(rows)
            owners, ends = send(self.device, places, self.data.lengths[rows])
        values, host_times, host_lengths = self._steps(series)
        host_waits = _no_columns(rows) if self.waits is None else self.waits[rows]
        times, lengths, static, positions, waits = send(
            self.device, host_times, host_lengths, self.static[series], rows, host_waits
        )
        width = len(self.data.column_names)
        if isinstance(values, SparseValues) and not self.sparse:
            values = values.dense(lengths, times.shape[1], width)
        return Batch(
            values=values,
            times=times,
            lengths=lengths,
            static=static,
            rows=positions,
            summaries=self._summaries(rows),
            waits=waits,
            owners=owners,
            ends=ends,
            width=width,
            step_count=int(host_lengths.sum()),
        )

    def _summaries(self, rows: np.ndarray) -> Tensor:
        if self.summarize is None:
            return torch.empty(len(rows), 0, dtype=torch.float32, device=self.device)
        if self.kept_summaries is not None:
            return self.kept_summaries.take(rows)
        return send(self.device, self.summarize(rows))[0]

    def _steps(
        self, rows: np.ndarray
    ) -> tuple[Tensor | SparseValues, Tensor | np.ndarray, np.ndarray]:
        """The values of these rows on the device, and their times and lengths on the host."""
        if not self.with_steps:
            nothing = torch.empty(len(rows), 0, 0, dtype=torch.float32, device=self.device)
            return nothing, np.empty((len(rows), 0)), np.zeros(len(rows), np.int64)
        if self.kept_cells is None and not self.sparse:
            x, times, lengths = self._padded_on_host(rows)
            return send(self.device, x)[0], times, lengths
        steps, padding, elapsed, lengths = self.data.padded_steps(rows)
        values: Tensor | SparseValues
        if isinstance(self.kept_cells, DeviceTable):
            values = self.kept_cells.take(np.where(padding, -1, steps))
        elif self.kept_cells is not None:
            values = self.kept_cells.take(steps[~padding])
        else:
            taken = self.data.storage.cells.take(steps[~padding])
            assert isinstance(taken, SparseCells)  # see ``sparse_if_quicker``
            columns = taken.columns.astype(np.int64)
            values = SparseValues(*send(self.device, taken.values, columns, taken.offsets))
        return values, elapsed / self.time_scale, lengths

    def _padded_on_host(
        self, rows: np.ndarray
    ) -> tuple[Tensor | np.ndarray, Tensor | np.ndarray, np.ndarray]:
        ticks, cells, firsts, unit = self.data.storage
        if (kernels := backends.cpu_kernels()) and isinstance(cells, DenseCells):
            stored = cells.table, ticks, firsts[rows], self.data.lengths[rows], unit
            return gather(kernels, self.time_scale, *stored)
        assert isinstance(self.data, Panel)  # Visits are always batched as SparseValues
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
                result[send(part.device, places)[0]] = part
        assert result is not None
        return result


def _no_columns(rows: np.ndarray) -> np.ndarray:
    return np.empty((len(rows), 0), np.float32)
