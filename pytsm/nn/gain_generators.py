"""GAIN's generators for rows of a table: the published one, and one that is trained to predict."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pytsm.nn.dropout import dropout_mask
from pytsm.nn.gain_columns import Slots
from pytsm.nn.linear import Linear


class Guess(NamedTuple):
    """A generator's predictions for every slot."""

    value: Tensor  # [..., S] numbers, and logits for classes
    log_error: Tensor | None = None  # [..., S] of an absolute error that is seldom exceeded
    code: Tensor | None = None  # [..., K, S] its guess at `encode(truth)`, which aids training


class Generator(nn.Module):
    """Maps slots [..., S], NaN where missing, to a ``Guess``."""

    # A timed generator also takes times, lengths and static features. It is scored by absolute
    # error, because series have spikes that would rule a squared one.
    timed = False
    input_size: int  # S

    def hide(self, x: Tensor, rate: float) -> Tensor:
        """Random scores for ``x`` [..., D]; training hides the cells whose score is below 0."""
        # A few rows lose far more, so that sparser rows than training's can be filled too.
        rates = (torch.rand_like(x[..., :1]) ** 32).clamp(min=rate)
        return torch.rand_like(x) - rates

    def encode(self, x: Tensor) -> Tensor:
        raise NotImplementedError


def observed(x: Tensor) -> Tensor:
    """1 where ``x`` is not NaN, else 0. Float arithmetic is vectorised on CPUs; masks are not."""
    return x.detach().clamp(1, 1).nan_to_num(0.0)


def compress(x: Tensor) -> Tensor:
    """Linear near 0, and a square root far out."""
    return x * (1 + 0.5 * x.abs()).rsqrt()


class PublishedNetwork(nn.ModuleList):
    """The authors' three layers, with ReLU between them."""

    def __init__(self, input_size: int, hidden_size: int, output_size: int) -> None:
        sizes = input_size, hidden_size, hidden_size, output_size
        super().__init__(nn.Linear(sizes[i], sizes[i + 1]) for i in range(3))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            (nn.init.kaiming_normal_ if "weight" in name else nn.init.zeros_)(parameter)

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        """With ``frozen``, gradients reach ``x`` but not the weights."""
        for depth, layer in enumerate(self):
            weights = (p.detach() if frozen else p for p in layer.parameters())
            x = F.linear(x.relu() if depth else x, *weights)
        return x


class NoiseGenerator(Generator):
    """As published: noise stands in the gaps, and numbers lie between 0 and 1.

    Eval mode puts the noise's mean in the gaps.
    """

    def __init__(self, categories: Sequence[int], hidden_size: int) -> None:
        super().__init__()
        self.slots = Slots(categories)
        self.input_size = self.slots.size
        self.layers = PublishedNetwork(2 * self.slots.size, hidden_size, self.slots.size)

    def forward(self, x: Tensor) -> Guess:
        mask = observed(x)
        noise = 0.01 * torch.rand_like(x) if self.training else 0.005
        output = self.layers(torch.cat([x.nan_to_num() + (1 - mask) * noise, mask], -1))
        return Guess(torch.where(self.slots.is_number, output.sigmoid(), output).to(x.dtype))


class Trunk(nn.Module):
    """Three SiLU layers and an output layer that starts at zero."""

    def __init__(self, input_size: int, hidden_size: int, output_size: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        sizes = input_size, hidden_size, hidden_size
        self.hidden = nn.ModuleList(Linear(size, hidden_size) for size in sizes)
        self.output = Linear(hidden_size, output_size)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.output.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        for depth, layer in enumerate(self.hidden):
            x = F.silu(layer(x), inplace=not torch.is_grad_enabled())  # fresh memory is slow
            if depth and self.training and self.dropout:
                x = x * dropout_mask(x.shape, self.dropout, x)
        return self.output(x)


class TableGenerator(Generator):
    """A generator for GAIN that predicts the cells of a table's row from the others.

    Values should have a spread of about 1. Each enters as itself and as its place among some knots,
    so that the network tells near values apart from the start. The knots begin evenly spaced over
    [-2, 2], and ``place_knots`` moves them to where the data lie.

    Args:
        input_size: One for each numeric column, and one for each class of the other columns.
        hidden_size: The width of the three hidden layers.
        n_knots: The number of knots for each input.
        dropout: The rate after the second and third layers.

    Example:
        >>> gain = GAIN(3, generator=TableGenerator(3), hide_rate=0.25)
    """

    knots: Tensor  # [K, S], not decreasing

    def __init__(
        self, input_size: int, hidden_size: int = 256, n_knots: int = 8, dropout: float = 0.0
    ) -> None:
        super().__init__()
        if n_knots < 2:
            raise ValueError(f"n_knots must be at least 2, not {n_knots}")
        self.input_size = input_size
        self.register_buffer("knots", torch.empty(n_knots, input_size))
        width = (n_knots + 1) * input_size
        self.trunk = Trunk(width, hidden_size, width + input_size, dropout)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.knots.copy_(torch.linspace(-2, 2, len(self.knots))[:, None])

    @torch.no_grad()
    def place_knots(self, x: Tensor) -> None:
        """Puts the knots at quantiles of ``x`` [N, S], with less weight on repeated values."""
        for slot, column in enumerate(x.T):
            values, counts = column[~column.isnan()].unique(return_counts=True)
            if len(values):
                mass = counts.sqrt().cumsum(0)
                levels = torch.linspace(0, 1, len(self.knots), device=x.device) * mass[-1]
                self.knots[:, slot] = values[torch.searchsorted(mass, levels)]

    def encode(self, x: Tensor) -> Tensor:
        """[..., S] to [..., K, S]: the two knots around a value share a weight of 1."""
        widths = self.knots.diff(dim=0).clamp(min=1e-6)
        ramps = ((x[..., None, :] - self.knots[:-1]) / widths).clamp(0, 1)
        inner = ramps[..., :-1, :] - ramps[..., 1:, :]
        return torch.cat([1 - ramps[..., :1, :], inner, ramps[..., -1:, :]], -2)

    def forward(self, x: Tensor) -> Guess:
        values = x.nan_to_num()
        code = self.encode(values) * (2 * observed(x))[..., None, :]
        output = self.trunk(torch.cat([compress(values)[..., None, :], code], -2).flatten(-2))
        output = output.to(x.dtype).unflatten(-1, (-1, x.shape[-1]))
        value, log_error, code = output.split([1, 1, len(self.knots)], -2)
        return Guess(value.squeeze(-2), log_error.squeeze(-2), code)
