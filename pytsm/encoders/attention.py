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
from pytsm.ops.steps import StepLayout


class AttentionEncoder(Encoder):
    """Turns each series into a vector with HiTANet's time-aware attention.

    For a Panel, a step's vector comes from each variable's latest value and its mean so far.

    Args:
        scaling: The fitted scaling, which names the variables and gives a typical duration.
        width: Of a step's vector and of the result.
        vocabulary: For Visits. Batches must then come from ``vocabulary.apply(visits)``.
        input_dropout: For a Panel, the chance that a series' variable is hidden in training.
        stepwise: Reads the gaps between steps instead of their ages, which makes the encoder
            causal. It needs the option ``causal=True``.
        options: Go to :class:`pytsm.nn.TimeAwareAttention`.

    Example:
        >>> encoder = AttentionEncoder(model.scaling_, width=32, heads=2)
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
        vectors, layout = self._step_vectors(batch)
        return layout.pad(self.attention.attend_steps(vectors, layout))

    def _step_vectors(self, batch: Batch) -> tuple[Tensor, StepLayout]:
        """A vector for each real step, [N,E], and where those steps stand."""
        layout = self.attention.lay_out(batch.times, batch.lengths, batch.step_count)
        if self.codes is not None:
            codes = batch.sparse
            vectors = self.codes.bias + _weighted_sums(self.codes.weight, codes)
        else:
            vectors = self._value_vectors(batch, layout)
        if self.static is not None:
            # Repeating the layer's result instead would need atomic sums in backward on a GPU.
            vectors = vectors + self.static(batch.static.index_select(0, layout.owners))
        return vectors, layout

    def _value_vectors(self, batch: Batch, layout: StepLayout) -> Tensor:
        assert self.values is not None
        shown = None  # bool [B,D]
        if self.training and self.input_dropout:
            shape = len(batch.lengths), batch.width
            shown = dropout_mask(shape, self.input_dropout, batch.static) > 0
        if isinstance(batch.values, SparseValues):
            return _project_sparse(self.values, batch.values, layout, shown)
        x = batch.values if shown is None else batch.values.masked_fill(~shown[:, None], torch.nan)
        return self.values(_step_features(x, layout))


def _step_features(x: Tensor, layout: StepLayout) -> Tensor:
    """[N,4D]: each variable's latest value, its mean so far, and whether it is known and new.

    A value of a series' first step is the latest at that step only, and lasts through the mean.
    Saved models were trained on these features, so they cannot change.
    """
    latest = torch.cat([x[:, :1], fill_forward(x[:, 1:])], 1)
    new = (~x.isnan()).to(x.dtype)
    counts = layout.pack(new.cumsum(1))
    means = layout.pack(x.nan_to_num().cumsum(1)) / counts.clamp(min=1)
    known = counts.clamp(max=1)
    return torch.cat([layout.pack(latest).nan_to_num(), means, known, layout.pack(new)], 1)


def _project_sparse(
    layer: Linear, x: SparseValues, layout: StepLayout, shown: Tensor | None
) -> Tensor:
    """``layer(_step_features(...))`` at a cost that follows the M measurements.

    A variable's latest value, its mean and whether it is known change only when it is measured.
    So their part of a step's vector is a running sum of those changes.
    """
    width = layer.in_features // 4
    steps = torch.repeat_interleave(x.offsets.diff(), output_size=len(x.values))  # [M]
    rows, at_start = layout.owners[steps], layout.positions[steps] == 0
    factors = torch.ones_like(x.values) if shown is None else shown[rows, x.columns].to(x.values)
    vectors = layer.weight.T.contiguous()  # [4D,E]

    def step_sums(features: Tensor, amounts: Tensor) -> Tensor:
        """[N,E], where each measurement adds ``amounts`` [M,F] to F of its variable's features."""
        weights = (amounts * factors[:, None]).flatten()
        columns = (x.columns[:, None] + width * features).flatten()
        return _weighted_sums(vectors, SparseValues(weights, columns, len(features) * x.offsets))

    features = torch.arange(4, device=steps.device)  # latest, mean, known, new
    changes = step_sums(features[:3], _changes(x.values, rows * width + x.columns, at_start))
    lasting = layout.pack(layout.pad(changes).cumsum(1))
    # A first step's latest value, and being new, hold for one step only.
    brief = torch.stack([x.values * at_start, torch.ones_like(x.values)], 1)
    return lasting + step_sums(features[::3], brief) + layer.bias


def _changes(values: Tensor, histories: Tensor, at_start: Tensor) -> Tensor:
    """[M,3]: how each measurement changes its variable's latest value, mean and being known.

    Measurements are in order of time, and those of one variable in one row share a number in
    ``histories``.
    """
    histories, order = histories.sort(stable=True)
    values = values[order]
    place = torch.arange(len(values), device=values.device)
    is_first = histories != functional.pad(histories, (1, 0), value=-1)[:-1]
    first_place = (place * is_first).cummax(0).values
    totals = values.double().cumsum(0)
    totals = totals - (totals - values)[first_place]
    means = (totals / (place - first_place + 1)).to(values.dtype)
    levels = torch.stack([values * ~at_start[order], means, torch.ones_like(values)], 1)
    changes = levels - levels.roll(1, 0) * ~is_first[:, None]
    return torch.empty_like(changes).index_copy(0, order, changes)


def _weighted_sums(vectors: Tensor, x: SparseValues) -> Tensor:
    """[N,E]: for each step, the sum of its columns' ``vectors`` times their values."""
    return functional.embedding_bag(
        x.columns, vectors, x.offsets[:-1], mode="sum", per_sample_weights=x.values
    )
