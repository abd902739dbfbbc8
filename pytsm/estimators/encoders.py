"""The encoder protocol, by which any encoder feeds any head, and the GRU-D encoder."""

from typing import Any

import torch
from torch import Tensor, nn

from pytsm.features.batch import Batch
from pytsm.features.scaling import Scaling
from pytsm.nn.grud import GRUD


class Encoder(nn.Module):
    """Turns a batch, static features included, into [B, width].

    An encoder is built from a ``Scaling`` and its own options. A row's result in eval mode does
    not depend on the other rows, and is finite for a row without steps.
    """

    width: int

    def forward(self, batch: Batch) -> Tensor:
        raise NotImplementedError


class Dropout(nn.Dropout):
    """torch's, in a third of its time on a CPU, where it draws its mask slowly."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        return input * torch.rand_like(input).ge_(self.p).div_(1 - self.p)


class GRUDEncoder(Encoder):
    """GRU-D's last state beside the static features. ``options`` go to ``pytsm.nn.GRUD``."""

    def __init__(self, scaling: Scaling, hidden_size: int = 64, **options: Any) -> None:
        super().__init__()
        self.layer = GRUD(len(scaling.variables), hidden_size, **options)
        self.width = self.layer.output_size + scaling.static_size

    def forward(self, batch: Batch) -> Tensor:
        hidden = self.layer.final(batch.x, batch.times, batch.lengths).hidden
        return torch.cat([hidden, batch.static], 1)

    def steps(self, batch: Batch) -> Tensor:
        """The state after every step, [B, T, layer.output_size]."""
        return self.layer(batch.x, batch.times, batch.lengths)[0]
