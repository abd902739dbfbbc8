"""How GAINImputer batches, predicts and draws when it treats each row by itself."""

import copy

import numpy as np
import torch
from torch import Tensor

from pytsm.estimators.gain import gaussian
from pytsm.estimators.gain.calibration import Calibration, Prediction
from pytsm.estimators.gain.columns import Columns
from pytsm.nn.gain import GAIN
from pytsm.nn.gain_generators import Guess

_CHUNK_SLOTS = 1 << 16
_ROUNDS = 8  # in which a row's gaps are drawn, each given the earlier ones


def summarize(network: GAIN, guess: Guess, sample: torch.Generator | None) -> Tensor:
    """[..., 2, D]: values and expected errors. With ``sample``, classes are drawn, not chosen."""
    slots, value = network.slots, guess.value
    if sample is not None and slots.categorical:
        uniform = torch.rand(value.shape, generator=sample).to(value.device)
        value = value - torch.where(slots.label < 0, 0, (-uniform.log()).log())  # Gumbel noise
    log_error = torch.zeros_like(value) if guess.log_error is None else guess.log_error
    return torch.stack([slots.choose(value), slots.reduce(log_error.clamp(-12, 6).exp())], -2)


def torch_generator(rng: np.random.Generator | None) -> torch.Generator | None:
    return None if rng is None else torch.Generator().manual_seed(int(rng.integers(2**63)))


class Rows:
    """Encoded rows ``x``, and the network that fills them."""

    def __init__(
        self,
        x: np.ndarray,
        columns: Columns,
        network: GAIN,
        gaussian: gaussian.Gaussian | None,
    ) -> None:
        self.x, self.columns, self.network = columns.tame(x), columns, network
        self.gaussian = gaussian
        self.device = network.slots.owner.device

    def batches(self, count: int, size: int, rng: np.random.Generator) -> list[np.ndarray]:
        size = min(size, len(self.x))
        return [rng.choice(len(self.x), size, replace=False, shuffle=False) for _ in range(count)]

    def tensors(self, rows: np.ndarray) -> tuple[Tensor, ...]:
        return (torch.from_numpy(self.x[rows]).to(self.device),)

    @torch.no_grad()
    def predict(self, wanted: np.ndarray, rng: np.random.Generator | None = None) -> Prediction:
        """The network's word on the rows where ``wanted`` is true."""
        rows, sample = np.flatnonzero(wanted), torch_generator(rng)
        result = np.empty((2, len(rows), self.x.shape[1]), np.float32)
        size = max(64, min(1024, _CHUNK_SLOTS // self.network.slots.size))
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            guess = self.network.guess(*self.tensors(rows[part]))
            result[:, part] = summarize(self.network, guess, sample).movedim(1, 0).cpu().numpy()
        return Prediction(*result)

    def simple(self, wanted: np.ndarray) -> Prediction | None:
        """The normal model's word on those rows' numeric columns."""
        if self.gaussian is None:
            return None
        x, numeric = self.x[wanted], self.columns.numeric
        result = np.full((2, *x.shape), np.nan, np.float32)
        result[:, :, numeric] = gaussian.conditional(self.gaussian, x[:, numeric])
        return Prediction(*result)

    def fill(self, calibration: Calibration, rng: np.random.Generator | None = None) -> np.ndarray:
        """The best guesses, or with ``rng`` one draw, in the data's units."""
        missing = np.isnan(self.x)
        if rng is None:
            x, wanted = self.x.copy(), missing.any(1)
            x[wanted] = calibration.blend(self.predict(wanted), self.simple(wanted)).value
            return self.columns.decode(x)
        drawn, numeric = copy.copy(self), self.columns.numeric
        x = drawn.x = self.x.copy()
        limits = (self.columns.limits - self.columns.offset) / self.columns.unit
        order = np.where(missing, rng.random(x.shape), 2).argsort(1).argsort(1)
        turns = np.where(missing, order % _ROUNDS, -1)
        for turn in range(turns.max(initial=-1) + 1):
            wanted = (turns == turn).any(1)
            guess = calibration.blend(drawn.predict(wanted, rng), drawn.simple(wanted))
            numbers = calibration.draw(guess, rng.random(guess.value.shape)).clip(*limits)
            guess.value[:, numeric] = self.columns.tame(numbers)[:, numeric]
            x[wanted] = np.where(turns[wanted] == turn, guess.value, x[wanted])
        return self.columns.decode(x)
