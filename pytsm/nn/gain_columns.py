"""Lays numeric and categorical columns side by side as slots: one a number, one a class."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from pytsm.ops.fused import without_autocast


class Slots(nn.Module):
    """``categories`` holds each column's number of classes, or 0 for a numeric column."""

    owner: Tensor  # [S] each slot's column
    label: Tensor  # [S] each slot's class, or -1
    is_number: Tensor  # [S] bool
    # [S, categorical columns] of 0 and 1. A product with it sums each column's slots in a fixed
    # order, which index_add on a GPU would not, so a seeded fit repeats.
    members: Tensor

    def __init__(self, categories: Sequence[int]) -> None:
        super().__init__()
        self.categories = tuple(map(int, categories))
        self.categorical = any(self.categories)
        self.size = sum(max(count, 1) for count in self.categories)
        for name in ("owner", "label"):
            self.register_buffer(name, torch.empty(self.size, dtype=torch.int64))
        members = torch.empty(self.size, sum(map(bool, self.categories)))
        self.register_buffer("members", members, persistent=False)
        is_number = torch.empty(self.size, dtype=torch.bool)
        self.register_buffer("is_number", is_number, persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        owners: list[int] = []
        labels: list[int] = []
        for column, count in enumerate(self.categories):
            owners += [column] * max(count, 1)
            labels += range(count) if count else [-1]
        self.owner.copy_(torch.tensor(owners))
        self.label.copy_(torch.tensor(labels))
        self.is_number.copy_(self.label < 0)
        categorical = [column for column, count in enumerate(self.categories) if count]
        self.members.copy_(self.owner[:, None] == self.owner.new_tensor(categorical))

    def repeat(self, columns: Tensor) -> Tensor:
        """[..., D] to [..., S], with each column's entry in all its slots."""
        return columns[..., self.owner] if self.categorical else columns

    def expand(self, x: Tensor) -> Tensor:
        """[..., D] to [..., S]: class numbers become one-hot, and NaN stays NaN."""
        if not self.categorical:
            return x
        x = self.repeat(x)
        return torch.where(self.is_number | x.isnan(), x, x == self.label)

    def greatest(self, slots: Tensor) -> Tensor:
        """[..., S] to [..., D], by the greatest of each column's slots."""
        if not self.categorical:
            return slots
        columns = slots.new_zeros(*slots.shape[:-1], len(self.categories))
        owner = self.owner.expand_as(slots)
        return columns.scatter_reduce(-1, owner, slots, "amax", include_self=False)

    def log_softmax(self, logits: Tensor) -> Tensor:
        """Within each categorical column. Numeric slots give 0."""
        logits = logits - self.repeat(self.greatest(logits.detach()))
        with without_autocast(logits.device):
            members = self.members.to(logits.dtype)
            return logits - (logits.exp() @ members).log() @ members.T

    def soften(self, output: Tensor) -> Tensor:
        """Logits become probabilities, and numbers stay."""
        if not self.categorical:
            return output
        return torch.where(self.is_number, output, self.log_softmax(output).exp())

    def choose(self, output: Tensor) -> Tensor:
        """[..., S] to [..., D]: numbers stay, and logits become the number of the best class."""
        if not self.categorical:
            return output
        best = output == self.repeat(self.greatest(output.detach()))
        classes = (best * self.label).to(output.dtype)
        return self.greatest(torch.where(self.is_number, output, classes))

    def errors(self, output: Tensor, target: Tensor, absolute: bool = False) -> Tensor:
        """[..., S]: squared or absolute errors of numbers, and the terms of cross-entropies."""
        loss = functional.l1_loss if absolute else functional.mse_loss
        error = loss(output, target, reduction="none")
        if not self.categorical:
            return error
        return torch.where(self.is_number, error, -target * self.log_softmax(output))
