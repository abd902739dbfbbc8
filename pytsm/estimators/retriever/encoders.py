"""The encoders that only the Retriever uses. A sketch is an encoder with nothing to train."""

import torch
from torch import Tensor
from torch.nn import functional

from pytsm.encoders import Encoder
from pytsm.features.batch import Batch
from pytsm.features.scaling import Scaling
from pytsm.nn.summary import summarize

_CODE_FEATURES = 256
_SHAPE_WEIGHT = 2.5  # or the detail bits would tell series apart, but not the windows of one


class PanelSketch(Encoder):
    """Fixed features of a Panel's rows: each variable's statistics and coarse shape."""

    def __init__(self, scaling: Scaling) -> None:
        super().__init__()
        variables = len(scaling.variables)
        self.segments = min(
            max(64 // variables, 4), 16
        )  # with few variables, shape is all there is
        self.width = (7 + self.segments) * variables + scaling.static_size

    def forward(self, batch: Batch) -> Tensor:
        features = summarize(batch.x, batch.lengths, self.segments)
        features[:, -self.segments :] *= _SHAPE_WEIGHT
        return torch.cat([features.flatten(1), batch.static], 1)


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
