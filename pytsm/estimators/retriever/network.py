"""From a batch to the real numbers whose signs are its codes.

A ranking loss alone gives every member of a class the same code. So a code has two parts: learned
bits, which find the class, and detail bits, which follow the signal's main directions and order
the hits within it.
"""

import torch
from torch import Tensor, nn

from pytsm.encoders import Encoder
from pytsm.estimators.retriever.sketches import scaled_by_row
from pytsm.features.batch import Batch
from pytsm.nn.linear import Linear

_WIDTH = 256
_ROTATION_STEPS = 20


class CodeNetwork(nn.Module):
    """Gives [B, bits]: the learned bits, then the detail bits, each with a spread of about 1.

    With ``by_row``, each row is z-normalised first, so that the bits depend on its shape alone.
    """

    center: Tensor
    scale: Tensor
    directions: Tensor
    thresholds: Tensor

    def __init__(
        self,
        encoder: Encoder | None,
        sketch: Encoder,
        bits: int,
        detail_bits: int,
        dropout: float,
        static_size: int,
        by_row: bool,
    ) -> None:
        super().__init__()
        self.encoder, self.sketch, self.by_row = encoder, sketch, by_row
        encoded = encoder.width + static_size if encoder else 0
        self.width = max(encoded, _WIDTH // 4)
        self.head = nn.Sequential(
            nn.Dropout(dropout),
            Linear(sketch.width + encoded, _WIDTH),
            nn.ReLU(),
            nn.Dropout(dropout / 2),
            Linear(_WIDTH, bits - detail_bits, bias=False),
            nn.BatchNorm1d(bits - detail_bits, affine=False),
        )
        self.register_buffer("center", torch.zeros(sketch.width))
        self.register_buffer("scale", torch.ones(sketch.width))
        self.register_buffer("directions", torch.zeros(sketch.width, detail_bits))
        self.register_buffer("thresholds", torch.zeros(bits))

    def forward(self, batch: Batch) -> Tensor:
        inputs, features = self._read(batch)
        return torch.cat([self.head(inputs), features @ self.directions], 1) - self.thresholds

    def relaxed(self, batches: list[Batch]) -> tuple[Tensor, Tensor]:
        """The learned bits of the batches' rows as training sees them, and the rows' features."""
        inputs, features = zip(*map(self._read, batches), strict=True)
        return self.head(torch.cat(inputs)).tanh(), torch.cat(features)

    def features(self, batch: Batch) -> Tensor:
        """[B, sketch.width]: the sketch, less that of the usual row."""
        return self.sketch(scaled_by_row(batch) if self.by_row else batch) - self.center

    def novelty(self, batch: Batch) -> Tensor:
        """[B]: the squared distance from the usual row, along the detail bits if there are any."""
        features = self.features(batch)
        return (features @ self.directions if self.directions.numel() else features).square().sum(1)

    def _read(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The head's inputs, and the features."""
        features = self.features(batch)
        if self.encoder is None:
            return features * self.scale, features
        encoded = self.encoder(scaled_by_row(batch) if self.by_row else batch)
        return torch.cat([encoded, batch.static, features * self.scale], 1), features

    def fit_sketch(self, features: Tensor) -> None:
        """Sets the features' scaling and the detail bits from a sample [N, sketch.width]."""
        self.center.copy_(features.mean(0))
        self.scale.copy_((features.var(0, correction=0) + 0.1).rsqrt())
        if self.directions.numel():
            self.directions.copy_(
                _main_directions(features - self.center, self.directions.shape[1])
            )

    def fit_thresholds(self, outputs: Tensor) -> None:
        """Staggers the thresholds of bits that repeat each other, given a sample [N, bits]."""
        learned = len(self.thresholds) - self.directions.shape[1]
        parts = outputs[:, :learned], outputs[:, learned:]
        self.thresholds.copy_(torch.cat([_staggered(part) for part in parts if part.numel()]))


def _main_directions(centred: Tensor, count: int) -> Tensor:
    """[F, count]: principal components, rotated by iterative quantisation (Gong and Lazebnik)."""
    _, sizes, axes = torch.svd_lowrank(centred, min(count + 8, *centred.shape), niter=4)
    # Half way to whitening: the lesser components get a say, but not an equal one.
    axes = axes[:, :count] * (sizes[:count] + 1e-3 * sizes[0] + 1e-12).rsqrt()
    points = centred @ axes
    rotation = torch.randn(axes.shape[1], count).to(points)
    for _ in range(_ROTATION_STEPS if axes.shape[1] == count else 0):
        left, _, right = torch.linalg.svd(points.T @ (points @ rotation).sign())
        rotation = left @ right
    spread = (points @ rotation).square().mean(0).sqrt()
    return axes @ rotation * torch.where(spread > 0, 1 / spread, 0)


def _staggered(outputs: Tensor) -> Tensor:
    """Thresholds for columns that may all measure one thing, as they do for a yes-or-no label.

    Cut at zero, such columns would be one bit many times over. Cut at evenly spread quantiles, they
    count like a thermometer. The thresholds shrink to zero as the columns become independent.
    """
    count = outputs.shape[1]
    centred = outputs - outputs.mean(0)
    unit = torch.nn.functional.normalize(centred, dim=0)
    correlation = unit.T @ unit
    sides = torch.linalg.eigh(correlation).eigenvectors[:, -1].sign()
    levels = torch.special.ndtri((torch.arange(count).to(outputs) + 0.5) / count)
    return correlation.square().mean() * sides * levels * centred.square().mean(0).sqrt()
