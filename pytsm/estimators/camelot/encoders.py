"""Lets CAMELOT take the encoders that the classifiers take."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from pytsm.encoders import Encoder
from pytsm.features.batch import Batch
from pytsm.features.scaling import Scaling
from pytsm.nn.dropout import Dropout
from pytsm.nn.linear import Linear
from pytsm.nn.summary import summarize
from pytsm.ops.summary import STATISTICS

_SEGMENTS = 4  # parts of a row whose means give its rough shape


class StatisticsEncoder(Encoder):
    """Each variable's statistics over the bins, for ``encoder="summary"``. It learns nothing."""

    def __init__(self, variables: int) -> None:
        super().__init__()
        self.width = (len(STATISTICS) + _SEGMENTS) * variables

    def forward(self, batch: Batch) -> Tensor:
        return summarize(batch.x, batch.lengths, _SEGMENTS).flatten(1)


def as_encoders_expect(batch: Batch, x: Tensor, scaling: Scaling) -> Batch:
    """A batch of ``GridRows`` with the constants of ``x`` moved back to their own fields.

    They are taken from ``x`` so that gradients, and so explanations, reach them.
    """
    variables, features = len(scaling.variables), len(scaling.static_names)
    constants = x[:, 0, variables:].nan_to_num()
    return replace(
        batch,
        values=x[..., :variables].contiguous(),
        static=torch.cat([constants[:, :features], batch.static[:, features:]], 1),
        waits=constants[:, features:],
        width=variables,
    )


class BinStates(nn.Module):
    """The state at each bin, [B,T,width], from an encoder's vectors and the row's constants.

    An encoder that is not causal has one vector for a row, which then stands at every bin.
    """

    def __init__(self, encoder: Encoder, scaling: Scaling, width: int, dropout: float) -> None:
        super().__init__()
        self.encoder, self.scaling = encoder, scaling
        self.dropout = Dropout(dropout)
        self.dense = Linear(encoder.width + scaling.static_size + scaling.wait_size, width)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        batch = as_encoders_expect(batch, x, self.scaling)
        vectors = self.encoder.steps(batch) if self.encoder.causal else self.encoder(batch)[:, None]
        context = torch.cat([batch.static, batch.waits], 1)[:, None]
        features = torch.cat([vectors, context.expand(-1, vectors.shape[1], -1)], 2)
        return self.dense(self.dropout(features)).tanh().expand(-1, x.shape[1], -1)
