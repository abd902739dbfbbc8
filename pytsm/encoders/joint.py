"""The network of the joint binary embedding as an encoder."""

from torch import Tensor

from pytsm.encoders.base import Encoder
from pytsm.features.batch import Batch
from pytsm.nn.joint import JointEncoder


class CorrelationEncoder(Encoder):
    """An LSTM's last state, beside a CNN's reading of the correlations between the variables."""

    def __init__(self, variables: int, hidden_size: int) -> None:
        super().__init__()
        self.layer = JointEncoder(variables, hidden_size)
        self.width = self.layer.output_size

    def forward(self, batch: Batch) -> Tensor:
        return self.layer(batch.x, batch.lengths)
