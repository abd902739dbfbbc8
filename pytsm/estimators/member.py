"""One network of an ensemble: an encoder, a layer on the summaries, and a task's head."""

import torch
from torch import Tensor, nn

from pytsm.encoders import Encoder, SummaryLayer
from pytsm.features.batch import Batch
from pytsm.nn.dropout import Dropout
from pytsm.tasks import Task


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
