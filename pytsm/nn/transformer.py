"""The pieces of HiTANet's transformer: codes for times and positions, and one layer."""

import functools

import torch
from torch import Tensor, nn

from pytsm.nn.dropout import Dropout
from pytsm.nn.linear import Linear
from pytsm.ops import ragged
from pytsm.ops.attention import ragged_attention
from pytsm.ops.pooling import time_features

_KEPT_POSITIONS = 512


class TimeFeatures(nn.Module):
    """``1 - tanh((weight * age + bias) ** 2)``, followed by the dense layer ``project``."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(features))
        self.bias = nn.Parameter(torch.empty(features))
        self.project = Linear(features, width)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.weight, -1, 1)
        nn.init.uniform_(self.bias, -1, 1)

    def forward(self, ages: Tensor) -> Tensor:
        return self.project(time_features(ages, self.weight, self.bias).to(self.weight.dtype))


class TransformerLayer(nn.Module):
    """A post-norm transformer layer on a ragged batch [N,E]."""

    def __init__(
        self,
        width: int,
        heads: int,
        feedforward: int,
        dropout: float,
        time_bias: bool,
        causal: bool,
    ) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.qkv, self.mix = Linear(width, 3 * width), Linear(width, width)
        self.expand, self.contract = Linear(width, feedforward), Linear(feedforward, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = Dropout(dropout)
        self.decay = nn.Parameter(torch.empty(heads)) if time_bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.decay is not None:  # from heads that look nearby to heads that look far
            with torch.no_grad():
                self.decay.copy_(torch.logspace(0, -2, self.heads))

    def forward(self, x: Tensor, offsets: Tensor, times: Tensor) -> Tensor:
        """Only the differences of ``times`` [N] matter, so they may be ages too."""
        qkv = self.qkv(x).unflatten(1, (3, self.heads, -1))
        clock = None if self.decay is None else times
        mixed = ragged_attention(qkv, offsets, clock, self.decay, self.causal).flatten(1)
        x = self.norm1(x + self.dropout(self.mix(mixed)))
        return self.norm2(x + self.dropout(self.contract(self.expand(x).relu_())))


def sinusoids(count: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The transformer's position code, [count, width]: sines and cosines take turns."""
    exact = torch.promote_types(dtype, torch.float32)
    rates = 1e4 ** (torch.arange(0, width, 2, dtype=exact, device=device) / -width)
    angles = torch.arange(count, dtype=exact, device=device)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)[:, :width].to(dtype)


# Never evicted, since a captured CUDA graph may still read a table.
_kept_sinusoids = functools.cache(sinusoids)


def position_codes(positions: Tensor, limit: int, x: Tensor) -> Tensor:
    """The codes of ``positions``, which are below ``limit``, to add to the rows of ``x``."""
    if ragged.is_eager(x) and limit <= _KEPT_POSITIONS:
        table = _kept_sinusoids(_KEPT_POSITIONS, x.shape[1], x.dtype, x.device)
    else:
        table = sinusoids(limit, x.shape[1], x.dtype, x.device)
    return table.index_select(0, positions)
