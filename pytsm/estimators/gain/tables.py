"""How GAINImputer batches, predicts and draws when it treats each row by itself."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pytsm.estimators.gain import gaussian
from pytsm.estimators.gain.calibration import Calibration, Prediction
from pytsm.estimators.gain.columns import Columns
from pytsm.estimators.gain.held_out import CellList
from pytsm.nn.gain import GAIN
from pytsm.nn.gain_generators import Guess
from pytsm.training.transfer import DeviceTable

_CHUNK_SLOTS = 1 << 16
_ROUNDS = 8  # in which a row's gaps are drawn, each given the earlier ones


def values_and_errors(network: GAIN, guess: Guess, sample: torch.Generator | None) -> np.ndarray:
    """[2, ..., D]: values and expected errors. With ``sample``, classes are drawn, not chosen."""
    slots, value = network.slots, guess.value
    if sample is not None and slots.categorical:
        uniform = torch.rand(value.shape, generator=sample).to(value.device)
        value = value - torch.where(slots.is_number, 0, (-uniform.log()).log())  # Gumbel noise
    log_error = torch.zeros_like(value) if guess.log_error is None else guess.log_error
    error = slots.greatest(log_error.clamp(-12, 6).exp())
    return torch.stack([slots.choose(value), error]).cpu().numpy()


def torch_generator(rng: np.random.Generator | None) -> torch.Generator | None:
    return None if rng is None else torch.Generator().manual_seed(int(rng.integers(2**63)))


@dataclass(frozen=True)
class TableFiller:
    """Encoded rows, and the models that fill them."""

    x: np.ndarray  # float32 [rows, columns], tamed
    columns: Columns
    network: GAIN
    gaussian: gaussian.Gaussian | None

    @property
    def _device(self) -> torch.device:
        return self.network.slots.owner.device

    @cached_property
    def _table(self) -> DeviceTable:
        return DeviceTable(self.x, self._device)

    def batches(self, count: int, size: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Each batch's row numbers."""
        size = min(size, len(self.x))
        return [rng.choice(len(self.x), size, replace=False, shuffle=False) for _ in range(count)]

    def tensors(self, rows: np.ndarray) -> tuple[Tensor, ...]:
        return (self._table.take(rows),)

    @torch.no_grad()
    def predict(self, rows: np.ndarray, rng: np.random.Generator | None = None) -> Prediction:
        """The network's predictions for these rows."""
        sample = torch_generator(rng)
        result = np.empty((2, len(rows), self.x.shape[1]), np.float32)
        size = max(64, min(1024, _CHUNK_SLOTS // self.network.slots.size))
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            guess = self.network.guess(torch.from_numpy(self.x[rows[part]]).to(self._device))
            result[:, part] = values_and_errors(self.network, guess, sample)
        return Prediction(*result)

    def simple(self, rows: np.ndarray) -> Prediction | None:
        """The normal model's predictions for these rows' numeric columns."""
        if self.gaussian is None:
            return None
        x, numeric = self.x[rows], self.columns.numeric
        result = np.full((2, *x.shape), np.nan, np.float32)
        result[:, :, numeric] = gaussian.conditional(self.gaussian, x[:, numeric])
        return Prediction(*result)

    def predict_cells(self, cells: CellList) -> Prediction:
        rows, entries = np.unique(cells.rows, return_inverse=True)
        return self.predict(rows).take((entries, cells.columns))

    def simple_cells(self, cells: CellList) -> Prediction | None:
        rows, entries = np.unique(cells.rows, return_inverse=True)
        simple = self.simple(rows)
        return None if simple is None else simple.take((entries, cells.columns))

    def fill(self, calibration: Calibration, rng: np.random.Generator | None = None) -> np.ndarray:
        """The best guesses, or with ``rng`` one draw, in the data's units."""
        if rng is not None:
            return self.columns.bounded(self._draw(calibration, rng))
        x, rows = self.x.copy(), np.flatnonzero(np.isnan(self.x).any(1))
        x[rows] = calibration.blend(self.predict(rows), self.simple(rows)).value
        return self.columns.bounded(self.columns.unscaled(x))

    def _draw(self, calibration: Calibration, rng: np.random.Generator) -> np.ndarray:
        columns, missing = self.columns, np.isnan(self.x)
        drawn, values = replace(self, x=self.x.copy()), np.zeros(self.x.shape)
        order = np.where(missing, rng.random(missing.shape), 2).argsort(1).argsort(1)
        turns = np.where(missing, order % _ROUNDS, -1)
        for turn in range(turns.max(initial=-1) + 1):
            due = turns == turn
            rows = np.flatnonzero(due.any(1))
            guess = calibration.blend(drawn.predict(rows, rng), drawn.simple(rows))
            due, levels = due[rows], rng.random(guess.value.shape)
            for at in np.flatnonzero(due.any(0)).tolist():
                own = np.flatnonzero(due[:, at])
                if at in columns.classes:
                    new = guess.value[own, at]
                else:
                    new = calibration.draw(columns, at, guess.take((own, at)), levels[own, at])
                    new = new.clip(*columns.limits[:, at])
                values[rows[own], at] = new
                drawn.x[rows[own], at] = columns.tame(columns.scaled(new, at), at)
        return values
