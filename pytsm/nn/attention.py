"""HiTANet from visit vectors to one vector (Luo, Ye, Xiao and Ma, KDD 2020)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pytsm.nn.linear import Linear
from pytsm.nn.transformer import TimeFeatures, TransformerLayer, position_codes
from pytsm.ops import ragged
from pytsm.ops.pooling import time_aware_pooling
from pytsm.ops.running_pooling import running_pooling
from pytsm.ops.steps import StepLayout, lay_out_steps


class _CausalPass(NamedTuple):
    """What the causal formula gives for each of the N real visits."""

    pooled: Tensor  # [N,E]
    scores: Tensor  # [N] these three are the arguments of running_pooling
    fades: Tensor
    shares: Tensor


class TimeAwareAttention(nn.Module):
    """Pools each row's dated visits into one vector, and says how much each visit counted.

    A transformer mixes the visits, and a local and a global attention then weigh them.
    A visit's age is the time from it to its row's last visit, over ``time_scale``. A learned
    summary visit of age 0 follows the last one; its output asks the global attention's query and
    weighs the two attentions. Padding is dropped first, so no later step spends work on it.
    :meth:`steps` gives a result at every visit instead, from that visit and the earlier ones.

    Args:
        width: Of the visit vectors and of the result. A multiple of ``heads``.
        heads: Of the transformer.
        feedforward: The transformer's inner width; by default ``4 * width``.
        time_features: How many features describe an age.
        query_size: Of the global attention's query and keys.
        num_layers: Transformer layers.
        dropout: On the two branches of each transformer layer.
        time_scale: The age that counts as 1, in the unit of ``times``.
        local_time: Add an embedding of its age to each visit.
        global_time: Use the global attention, whose keys are ages. Without it the global weights
            are zero, and the fused ones are the local ones.
        time_bias: Let each head of the transformer learn a decay with the time between two visits.
        causal: In the transformer, a visit sees no later one. :meth:`steps` needs this.
        device, dtype: Of the parameters.

    Example:
        >>> attention = TimeAwareAttention(16, time_scale=30, causal=True)
        >>> x, days = torch.randn(2, 3, 16), torch.tensor([[0, 7, 40], [5, 6, 0]])
        >>> pooled, weights = attention(x, days, torch.tensor([3, 2]))
        >>> each_visit = attention.steps(x, days, torch.tensor([3, 2]))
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
        self.query = Linear(width, query_size) if global_time else None
        self.gate = nn.Linear(width, 2) if global_time else None
        self.reset_parameters()
        self.to(device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.summary)

    def forward(
        self, x: Tensor, times: Tensor, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Pools each row's visits into one vector.

        Args:
            x: The visit vectors, [B,T,E].
            times: [B,T] or [T], never decreasing within a row, from any origin.
            lengths: The number of real visits in each row, [B]; by default T.

        Returns:
            The pooled vectors [B,E] and the visits' fused weights [B,T]. Both are zero for a row
            without visits.
        """
        pooled, weights = self.explain(x, times, lengths)
        return pooled, weights[..., 2].contiguous()

    def explain(
        self, x: Tensor, times: Tensor, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Like ``forward``, with the local, global and fused weights, [B,T,3]."""
        return self.attend(*self._pack(x, times, lengths))

    def steps(self, x: Tensor, times: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Pools the visits up to each one. The layer must have been made with ``causal=True``.

        Step t depends on no value or time after it, not even through a NaN or an infinity. Ages
        from a row's last visit would reveal the future, so this reads the gaps between visits.
        It therefore differs from ``forward``: train and predict with the same one of the two.

        Args:
            x: The visit vectors, [B,T,E]. One that is not finite gives NaN from its step on.
            times: [B,T] or [T], as in ``forward``.
            lengths: [B], as in ``forward``.

        Returns:
            [B,T,E], with zeros in the padding.
        """
        visits, layout = self._pack(x, times, lengths)
        pooled = self.attend_steps(visits, layout)
        return pooled.view(x.shape) if lengths is None else layout.pad(pooled)

    def lay_out(
        self, times: Tensor, lengths: Tensor | None = None, count: int | None = None
    ) -> StepLayout:
        """Finds the real visits for the ``attend`` methods. Given ``count``, no GPU waits."""
        dtype = torch.promote_types(self.summary.dtype, torch.float32)
        return lay_out_steps(times, lengths, dtype, count)

    def attend(self, visits: Tensor, layout: StepLayout) -> tuple[Tensor, Tensor]:
        """:meth:`explain` for the real visits' vectors alone, [N,E], one row after another."""
        self._check(visits, layout)
        count, batch = visits.shape[0], layout.offsets.shape[0] - 1
        ages = layout.ages / self.time_scale
        x = torch.cat([visits.to(self.summary.dtype), self.summary.expand(batch, -1)])
        x = x + position_codes(layout.positions, layout.longest + 1, x)
        if self.visit_time is not None:
            x = x + self.visit_time(ages)

        x, ordered_ages = x.index_select(0, layout.order), ages.index_select(0, layout.order)
        for layer in self.layers:
            x = layer(x, layout.bounds, ordered_ages)
        hidden, summaries = x.index_select(0, layout.inverse).split([count, batch])

        pooled, weights = self._pool(hidden, summaries, layout.offsets, ages.narrow(0, 0, count))
        return _with_faults(pooled, layout.pad(weights.to(pooled.dtype)), layout)

    def attend_steps(self, visits: Tensor, layout: StepLayout) -> Tensor:
        """:meth:`steps` for the real visits' vectors alone: [N,E] to [N,E]."""
        return self._causal_pass(visits, layout).pooled

    def attend_last(self, visits: Tensor, layout: StepLayout) -> tuple[Tensor, Tensor]:
        """Each row's last result of :meth:`attend_steps` [B,E], and the weights in it [B,T,3]."""
        pooled, scores, fades, shares = self._causal_pass(visits, layout)
        # Behind a leading row of zeros, a row's end is the place of its last visit.
        starts, ends = layout.offsets[:-1], layout.offsets[1:]
        lasts = ends.where(ends > starts, 0)
        pooled = functional.pad(pooled, (0, 0, 1, 0)).index_select(0, lasts)
        share = functional.pad(shares, (1, 0)).index_select(0, lasts)[:, None, None]

        later_fades = functional.pad(layout.pad(fades[:, None])[:, 1:], (0, 0, 0, 1))
        faded = later_fades.flip(1).cumsum(1).flip(1)[:, : layout.longest]
        logits = torch.cat([scores[:, None], -layout.pack(faded)], 1)
        both = layout.pad(logits, torch.finfo(logits.dtype).min).softmax(1)
        local, by_age = both.split(1, 2)
        if self.key_time is None:
            by_age = torch.zeros_like(by_age)
        weights = torch.cat([local, by_age, share * local + (1 - share) * by_age], 2)
        weights = weights.where((ends > starts)[:, None, None], 0)
        return _with_faults(pooled, weights.to(pooled.dtype), layout)

    def _causal_pass(self, visits: Tensor, layout: StepLayout) -> _CausalPass:
        self._check(visits, layout)
        if not self.layers[0].causal:
            raise ValueError("a result at every step needs a layer made with causal=True")
        x, gaps, faults = _set_aside_non_finite(
            visits.to(self.summary.dtype), layout.gaps / self.time_scale, layout
        )
        positions = layout.positions.narrow(0, 0, x.shape[0])
        # Each visit is also the summary visit of the history up to it.
        x = x + (position_codes(positions, layout.longest + 1, x) + self.summary)
        if self.visit_time is not None:
            x = x + self.visit_time(gaps)
        elapsed = layout.elapsed / self.time_scale
        for layer in self.layers:
            x = layer(x, layout.offsets, elapsed)

        scores = self.local(x).squeeze(1).to(gaps.dtype)
        if self.key_time is not None and self.query is not None and self.gate is not None:
            query, keys = self.query(x).relu_(), self.key_time(gaps).relu_()
            fades = (query * keys).sum(1, dtype=gaps.dtype) * (1 + gaps) / keys.shape[1] ** 0.5
            local_gate, global_gate = self.gate(x).to(gaps.dtype).unbind(1)
            shares = (local_gate - global_gate).sigmoid()
        else:
            fades, shares = torch.zeros_like(gaps), torch.ones_like(gaps)
        pooled = running_pooling(x, layout.offsets, scores, fades, shares)
        if faults is not None:
            pooled = pooled + faults.to(pooled.dtype)[:, None]
        return _CausalPass(pooled, scores, fades, shares)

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

    def _pack(self, x: Tensor, times: Tensor, lengths: Tensor | None) -> tuple[Tensor, StepLayout]:
        if x.dim() != 3 or x.shape[2] != self.width:
            raise ValueError(f"x must have shape [batch, steps, {self.width}], not {list(x.shape)}")
        if isinstance(times, Tensor) and times.dim() == 1 and times.shape[0] == x.shape[1]:
            times = times.expand(x.shape[:2])
        ragged.check_like(x.device, times=(times, x.shape[:2]))
        layout = self.lay_out(times, lengths)
        return (x.flatten(0, 1) if lengths is None else layout.pack(x)), layout

    def _check(self, visits: Tensor, layout: StepLayout) -> None:
        device, dtype = self.summary.device, self.summary.dtype
        ragged.check_like(device, x=(visits, (layout.owners.shape[0], self.width)))
        autocast = device.type != "meta" and torch.is_autocast_enabled(device.type)
        if visits.dtype is not dtype and not (autocast and visits.is_floating_point()):
            raise TypeError(f"x is {visits.dtype} but the weights are {dtype}; cast one")


def _with_faults(pooled: Tensor, weights: Tensor, layout: StepLayout) -> tuple[Tensor, Tensor]:
    """Makes NaN of the rows whose bad length or time could not be refused."""
    if layout.faults is None:
        return pooled, weights
    faults = layout.faults.to(pooled.dtype)[:, None]
    return pooled + faults, weights + faults[..., None]


def _set_aside_non_finite(
    visits: Tensor, gaps: Tensor, layout: StepLayout
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Zeroes the visits that are not finite, so that earlier steps keep finite gradients.

    The third result, [N], is to be added to the output: NaN from such a visit to its row's end,
    and 0 elsewhere. It is None if there is known to be no such visit.
    """
    finite = (visits.detach().sum(1, dtype=gaps.dtype) + gaps).isfinite()
    if ragged.can_read(finite) and finite.all():
        return visits, gaps, None
    seen = functional.pad((~finite).long().cumsum(0), (1, 0))
    spoilt = seen[1:] > seen[layout.offsets[layout.owners]]
    faults = torch.zeros_like(gaps).masked_fill(spoilt, torch.nan)
    return visits.where(finite[:, None], 0), gaps.where(finite, 0), faults
