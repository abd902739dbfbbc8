"""HiTANet's time-aware attention as an encoder of Panels and of Visits."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pytsm.encoders.base import Encoder
from pytsm.features.batch import Batch
from pytsm.features.scaling import Scaling
from pytsm.features.vocabulary import Vocabulary
from pytsm.nn.attention import TimeAwareAttention
from pytsm.nn.dropout import dropout_mask
from pytsm.nn.hitanet import CodeEmbedding
from pytsm.nn.linear import Linear
from pytsm.ops.filling import fill_forward
from pytsm.ops.sparse import SparseValues
from pytsm.ops.steps import Steps


class AttentionEncoder(Encoder):
    """The pooled steps of each series. ``options`` go to ``TimeAwareAttention``.

    With a ``vocabulary`` it reads batches of ``vocabulary.apply(visits)``, and without one of a
    Panel, where a step's vector comes from each variable's latest value and mean so far. In
    training, ``input_dropout`` is the chance that a series' variable is hidden. A ``stepwise``
    encoder reads the gaps between steps, not their ages, and so is causal.
    """

    takes_sparse = True

    def __init__(
        self,
        scaling: Scaling,
        width: int = 64,
        vocabulary: Vocabulary | None = None,
        input_dropout: float = 0.0,
        stepwise: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        defaults = {"feedforward": 2 * width, "time_features": 32, "query_size": 32}
        options = defaults | {"time_scale": scaling.duration / 4} | options
        self.attention = TimeAwareAttention(width, **options)
        self.codes = CodeEmbedding(len(vocabulary.codes), width) if vocabulary else None
        if self.codes is not None:  # an unseen code has no effect unless rare ones teach it one
            nn.init.zeros_(self.codes.weight[-1])
        self.values = None if vocabulary else Linear(4 * len(scaling.variables), width)
        self.static = Linear(scaling.static_size, width, False) if scaling.static_size else None
        self.input_dropout, self.width, self.causal = input_dropout, width, stepwise

    def forward(self, batch: Batch) -> Tensor:
        return self.attend(batch)[0]

    def attend(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The pooled steps [B,E], and each one's local, global and fused weight, [B,T,3]."""
        pool = self.attention.attend_last if self.causal else self.attention.attend
        return pool(*self._step_vectors(batch))

    def steps(self, batch: Batch) -> Tensor:
        vectors, steps = self._step_vectors(batch)
        return steps.pad(self.attention.attend_steps(vectors, steps))

    def _step_vectors(self, batch: Batch) -> tuple[Tensor, Steps]:
        """A vector for each real step, [N,E], and where those steps stand."""
        steps = self.attention.real_steps(batch.times, batch.lengths, batch.step_count)
        if self.codes is not None:
            codes = batch.sparse
            vectors = self.codes.bias + _weighted_sums(self.codes.weight, codes, codes.values)
        else:
            vectors = self._value_vectors(batch, steps)
        if self.static is not None:
            vectors = vectors + self.static(batch.static.index_select(0, steps.owners))
        return vectors, steps

    def _value_vectors(self, batch: Batch, steps: Steps) -> Tensor:
        assert self.values is not None
        shown = None
        if self.training and self.input_dropout:
            shape = len(batch.lengths), batch.width
            shown = dropout_mask(shape, self.input_dropout, batch.static) > 0
        if isinstance(batch.values, SparseValues):
            return _sparse_projection(self.values, batch.values, steps, shown)
        x = batch.values if shown is None else batch.values.masked_fill(~shown[:, None], torch.nan)
        return self.values(_features(x, steps))


def _features(x: Tensor, steps: Steps) -> Tensor:
    """[N, 4 D]: each variable's latest value and mean so far, and if it is known or new.

    A value of a series' first step is the latest at that step only; the mean carries it on.
    """
    values, new = x.nan_to_num(), (x == x).to(x.dtype)
    latest = torch.cat([x[:, :1], fill_forward(x[:, 1:])], 1).nan_to_num()
    counts = steps.pack(new.cumsum(1))
    means = steps.pack(values.cumsum(1)) / counts.clamp(min=1)
    return torch.cat([steps.pack(latest), means, counts.clamp(max=1), steps.pack(new)], 1)


def _sparse_projection(
    layer: Linear, x: SparseValues, steps: Steps, shown: Tensor | None
) -> Tensor:
    """``layer(_features(...))`` at a cost that follows the measurements.

    A variable's latest value, its mean and whether it is known change only when it is measured.
    So their part of a step's vector is a running sum of those changes.
    """
    width, count = layer.in_features // 4, len(x.values)
    step_of = torch.repeat_interleave(x.offsets.diff(), output_size=count)
    owners = steps.owners[step_of]
    keys, order = (owners * width + x.columns).sort(stable=True)  # each variable's own history
    place = torch.arange(count, device=keys.device)
    first = keys != functional.pad(keys, (1, 0), value=-1)[:-1]
    start = (place * first).cummax(0).values
    values = x.values[order]
    totals = values.double().cumsum(0)
    means = ((totals - (totals - values)[start]) / (place - start + 1)).to(values.dtype)
    at_start = (steps.places % steps.longest == 0)[step_of]
    levels = torch.stack([values * ~at_start[order], means, torch.ones_like(values)], 1)
    changes = levels - levels.roll(1, 0) * ~first[:, None]
    changes = torch.empty_like(changes).index_copy(0, order, changes)
    new = torch.ones_like(values) if shown is None else shown[owners, x.columns].to(values.dtype)

    vectors = layer.weight.T.contiguous()  # [4 D, E]

    def sums(parts: Tensor, amounts: Tensor) -> Tensor:
        """For each step, its measurements' ``amounts`` [M, P] of P ``parts`` of the features."""
        columns = (x.columns[:, None] + width * parts).flatten()
        spread = x._replace(columns=columns, offsets=len(parts) * x.offsets)
        return _weighted_sums(vectors, spread, (amounts * new[:, None]).flatten())

    parts = torch.arange(4, device=keys.device)
    lasting = steps.pack(steps.pad(sums(parts[:3], changes)).cumsum(1))
    passing = sums(parts[::3], torch.stack([x.values * at_start, torch.ones_like(new)], 1))
    return lasting + passing + layer.bias


def _weighted_sums(vectors: Tensor, x: SparseValues, weights: Tensor) -> Tensor:
    """[steps, E]: for each step, the sum of its columns' ``vectors`` times their ``weights``."""
    return functional.embedding_bag(
        x.columns, vectors, x.offsets[:-1], mode="sum", per_sample_weights=weights
    )
