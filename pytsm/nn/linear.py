"""``torch.nn.Linear`` on pytsm's CPU product."""

import torch
from torch import Tensor

from pytsm.ops.linear import linear


class Linear(torch.nn.Linear):
    """The parameters and results of ``torch.nn.Linear``; see :func:`pytsm.ops.linear.linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
