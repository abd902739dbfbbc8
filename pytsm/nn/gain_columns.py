"""Lays numeric and categorical columns side by side as slots: one a number, one a class."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Slots(nn.Module):
    """``categories`` holds each column's number of classes, or 0 for a numeric column."""

    owner: Tensor  # [S] each slot's column
    label: Tensor  # [S] each slot's class, or -1

    def __init__(self, categories: Sequence[int]) -> None:
        super().__init__()
        self.categories = tuple(map(int, categories))
        self.categorical = any(self.categories)
        self.size = sum(max(count, 1) for count in self.categories)
        for name in ("owner", "label"):
            self.register_buffer(name, torch.empty(self.size, dtype=torch.int64))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        slots = [(at, c) for at, n in enumerate(self.categories) for c in range(n) or [-1]]
        for buffer, values in zip((self.owner, self.label), zip(*slots, strict=True), strict=True):
            buffer.copy_(torch.tensor(values))

    def repeat(self, columns: Tensor) -> Tensor:
        """[..., D] to [..., S], with each column's entry in all its slots."""
        return columns[..., self.owner] if self.categorical else columns

    def expand(self, x: Tensor) -> Tensor:
        """[..., D] to [..., S]: class numbers become one-hot, and NaN stays NaN."""
        if not self.categorical:
            return x
        x = self.repeat(x)
        return torch.where((self.label < 0) | x.isnan(), x, (x == self.label).to(x.dtype))

    def reduce(self, slots: Tensor, how: str = "sum") -> Tensor:
        """[..., S] to [..., D], by the "sum" or "amax" over each column's slots."""
        if not self.categorical:
            return slots
        columns = slots.new_zeros(*slots.shape[:-1], len(self.categories))
        if how == "sum":
            return columns.index_add(-1, self.owner, slots)
        return columns.scatter_reduce(
            -1, self.owner.expand_as(slots), slots, how, include_self=False
        )

    def log_softmax(self, logits: Tensor) -> Tensor:
        """Within each column, so that numeric slots give 0."""
        logits = logits - self.repeat(self.reduce(logits.detach(), "amax"))
        return logits - self.repeat(self.reduce(logits.exp()).log())

    def soften(self, output: Tensor) -> Tensor:
        """Logits become probabilities, and numbers stay."""
        if not self.categorical:
            return output
        return torch.where(self.label < 0, output, self.log_softmax(output).exp())

    def choose(self, output: Tensor) -> Tensor:
        """[..., S] to [..., D]: numbers stay, and logits become the number of the best class."""
        if not self.categorical:
            return output
        best = output == self.repeat(self.reduce(output.detach(), "amax"))
        classes = (best * self.label).to(output.dtype)
        return self.reduce(torch.where(self.label < 0, output, classes), "amax")

    def errors(self, output: Tensor, target: Tensor, absolute: bool = False) -> Tensor:
        """[..., D]: squared or absolute error for numbers, cross-entropy for classes."""
        error = (output - target).abs() if absolute else (output - target).square()
        if not self.categorical:
            return error
        return self.reduce(torch.where(self.label < 0, error, -target * self.log_softmax(output)))
