"""How GAINImputer batches, predicts and draws when the rows are steps of series."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from pytsm.data import Panel
from pytsm.data.cells import offsets_of, ranges
from pytsm.estimators.gain.calibration import Calibration, Prediction
from pytsm.estimators.gain.columns import Columns
from pytsm.estimators.gain.held_out import CellList
from pytsm.estimators.gain.tables import torch_generator, values_and_errors
from pytsm.features.scaling import Scaling
from pytsm.features.static import match_static
from pytsm.missingness.fills import NearestValues
from pytsm.nn.gain import GAIN
from pytsm.nn.gain_series import REACH
from pytsm.training.batching import shuffled_batches, sorted_batches
from pytsm.training.inputs import ScaledRows

_CROP = 2 * REACH  # steps of a series that training sees at once
_PIECE, _OVERLAP = 1024, 2 * REACH  # a long series is filled in pieces, with context on both sides
_CHUNK_SLOTS = 1 << 17


class Crops(NamedTuple):
    """Runs of steps, each from one row of a Panel."""

    rows: np.ndarray
    skips: np.ndarray  # steps of the row before the run
    lengths: np.ndarray


class _Found(NamedTuple):
    """Where some of a list of steps stand in a batch of crops."""

    entries: np.ndarray  # their positions in the list
    crop: np.ndarray
    step: np.ndarray  # within the crop


class SeriesFiller:
    """A Panel of encoded values, and the network that fills it. It works like ``TableFiller``.

    Steps are numbered through all rows, as in ``panel.values``. Only ``fill`` makes the whole Panel
    dense, so training on sparse variables takes little memory.
    """

    def __init__(self, encoded: Panel, columns: Columns, network: GAIN, scaling: Scaling) -> None:
        self.encoded, self.columns, self.network = encoded, columns, network
        self.tamed = encoded.map_values(columns.tame)
        # The values are scaled and compared already; ``scaling`` is for times and static features.
        matched = match_static(self.tamed, scaling.static_names, refuse_unknown=False)
        static, device = scaling.scaled_static(matched), network.slots.owner.device
        self.inputs = ScaledRows(matched, static, scaling.time_scale, device)

    def batches(self, count: int, size: int, rng: np.random.Generator) -> list[Crops]:
        """Random crops, with about ``size`` steps in a batch."""
        if self.inputs.kept_cells is None:
            self.inputs = self.inputs.for_many_passes()
        whole = self.encoded.lengths
        chance = np.ceil(whole / _CROP)
        typical = np.average(np.minimum(whole, _CROP), weights=chance)
        height = max(1, round(min(size, whole.sum()) / typical))
        rows = rng.choice(len(chance), count * height, p=chance / chance.sum())
        lengths = np.minimum(whole[rows], _CROP)
        skips = rng.integers(whole[rows] - lengths + 1)
        batches = shuffled_batches(np.arange(len(rows)), height, rng, lengths)
        return [Crops(rows[batch], skips[batch], lengths[batch]) for batch in batches]

    def tensors(self, crops: Crops) -> tuple[Tensor, ...]:
        data, static = self.inputs.data.cut(*crops), self.inputs.static[crops.rows]
        inputs = replace(self.inputs, data=data, static=static)
        batch = inputs.batch(np.arange(len(data)))
        return batch.x, batch.times, batch.lengths, batch.static

    def _pieces(self, steps: np.ndarray) -> Iterator[tuple[Crops, _Found]]:
        """Batches of crops that hold these sorted ``steps``, with context on both sides."""
        lengths, offsets = self.encoded.lengths, offsets_of(self.encoded.lengths)
        pieces_of_row = -(-lengths // _PIECE)
        rows = np.repeat(np.arange(len(lengths)), pieces_of_row)
        starts = ranges(np.zeros_like(lengths), pieces_of_row) * _PIECE
        skips = np.maximum(starts - _OVERLAP, 0)
        sizes = np.minimum(starts + _PIECE + _OVERLAP, lengths[rows]) - skips
        firsts = np.searchsorted(steps, offsets[rows] + starts)
        counts = np.diff(firsts, append=len(steps))
        most_steps = _CHUNK_SLOTS // max(self.network.slots.size, 32)
        for batch in sorted_batches(np.flatnonzero(counts), sizes, 256, most_steps):
            crops = Crops(rows[batch], skips[batch], sizes[batch])
            entries = ranges(firsts[batch], counts[batch])
            crop = np.repeat(np.arange(len(batch)), counts[batch])
            step = steps[entries] - (offsets[crops.rows] + crops.skips)[crop]
            yield crops, _Found(entries, crop, step)

    @torch.no_grad()
    def _guess(self, crops: Crops, sample: torch.Generator | None = None) -> np.ndarray:
        """[2, crops, steps, columns]: values and expected errors."""
        return values_and_errors(self.network, self.network.guess(*self.tensors(crops)), sample)

    def predict(self, steps: np.ndarray, rng: np.random.Generator | None = None) -> Prediction:
        """The network's predictions for these steps."""
        sample = torch_generator(rng)
        result = np.empty((2, len(steps), len(self.columns.places)), np.float32)
        for crops, found in self._pieces(steps):
            result[:, found.entries] = self._guess(crops, sample)[:, found.crop, found.step]
        return Prediction(*result)

    def predict_cells(self, cells: CellList) -> Prediction:
        result = np.empty((2, len(cells.rows)), np.float32)
        for crops, found in self._pieces(cells.rows):
            columns = cells.columns[found.entries]
            result[:, found.entries] = self._guess(crops)[:, found.crop, found.step, columns]
        return Prediction(*result)

    def simple_cells(self, cells: CellList) -> Prediction:
        result = np.full((2, len(cells.rows)), np.nan, np.float32)
        for crops, found in self._pieces(cells.rows):
            part = self.tamed.cut(*crops)
            x = part.values
            line = self._line(x, _nearest_values(part, x))
            steps = offsets_of(crops.lengths)[found.crop] + found.step
            result[0, found.entries] = line.value[steps, cells.columns[found.entries]]
        return Prediction(*result)

    def _line(self, x: np.ndarray, nearest: NearestValues) -> Prediction:
        """Linear interpolation of the numeric columns, which says nothing of its error."""
        value = nearest.interpolate(x).astype(np.float32)
        value[:, list(self.columns.classes)] = np.nan
        return Prediction(value, np.broadcast_to(np.float32(np.nan), value.shape))

    def fill(self, calibration: Calibration, rng: np.random.Generator | None = None) -> np.ndarray:
        """The best guesses, or with ``rng`` one draw, in the data's units."""
        columns, x, untamed = self.columns, self.tamed.values, self.encoded.values
        missing, nearest = np.isnan(x), _nearest_values(self.tamed, x)
        steps = np.flatnonzero(missing.any(1))
        guess = calibration.blend(self.predict(steps, rng), self._line(x, nearest).take(steps))
        # On a logarithmic scale, a small overshoot would be a huge value.
        bent, limits = ~np.isnan(columns.bend[0]), columns.limits
        guess.value[:, bent] = guess.value[:, bent].clip(*columns.usual[:, bent])
        if (outside := columns.unusual(untamed)).any():
            moved = self._at_new_level(outside, missing, nearest)
            line = nearest.interpolate(untamed)
            np.copyto(guess.value, line[steps], where=moved[steps])
            limits = _widened(limits, np.where(moved, columns.unscaled(line), np.nan))
        x[steps] = guess.value
        values = columns.unscaled(x)
        if rng is not None:
            noise, missing = self._wander(nearest, rng)[steps], missing[steps]
            for at in columns.numeric:
                own = np.flatnonzero(missing[:, at])
                levels, absent = ndtr(noise[own, at]), np.isnan(nearest.share[steps[own], at])
                drawn = calibration.draw(columns, at, guess.take((own, at)), levels, absent)
                values[steps[own], at] = drawn
        return columns.bounded(values, limits)

    def _at_new_level(
        self, outside: np.ndarray, missing: np.ndarray, nearest: NearestValues
    ) -> np.ndarray:
        """The cells beside a value ``outside`` training's range, unless that is a lone spike.

        The network knows nothing of such levels, so interpolation fills these cells.
        """
        lengths = self.encoded.lengths[self.encoded.lengths > 0]
        firsts = offsets_of(lengths)[:-1]
        count, seen = (np.add.reduceat(cells, firsts, dtype=int) for cells in (outside, ~missing))
        lasting = ((count > 1) | (count == seen)).repeat(lengths, 0)
        before = np.take_along_axis(outside, nearest.before, 0)
        return lasting & (before | np.take_along_axis(outside, nearest.after, 0))

    def _wander(self, nearest: NearestValues, rng: np.random.Generator) -> np.ndarray:
        """Standard normal noise that moves through each gap as a walk tied down at its ends."""
        before, after, share = nearest
        steps = np.arange(len(before))[:, None]
        walk = rng.standard_normal(before.shape).cumsum(0)
        along = np.where(after > before, (steps - before) / np.maximum(after - before, 1), 0)
        bridge = walk - NearestValues(before, after, along).interpolate(walk)
        variance = np.abs(steps - before) * (1 - along)
        # A variable that a series never has gets one level for the whole series.
        level = rng.standard_normal((len(self.encoded), before.shape[1]))
        level = level.repeat(self.encoded.lengths, 0)
        return np.where(np.isnan(share), level, bridge / np.sqrt(np.maximum(variance, 1e-9)))


def _nearest_values(panel: Panel, x: np.ndarray) -> NearestValues:
    series = np.repeat(np.arange(len(panel)), panel.lengths)
    return NearestValues.of(~np.isnan(x), series, panel.elapsed())


def _widened(limits: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """[2, steps, columns]: a limit gives way where a series' level is past it, but not a sign."""
    floor, ceiling = limits
    return np.array(
        [
            np.where(levels < floor, np.where(levels >= 0, 0, -np.inf), floor),
            np.where(levels > ceiling, np.where(levels <= 0, 0, np.inf), ceiling),
        ]
    )
