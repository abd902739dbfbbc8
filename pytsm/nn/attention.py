"""HiTANet from visit vectors to one vector (Luo, Ye, Xiao and Ma, KDD 2020)."""

import functools
import math

import torch
from torch import Tensor, nn

from pytsm.nn.linear import Linear
from pytsm.ops import ragged
from pytsm.ops.attention import ragged_attention
from pytsm.ops.pooling import time_aware_pooling, time_features
from pytsm.ops.steps import Steps, real_steps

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
        self.dropout = nn.Dropout(dropout)
        self.decay = nn.Parameter(torch.empty(heads)) if time_bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.decay is not None:  # from heads that look nearby to heads that look far
            with torch.no_grad():
                self.decay.copy_(torch.logspace(0, -2, self.heads))

    def forward(self, x: Tensor, offsets: Tensor, ages: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(1, (3, self.heads, -1))
        times = None if self.decay is None else ages
        mixed = ragged_attention(qkv, offsets, times, self.decay, self.causal).flatten(1)
        x = self.norm1(x + self.dropout(self.mix(mixed)))
        return self.norm2(x + self.dropout(self.contract(self.expand(x).relu_())))


class TimeAwareAttention(nn.Module):
    """A transformer over each row's visits, then a local and a global attention that pool them.

    A visit's age is the time from it to its row's last visit, over ``time_scale``. A learned
    summary visit of age 0 follows the last one; its output asks the global attention's query and
    weighs the two attentions. Padding is dropped first, so no later step spends work on it.

    Args:
        width: Of the visit vectors and of the result. A multiple of ``heads``.
        feedforward: The transformer's inner width; by default ``4 * width``.
        time_scale: The age that counts as 1, in the unit of ``times``.
        local_time: Add an embedding of its age to each visit.
        global_time: Use the global attention, whose keys are ages. Without it the global weights
            are zero, and the fused ones are the local ones.
        time_bias: Let each head of the transformer learn a decay with the time between two visits.
        causal: In the transformer, a visit sees no later one.
    """

    def __init__(
        self,
        width: int,
        heads: int = 4,
        *,
        feedforward: int | None = None,
        time_features: int = 64,
        query_size: int = 64,
        num_layers: int = 1,
        dropout: float = 0.0,
        time_scale: float = 1.0,
        local_time: bool = True,
        global_time: bool = True,
        time_bias: bool = False,
        causal: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        feedforward = 4 * width if feedforward is None else feedforward
        sizes = {"width": width, "heads": heads, "feedforward": feedforward}
        sizes |= {
            "time_features": time_features,
            "query_size": query_size,
            "num_layers": num_layers,
        }
        for name, size in sizes.items():
            if size < 1:
                raise ValueError(f"{name} must be at least 1, not {size}")
        if width % heads:
            raise ValueError(f"width must be a multiple of heads, but they are {width} and {heads}")
        if not 0 < time_scale < math.inf:
            raise ValueError(f"time_scale must be a number above 0, not {time_scale}")
        # A number, not a buffer: half() would turn 180 days in seconds into infinity.
        self.width, self.time_scale = width, float(time_scale)
        self.summary = nn.Parameter(torch.empty(width))
        self.visit_time = TimeFeatures(time_features, width) if local_time else None
        self.layers = nn.ModuleList(
            TransformerLayer(width, heads, feedforward, dropout, time_bias, causal)
            for _ in range(num_layers)
        )
        # The paper's bias on this score cancels in the softmax.
        self.local = nn.Linear(width, 1, bias=False)
        self.key_time = TimeFeatures(time_features, query_size) if global_time else None
        self.query = nn.Linear(width, query_size) if global_time else None
        self.gate = nn.Linear(width, 2) if global_time else None
        self.reset_parameters()
        self.to(device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.summary)

    def forward(
        self, x: Tensor, times: Tensor, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """``x`` [B,T,E] and ``times`` [B,T] or [T] to the pooled [B,E] and the weights [B,T]."""
        pooled, weights = self.explain(x, times, lengths)
        return pooled, weights[..., 2].contiguous()

    def explain(
        self, x: Tensor, times: Tensor, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Like ``forward``, with the local, global and fused weights, [B,T,3]."""
        if x.dim() != 3 or x.shape[2] != self.width:
            raise ValueError(f"x must have shape [batch, steps, {self.width}], not {list(x.shape)}")
        if isinstance(times, Tensor) and times.dim() == 1 and times.shape[0] == x.shape[1]:
            times = times.expand(x.shape[:2])
        ragged.check_like(x.device, times=(times, x.shape[:2]))
        steps = self.real_steps(times, lengths)
        return self.attend(x.flatten(0, 1) if lengths is None else steps.pack(x), steps)

    def real_steps(
        self, times: Tensor, lengths: Tensor | None = None, count: int | None = None
    ) -> Steps:
        """The ``steps`` that :meth:`attend` takes; ``count`` is their number, if it is known."""
        dtype = torch.promote_types(self.summary.dtype, torch.float32)
        return real_steps(times, lengths, dtype, count)

    def attend(self, visits: Tensor, steps: Steps) -> tuple[Tensor, Tensor]:
        """:meth:`explain` for the real visits' vectors alone, [N,E], one row after another."""
        self._check(visits, steps)
        count, batch = visits.shape[0], steps.offsets.shape[0] - 1
        ages = steps.ages / self.time_scale
        x = torch.cat([visits.to(self.summary.dtype), self.summary.expand(batch, -1)])
        x = x + _position_table(steps.longest + 1, x).index_select(0, steps.positions)
        if self.visit_time is not None:
            x = x + self.visit_time(ages)

        x, ordered_ages = x.index_select(0, steps.order), ages.index_select(0, steps.order)
        for layer in self.layers:
            x = layer(x, steps.bounds, ordered_ages)
        hidden, summaries = x.index_select(0, steps.inverse).split([count, batch])

        pooled, weights = self._pool(hidden, summaries, steps.offsets, ages.narrow(0, 0, count))
        weights = steps.pad(weights.to(pooled.dtype))
        if steps.faults is None:
            return pooled, weights
        faults = steps.faults.to(pooled.dtype)[:, None]
        return pooled + faults, weights + faults[..., None]

    def _pool(
        self, hidden: Tensor, summaries: Tensor, offsets: Tensor, ages: Tensor
    ) -> tuple[Tensor, Tensor]:
        local, time = self.local.weight[0], self.key_time
        if time is not None and self.query is not None and self.gate is not None:
            query, gate = self.query(summaries).relu(), self.gate(summaries)
            keys = time.weight, time.bias, time.project.weight, time.project.bias
            return time_aware_pooling(hidden, offsets, ages, query, gate, local, *keys)
        # A gate that is shut to the global attention, and the smallest keys there are.
        query, zero = ages.new_zeros(summaries.shape[0], 1), ages.new_zeros(1)
        gate, blank = torch.cat([query, query - torch.inf], 1), (zero, zero, zero[None], zero)
        pooled, weights = time_aware_pooling(hidden, offsets, ages, query, gate, local, *blank)
        return pooled, weights * (torch.arange(3, device=ages.device) != 1)

    def _check(self, visits: Tensor, steps: Steps) -> None:
        device, dtype = self.summary.device, self.summary.dtype
        ragged.check_like(device, x=(visits, (steps.owners.shape[0], self.width)))
        autocast = device.type != "meta" and torch.is_autocast_enabled(device.type)
        if visits.dtype is not dtype and not (autocast and visits.is_floating_point()):
            raise TypeError(f"x is {visits.dtype} but the weights are {dtype}; cast one")


def sinusoids(count: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The transformer's position code, [count, width]: sines and cosines take turns."""
    exact = torch.promote_types(dtype, torch.float32)
    rates = 1e4 ** (torch.arange(0, width, 2, dtype=exact, device=device) / -width)
    angles = torch.arange(count, dtype=exact, device=device)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)[:, :width].to(dtype)


_kept_sinusoids = functools.lru_cache(8)(sinusoids)


def _position_table(count: int, x: Tensor) -> Tensor:
    """At least ``count`` position codes like the rows of ``x``. Short CPU tables are made once."""
    if ragged.can_read(x) and count <= _KEPT_POSITIONS:
        return _kept_sinusoids(_KEPT_POSITIONS, x.shape[1], x.dtype, x.device)
    return sinusoids(count, x.shape[1], x.dtype, x.device)
