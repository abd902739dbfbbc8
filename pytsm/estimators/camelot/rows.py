"""Scaled rows as batches on CAMELOT's grid."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pytsm.data import Panel, as_panel
from pytsm.estimators.camelot.grid import Grid
from pytsm.features.batch import Batch
from pytsm.training.inputs import ScaledRows
from pytsm.training.transfer import send

_MOST_OVERLAP = 2  # rows that show each stored step more often than this are binned batch by batch


@dataclass(frozen=True)
class GridRows(ScaledRows):
    """A batch's ``x`` has a step for each bin, and the rows' constants as further variables."""

    data: Panel
    grid: Grid
    constants: np.ndarray  # float32 [rows, C]: the static features (NaN if unknown) and the wait
    is_binned: bool  # false if ``data`` still has its own steps

    @classmethod
    def on(cls, grid: Grid, inputs: ScaledRows) -> Self:
        """Each row is binned from its own steps alone, so none sees past its prediction time."""
        panel = grid.within_reach(as_panel(inputs.data))
        unknown = np.isnan(panel.static)
        constants = np.where(unknown, np.nan, inputs.static[:, : unknown.shape[1]])
        if inputs.waits is not None:
            constants = np.hstack([constants, inputs.waits])
        overlap = panel.lengths.sum() / max(len(panel.storage.ticks), 1)
        is_binned = panel.prediction_times is None or overlap <= _MOST_OVERLAP
        return cls(
            grid.binned(panel) if is_binned else panel,
            inputs.static,
            grid.step,
            inputs.device,
            grid,
            constants,
            is_binned,
            waits=inputs.waits,
        )

    def for_many_passes(self) -> Self:
        return super().for_many_passes() if self.is_binned else self

    def batch(self, rows: np.ndarray) -> Batch:
        length = self.grid.length
        if self.is_binned:
            batch, bins = super().batch(rows), self.data.lengths[rows]
        else:
            panel = self.grid.binned(self.data[rows])
            waits = None if self.waits is None else self.waits[rows]
            part = ScaledRows(panel, self.static[rows], self.time_scale, self.device, waits=waits)
            batch, bins = part.batch(np.arange(len(rows))), panel.lengths
        bins = bins.clip(1, length)  # a row without steps has one empty bin
        constants, lengths, positions = send(self.device, self.constants[rows], bins, rows)
        x = batch.x
        if x.shape[1] > length:
            x[:, length - 1] = x[:, length - 1 :].nanmean(1)
            x = x[:, :length]
        x = torch.cat([x, constants[:, None].expand(-1, x.shape[1], -1)], 2)
        return replace(
            batch,
            values=x,
            times=batch.times[:, :length],
            lengths=lengths,
            rows=positions,
            width=x.shape[2],
            step_count=int(bins.sum()),
        )

    def padded(self, cells: Tensor) -> Tensor:
        """``cells`` [B,T,D] lengthened to the whole grid with NaN."""
        missing = self.grid.length - cells.shape[1]
        return torch.nn.functional.pad(cells, (0, 0, 0, missing), value=torch.nan)
