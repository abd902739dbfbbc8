"""The dense layer that reads a row's summaries."""

import torch
from torch import Tensor, nn

from pytsm.nn.linear import Linear


class SummaryLayer(nn.Module):
    """Turns each row's summaries, static features and wait into [R, width].

    Summaries belong to rows, not to series, so this layer stands beside any encoder. With
    ``encoder="summary"`` it stands alone.

    Args:
        summaries: How many summaries a row has.
        context: The width of its static features and its wait together.
        width: Of the result.

    Example:
        >>> vectors = SummaryLayer(40, 3, 32)(batch.summaries, batch.static)
    """

    def __init__(self, summaries: int, context: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.dense = Linear(summaries + context, width)

    def forward(self, summaries: Tensor, context: Tensor) -> Tensor:
        return nn.functional.gelu(self.dense(torch.cat([summaries, context], 1)))
