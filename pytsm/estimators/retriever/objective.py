"""What the learned bits are trained on: batches, the noise added to them, and the loss."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pytsm.data.sequences import Sequences
from pytsm.estimators.retriever.network import CodeNetwork
from pytsm.estimators.retriever.timeline import Timeline
from pytsm.features.batch import Batch
from pytsm.nn.ranking import pairwise_loss, root_rank_loss, triplet_loss
from pytsm.training.batching import shuffled_batches
from pytsm.training.inputs import ScaledRows
from pytsm.training.transfer import send

_EPOCH_BATCHES = 16, 64  # the fewest and the most, whatever the size of the data
# The distance between opposite codes, as the loss sees it. Kept short, the loss goes on pulling
# similar rows together after they rank first, which is what carries over to unseen series.
_SPAN = 24.0
_SIGNAL_SPAN = 256.0  # near rows must stay in order, so the pull ends once they rank first
_GAIN = 0.4  # the spread of the logarithm of the gain, as a share of the offset's
_FEW_SERIES = 80
_BATCH_CELLS = 1 << 24
_FEWEST_ROWS = 8
_LONG = 4  # times the mean length


def affordable_rows(data: Sequences, size: int) -> int:
    """``size``, or fewer where a batch of that many rows would take too much memory."""
    width = max(64, len(getattr(data, "variables", ())))
    affordable = int(_BATCH_CELLS / (width * max(data.lengths.mean(), 1)))
    return min(size, max(affordable, _FEWEST_ROWS))


def epoch(rows: np.ndarray, size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Random batches of ``rows``: about one pass, but small data repeats and large is sampled."""
    fewest, most = _EPOCH_BATCHES
    size = max(size, 4)  # even batches then hold the two rows that batch norm needs
    rows = rng.choice(rows, min(len(rows), most * size), replace=False)
    batches: list[np.ndarray] = []
    while len(batches) < fewest:
        batches += shuffled_batches(rows, size, rng)
    return batches


def favouring_unusual(
    rows: np.ndarray, novelty: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """``rows``, and half as many again drawn by the square of their ``novelty``.

    Rare events are what people search for, and plain sampling would spend no bits on them.
    """
    weights = np.square(novelty, dtype=float) + 1e-12
    return np.concatenate([rows, rng.choice(rows, len(rows) // 2, p=weights / weights.sum())])


def sensor_risk(groups: np.ndarray, labels: np.ndarray | None) -> float:
    """How far a network could get by recognising each series' sensors, from 0 to 1.

    That takes a few series, each with several rows that all have one label.
    """
    _, first, series, sizes = np.unique(groups, True, True, True)
    telling = sizes > 1
    if labels is not None:
        differs = (labels != labels[first][series]).reshape(len(labels), -1).any(1)
        telling[series[differs]] = False
    count = len(sizes)
    return float(telling[series].mean() * min((_FEW_SERIES / count) ** 0.5, 1 - 1 / count))


@dataclass(frozen=True)
class Objective:
    """The loss of some rows.

    ``similarity`` says which rows are similar: those of one class [N], those that share a label
    [N, labels], neighbours on a timeline, or, if it is None, the nearest in the signal.
    """

    network: CodeNetwork
    inputs: ScaledRows
    similarity: np.ndarray | Timeline | None
    jitter: float
    step_dropout: float
    loss: str
    power: float

    @cached_property
    def length_classes(self) -> np.ndarray:
        """0 for a row up to a few times the mean length, and one more for each doubling beyond."""
        lengths = self.inputs.data.lengths
        return np.ceil(np.log2(np.maximum(lengths / (_LONG * max(lengths.mean(), 1)), 1)))

    def __call__(self, rows: np.ndarray) -> Tensor:
        labels = self.similarity[rows] if isinstance(self.similarity, np.ndarray) else None
        if isinstance(self.similarity, Timeline):
            half = rows[: max(2, len(rows) // 2)]
            rows, labels = np.concatenate([half, self.similarity.draw_near(half)]), np.tile(half, 2)
        # The loss compares all the rows, but only rows of like length are padded together.
        classes = self.length_classes[rows]
        parts = [np.flatnonzero(classes == each) for each in np.unique(classes)]
        batches = [self._noisy(self.inputs.batch(rows[part])) for part in parts]
        codes, features = self.network.relaxed(batches)
        # For saturated codes this is the L1 distance, and it takes one product.
        span = _SIGNAL_SPAN if labels is None else _SPAN
        distances = span / 2 * (1 - codes @ codes.T / codes.shape[1])
        if labels is None:
            similar = nearest_pairs(features)
        else:
            labels = labels[np.concatenate(parts)]
            (similar,) = send(codes.device, similar_pairs(labels, labels))
        if self.loss == "root_rank":
            return root_rank_loss(distances, similar, self.power)
        plain = triplet_loss if self.loss == "triplet" else pairwise_loss
        return plain(distances, similar, margin=_SPAN / 2)

    def _noisy(self, batch: Batch) -> Batch:
        """Hides steps, and gives each variable a random gain and offset as another sensor would."""
        if not (self.network.training and (self.jitter or self.step_dropout)):
            return batch
        x = batch.x
        if self.jitter:
            offset, gain = self.jitter * x.new_empty(2, len(x), 1, x.shape[2]).normal_()
            x = torch.addcmul(offset, x, (_GAIN * gain).exp())
        if self.step_dropout:
            x = x.masked_fill(torch.rand_like(x[..., :1]) < self.step_dropout, torch.nan)
        return replace(batch, values=x)


def nearest_pairs(features: Tensor) -> Tensor:
    """[B, B]: whether the column is the row itself, or the row whose features are nearest."""
    squares = features.square().sum(1)
    gaps = squares - 2 * features @ features.T  # squared distances, less the row's own square
    return gaps <= gaps.topk(min(2, len(gaps)), largest=False).values[:, -1:]


def similar_pairs(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """[L, R]: whether two rows are of one class, or else share a label or both have none."""
    if left.ndim == 1:
        return left[:, None] == right
    return (left @ right.T > 0) | np.outer(~left.any(1), ~right.any(1))
