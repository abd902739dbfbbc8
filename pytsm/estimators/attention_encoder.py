"""HiTANet's time-aware attention as an encoder of Panels and of Visits."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pytsm.data import Visits, names
from pytsm.estimators.encoders import Encoder
from pytsm.features.batch import Batch
from pytsm.features.scaling import Scaling
from pytsm.modelfile import storable
from pytsm.nn.attention import TimeAwareAttention
from pytsm.nn.hitanet import CodeEmbedding
from pytsm.nn.linear import Linear
from pytsm.ops.steps import Steps

_OTHER = "<other>"  # stands for every code without a vector of its own


@storable("Vocabulary")
@dataclass(frozen=True)
class Vocabulary:
    """The codes that a model has vectors for. All others, rare or never seen, share the last."""

    codes: tuple[str, ...]
    coverage: float  # the share of the training data's codes that have a vector of their own

    @classmethod
    def fit(cls, visits: Visits, min_count: int = 2) -> Self:
        """The codes that stand in at least ``min_count`` visits, sorted."""
        counts = visits.code_counts()
        common = counts >= min_count
        if not common.any():
            raise ValueError(
                f"X has no code that stands in {min_count} or more visits to learn from"
            )
        codes = sorted({visits.codes[place] for place in np.flatnonzero(common)} - {_OTHER})
        return cls((*codes, _OTHER), float(counts[common].sum() / counts.sum()))

    def apply(self, X: Any) -> Visits:
        """``X`` with its codes numbered as the model knows them."""
        if not isinstance(X, Visits):
            raise TypeError(
                f"the model was fitted on Visits, and X is {type(X).__name__}; "
                "read coded visits with pytsm.read_visits"
            )
        visits = X.select(self.codes, other=_OTHER)
        counts = visits.code_counts()
        if counts.sum() >= 20 and counts[:-1].sum() < counts.sum() * self.coverage / 2:
            warnings.warn(
                f"the model knows only {counts[:-1].sum() / counts.sum():.0%} of the codes in X. "
                f"They look like {names.preview(X.codes[:3])}, and the model's like "
                f"{names.preview(self.codes[:3])}; check the coding system, dots and leading zeros",
                stacklevel=2,
            )
        return visits


class AttentionEncoder(Encoder):
    """The pooled visits beside the static features. ``options`` go to ``TimeAwareAttention``.

    With a ``vocabulary`` it reads batches of ``vocabulary.apply(visits)``, and without one of a
    Panel, where a step's vector comes from each variable's latest value and mean so far. In
    training, ``input_dropout`` is the chance that a row's variable is hidden.
    """

    def __init__(
        self,
        scaling: Scaling,
        width: int = 64,
        vocabulary: Vocabulary | None = None,
        input_dropout: float = 0.0,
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
        self.input_dropout = input_dropout
        self.width = width + scaling.static_size

    def forward(self, batch: Batch) -> Tensor:
        return torch.cat([self.explain(batch)[0], batch.static], 1)

    def explain(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The pooled visits [B,E], and each one's local, global and fused weight, [B,T,3]."""
        if self.codes is not None:
            visits = self.codes(batch.sparse.columns, batch.sparse.offsets)
            steps = self.attention.real_steps(batch.times, batch.lengths, len(visits))
        else:
            assert self.values is not None
            steps = self.attention.real_steps(batch.times, batch.lengths)
            visits = self.values(self._features(batch.x, steps))
        if self.static is not None:
            visits = visits + self.static(batch.static.index_select(0, steps.owners))
        return self.attention.attend(visits, steps)

    def _features(self, x: Tensor, steps: Steps) -> Tensor:
        """[N, 4 D]: each variable's latest value and mean so far, and if it is known or new."""
        if self.training and self.input_dropout:
            x = x.masked_fill(torch.rand_like(x[:, :1]) < self.input_dropout, torch.nan)
        values, new = x.nan_to_num(), (x == x).to(x.dtype)
        step = torch.arange(x.shape[1], device=x.device, dtype=torch.int32)
        latest = values.gather(1, (new.int() * step[:, None]).cummax(1).indices)
        counts = steps.pack(new.cumsum(1))
        means = steps.pack(values.cumsum(1)) / counts.clamp(min=1)
        return torch.cat([steps.pack(latest), means, counts.clamp(max=1), steps.pack(new)], 1)
