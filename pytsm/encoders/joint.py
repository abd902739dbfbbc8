"""The network of the joint binary embedding as an encoder."""

import torch
from torch import Tensor

from pytsm.encoders.base import Encoder
from pytsm.features.batch import Batch
from pytsm.nn.joint import JointEncoder
from pytsm.nn.precision import fast_products

_CACHED_CORRELATIONS = 1 << 16  # whose feature maps fit in a CPU's cache
_MANY_VARIABLES = 16  # from here on, the convolutions take most of the time


class CorrelationEncoder(Encoder):
    """An LSTM's last state, beside a CNN's reading of the correlations between the variables.

    Args:
        variables: Their number, up to 256.
        hidden_size: The LSTM's width.

    Example:
        >>> model = pytsm.Classifier(encoder=CorrelationEncoder(variables=6, hidden_size=32))
    """

    def __init__(self, variables: int, hidden_size: int) -> None:
        super().__init__()
        self.layer = JointEncoder(variables, hidden_size)
        self.width = self.layer.output_size

    def forward(self, batch: Batch) -> Tensor:
        x, lengths = batch.x, batch.lengths
        if x.device.type != "cpu" or batch.width < _MANY_VARIABLES:
            return self.layer(x, lengths)
        if self.training:
            with fast_products(x.device):
                return self.layer(x, lengths)
        rows = max(_CACHED_CORRELATIONS // batch.width**2, 1)
        return torch.cat(list(map(self.layer, x.split(rows), lengths.split(rows))))
