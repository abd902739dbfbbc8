"""One network of an ensemble: an encoder, a layer on the summaries, and a task's head."""

import torch
from torch import Tensor, nn

from pytsm.encoders import Encoder
from pytsm.encoders.summary import SummaryLayer
from pytsm.features.batch import Batch
from pytsm.nn.dropout import Dropout
from pytsm.tasks import Task
from pytsm.training.adam import Group

# Without this much decay the layer on the summaries learns the training rows by heart, and training
# stops before the encoder has found what only the order of the steps shows.
_SUMMARY_DECAY = 6.0


class Member(nn.Module):
    """Gives the task's outputs for each row of a batch, [R, outputs].

    ``context`` is the width of a row's static features and its wait together.
    """

    def __init__(
        self,
        encoder: Encoder | None,
        summary: SummaryLayer | None,
        context: int,
        dropout: float,
        task: Task,
    ) -> None:
        super().__init__()
        self.encoder, self.summary = encoder, summary
        self.width = context + sum(part.width for part in (encoder, summary) if part is not None)
        self.dropout, self.head = Dropout(dropout), task.head(self.width)

    def groups(self, learning_rate: float, weight_decay: float) -> list[Group]:
        """The parameters, with the optimiser's settings for them."""
        dense = None if self.summary is None else self.summary.dense.weight
        others = [parameter for parameter in self.parameters() if parameter is not dense]
        decayed = [parameter for parameter in self.parameters() if parameter is dense]
        return [
            Group(others, learning_rate, weight_decay),
            Group(decayed, learning_rate, weight_decay + _SUMMARY_DECAY),
        ]

    def embed(self, batch: Batch) -> Tensor:
        """What the head reads, [R, width]."""
        context = batch.static if batch.owners is None else batch.static[batch.owners]
        if batch.waits.shape[1]:
            context = torch.cat([context, batch.waits], 1)
        parts = [context] if self.encoder is None else [self.encoder.of_rows(batch), context]
        if self.summary is not None:
            parts.append(self.summary(batch.summaries, context))
        return torch.cat(parts, 1)

    def forward(self, batch: Batch) -> Tensor:
        return self.head(self.dropout(self.embed(batch)))
