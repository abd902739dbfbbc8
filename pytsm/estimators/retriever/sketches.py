"""Sketches: fixed features of each row, which a Retriever's detail bits follow."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from pytsm.data import Panel
from pytsm.encoders import Encoder
from pytsm.features.batch import Batch
from pytsm.features.scaling import Scaling
from pytsm.nn.summary import summarize
from pytsm.ops.summary import STATISTICS, summary
from pytsm.training.seeding import seeded

_CODE_FEATURES = 256
_WILDEST = 4.0  # a scaled value, at 27 spreads; wilder ones would take all of a signal's bits
_MAIN_COMPONENTS = 16
_SAMPLE_CELLS = 1 << 21
_SHAPE_WEIGHT = 2.5  # or the detail bits would tell series apart, but not the windows of one


class PanelSketch(Encoder):
    """Fixed features of a Panel's rows: each variable's statistics and coarse shape."""

    def __init__(self, scaling: Scaling) -> None:
        super().__init__()
        variables = len(scaling.variables)
        # With few variables, shape is all there is.
        self.segments = min(max(64 // variables, 4), 16)
        self.width = (7 + self.segments) * variables + scaling.static_size

    def forward(self, batch: Batch) -> Tensor:
        features = summarize(batch.x, batch.lengths, self.segments)
        features[:, -self.segments :] *= _SHAPE_WEIGHT
        return torch.cat([features.flatten(1), batch.static], 1)


class SignalSketch(Encoder):
    """The means of equal parts of each row. Their distances are near those that ``find`` gives."""

    weights: Tensor

    def __init__(self, variables: int, segments: int) -> None:
        super().__init__()
        self.segments, self.width = segments, segments * variables
        self.register_buffer("weights", torch.ones(variables))

    def forward(self, batch: Batch) -> Tensor:
        statistics = summary(_unbent(batch.x), batch.lengths, self.segments)
        means = statistics[:, :1] + statistics[:, len(STATISTICS) :]
        return (means * self.weights).flatten(1)

    def fit_weights(self, sample: Tensor) -> None:
        """Divides each variable by its standard deviation in scaled values [N, variables]."""
        self.weights.copy_(_standardising(_unbent(sample)[None])[1].flatten())


def _unbent(x: Tensor) -> Tensor:
    """Undoes the logarithmic part of the scaling, so that differences are the signal's own."""
    return x.clamp(-_WILDEST, _WILDEST).sinh()


def _standardising(x: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each row's mean and 1 / standard deviation, as [B, 1, D]. A constant gets the factor 0."""
    statistics = dict(zip(STATISTICS, summary(x, lengths).split(1, 1), strict=False))
    varies = (statistics["maximum"] > statistics["minimum"]) & (statistics["variance"] > 0)
    return statistics["mean"], torch.where(varies, statistics["variance"].rsqrt(), 0)


def scaled_by_row(batch: Batch) -> Batch:
    """The batch with each variable z-normalised within each row, so that only shapes remain."""
    x = batch.x.sinh()
    mean, factor = _standardising(x, batch.lengths)
    return replace(batch, values=((x - mean) * factor).asinh())


def sample_rows(data: Panel) -> np.ndarray:
    """The positions of a fixed random choice of rows, few enough to hold as one padded array."""
    count = max(_SAMPLE_CELLS // max(data.shape[1] * data.shape[2], 1), 2)
    return np.random.default_rng(0).permutation(len(data))[:count]


def suits_distances(scaled: Panel, series: np.ndarray | None) -> bool:
    """Whether a short code should keep the distances of these rows, rather than their statistics.

    The rows must be nearly complete, and a few principal components must hold most of their
    variance. If they are windows of a few ``series``, those must not lie at levels so different
    that a distance would mostly tell which series a window is from.
    """
    x = _unbent(torch.from_numpy(np.asarray(scaled)))
    if x.isnan().float().mean() > 0.25:
        return False
    mean, factor = _standardising(x.flatten(0, 1)[None])
    x = ((x - mean) * factor).nan_to_num()
    if series is not None:
        levels = pd.DataFrame(x.mean(1).numpy()).groupby(series).transform("mean").to_numpy()
        if np.square(levels).mean() > x.square().mean() / 3:
            return False
    points = x.flatten(1) - x.flatten(1).mean(0)
    with seeded(0, points.device):  # so that the answer is the same for every seed
        sizes = torch.svd_lowrank(points, min(_MAIN_COMPONENTS, *points.shape), niter=4)[1]
    return bool(sizes.square().sum() > 0.7 * points.square().sum())


class VisitSketch(Encoder):
    """The sum of a fixed random vector for each code of a row, its visit count and its duration."""

    vectors: Tensor

    def __init__(self, scaling: Scaling, codes: int) -> None:
        super().__init__()
        self.register_buffer("vectors", torch.randn(codes, _CODE_FEATURES))
        self.vectors[-1] = 0  # two codes are not alike for both being unknown
        self.width = _CODE_FEATURES + 2 + scaling.static_size

    def forward(self, batch: Batch) -> Tensor:
        codes = batch.sparse
        offsets = codes.offsets[functional.pad(batch.lengths.cumsum(0), (1, 0))]
        sums = functional.embedding_bag(codes.columns, self.vectors, offsets[:-1], mode="sum")
        extent = torch.stack([batch.lengths.to(sums), batch.times[:, -1].to(sums)], 1).log1p()
        return torch.cat(
            [_CODE_FEATURES**0.5 * functional.normalize(sums), extent, batch.static], 1
        )
