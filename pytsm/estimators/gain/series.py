"""How GAINImputer batches, predicts and draws when the rows are steps of series."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from pytsm.data import Panel
from pytsm.data.cells import offsets_of, ranges
from pytsm.estimators.gain.calibration import Calibration, Prediction
from pytsm.estimators.gain.columns import Columns
from pytsm.estimators.gain.tables import summarize, torch_generator
from pytsm.features.scaling import Scaling
from pytsm.missingness.fills import Neighbours
from pytsm.nn.gain import GAIN
from pytsm.nn.gain_series import REACH
from pytsm.training.batching import shuffled_batches, sorted_batches
from pytsm.training.inputs import Inputs

_CROP = 2 * REACH  # steps of a series that training sees at once
_PIECE, _OVERLAP = 1024, 2 * REACH  # a long series is filled in pieces, with context on both sides
_CHUNK_SLOTS = 1 << 17

Crops = tuple[np.ndarray, np.ndarray, np.ndarray]  # rows, steps skipped, lengths


class Steps:
    """The encoded steps ``x`` of ``panel``, and the network that fills them. See ``Rows``."""

    def __init__(
        self, x: np.ndarray, columns: Columns, network: GAIN, panel: Panel, scaling: Scaling
    ) -> None:
        self.columns, self.network, self.panel = columns, network, panel
        self.series = np.repeat(np.arange(len(panel)), panel.lengths)
        self._untamed = x
        self.x = columns.tame(x)
        data = panel.with_values(self.x, [panel.variables[place] for place in columns.places])
        self.inputs: Inputs = Inputs.of(scaling, data, network.slots.owner.device)

    def batches(self, count: int, size: int, rng: np.random.Generator) -> list[Crops]:
        """Random crops, with about ``size`` steps in a batch."""
        chance = np.ceil(self.panel.lengths / _CROP)
        typical = np.average(np.minimum(self.panel.lengths, _CROP), weights=chance)
        height = max(1, round(min(size, len(self.series)) / typical))
        rows = rng.choice(len(chance), count * height, p=chance / chance.sum())
        lengths = np.minimum(self.panel.lengths[rows], _CROP)
        skips = rng.integers(self.panel.lengths[rows] - lengths + 1)
        batches = shuffled_batches(np.arange(len(rows)), height, rng, lengths)
        return [(rows[batch], skips[batch], lengths[batch]) for batch in batches]

    def tensors(self, crops: Crops) -> tuple[Tensor, ...]:
        data, static = self.inputs.data._cut(*crops), self.inputs.static[crops[0]]
        batch = replace(self.inputs, data=data, static=static).batch(np.arange(len(data)))
        return batch.x, batch.times, batch.lengths, batch.static

    @torch.no_grad()
    def predict(self, wanted: np.ndarray, rng: np.random.Generator | None = None) -> Prediction:
        """The network's word on the steps where ``wanted`` is true."""
        lengths, offsets = self.panel.lengths, offsets_of(self.panel.lengths)
        counts = -(-lengths // _PIECE)
        rows = np.repeat(np.arange(len(lengths)), counts)
        starts = ranges(np.zeros_like(counts), counts) * _PIECE
        stops = np.minimum(starts + _PIECE, lengths[rows])
        skips = np.maximum(starts - _OVERLAP, 0)
        sizes = np.minimum(stops + _OVERLAP, lengths[rows]) - skips
        so_far = offsets_of(wanted)
        pieces = np.flatnonzero(so_far[offsets[rows] + stops] > so_far[offsets[rows] + starts])

        result, sample = (
            np.empty((2, so_far[-1], self.x.shape[1]), np.float32),
            torch_generator(rng),
        )
        steps = _CHUNK_SLOTS // max(self.network.slots.size, 32)
        for batch in sorted_batches(pieces, sizes, 256, steps):
            guess = self.network.guess(*self.tensors((rows[batch], skips[batch], sizes[batch])))
            padded = summarize(self.network, guess, sample).movedim(2, 0).cpu().numpy()
            own = (stops - starts)[batch]
            flat = ranges(offsets[rows[batch]] + starts[batch], own)
            kept = wanted[flat]
            row = np.repeat(np.arange(len(batch)), own)[kept]
            result[:, so_far[flat[kept]]] = padded[
                :, row, ranges((starts - skips)[batch], own)[kept]
            ]
        return Prediction(*result)

    @cached_property
    def _neighbours(self) -> Neighbours:
        return Neighbours.of(~np.isnan(self.x), self.series, self.panel.elapsed())

    def simple(self, wanted: np.ndarray) -> Prediction:
        """Linear interpolation of the numeric columns, which says nothing of its error."""
        value = self._neighbours.interpolate(self.x)[wanted].astype(np.float32)
        value[:, list(self.columns.classes)] = np.nan
        return Prediction(value, np.broadcast_to(np.float32(np.nan), value.shape))

    def fill(self, calibration: Calibration, rng: np.random.Generator | None = None) -> np.ndarray:
        """The best guesses, or with ``rng`` one draw, in the data's units."""
        x, wanted, numeric = self.x.copy(), np.isnan(self.x).any(1), self.columns.numeric
        guess = calibration.blend(self.predict(wanted, rng), self.simple(wanted))
        limits = self.columns.limits
        if (outside := self.columns.unusual(self._untamed)).any():
            foreign = self._at_new_level(outside)
            line = self._neighbours.interpolate(self._untamed)[wanted]
            np.copyto(guess.value, line, where=foreign[wanted])
            limits = np.where(foreign, np.reshape([-np.inf, np.inf], (2, 1, 1)), limits[:, None])
        if rng is not None:
            drawn = calibration.draw(guess, ndtr(self._wander(rng)[wanted]))
            guess.value[:, numeric] = drawn[:, numeric]
        x[wanted] = guess.value
        return self.columns.decode(x, limits)

    def _at_new_level(self, outside: np.ndarray) -> np.ndarray:
        """The cells beside a value ``outside`` training's range, unless that is a lone spike.

        The network knows nothing of such levels, so interpolation fills these cells.
        """
        before, after, _ = self._neighbours
        firsts = offsets_of(self.panel.lengths)[:-1][self.panel.lengths > 0]
        count, seen = (np.add.reduceat(c, firsts, dtype=int) for c in (outside, ~np.isnan(self.x)))
        lasting = ((count > 1) | (count == seen)).repeat(np.diff(firsts, append=len(self.x)), 0)
        beside = np.take_along_axis(outside, before, 0) | np.take_along_axis(outside, after, 0)
        return beside & lasting

    def _wander(self, rng: np.random.Generator) -> np.ndarray:
        """Standard normal noise that moves through each gap as a walk tied down at its ends."""
        before, after, share = self._neighbours
        rows = np.arange(len(self.x))[:, None]
        walk = rng.standard_normal(self.x.shape).cumsum(0)
        steps = np.where(after > before, (rows - before) / np.maximum(after - before, 1), 0)
        bridge = walk - Neighbours(before, after, steps).interpolate(walk)
        variance = np.abs(rows - before) * (1 - steps)
        level = rng.standard_normal((len(self.panel), self.x.shape[1]))[self.series]
        return np.where(np.isnan(share), level, bridge / np.sqrt(np.maximum(variance, 1e-9)))
