"""HiTANetClassifier: risk from visit histories, with the visits that mattered."""

from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pytsm.data import Visits, as_panel, clock
from pytsm.data.cells import ranges
from pytsm.estimators.attention_encoder import AttentionEncoder, Vocabulary
from pytsm.estimators.classifier import EncoderClassifier
from pytsm.estimators.encoders import Encoder
from pytsm.estimators.options import Count, Duration, Fraction, NonNegative, Positive
from pytsm.features.batch import Batch
from pytsm.features.scaling import Scaling
from pytsm.modelfile import storable
from pytsm.training.inputs import Inputs

_LAYER_OPTIONS = (
    "heads",
    "num_layers",
    "dropout",
    "local_time",
    "global_time",
    "time_bias",
    "causal",
)


@storable("HiTANetClassifier")
class HiTANetClassifier(EncoderClassifier):
    """Classifies coded Visits, or a Panel of measurements, with an ensemble of HiTANet networks.

    Args:
        width: Of a visit's vector. A multiple of ``heads``.
        heads: Of the transformer.
        num_layers: Transformer layers.
        time_scale: The age of a visit that counts as 1: a number in the data's unit (seconds for
            datetimes) or a duration such as "180D". By default a quarter of a typical history.
        local_time: Add an embedding of its age to each visit.
        global_time: Use the global attention, whose keys are ages.
        time_bias: Let each head learn a decay with the time between two visits.
        causal: In the transformer, a visit sees no later one.
        min_code_count: For Visits: codes in fewer visits share one vector with unseen codes.
        input_dropout: For a Panel, the chance that a series' variable is hidden in training.
        dropout: Inside the transformer.
        head_dropout: On what enters the head.
        n_members: Networks in the ensemble. Each stops early on its own validation series.

    The other options are those of every estimator; see docs/training.md.
    """

    width: Count = 32
    heads: Count = 2
    num_layers: Count = 1
    time_scale: Positive | Duration | None = None
    local_time: bool = True
    global_time: bool = True
    time_bias: bool = False
    causal: bool = False
    min_code_count: Count = 2
    input_dropout: Fraction = 0.1
    dropout: Fraction = 0.0
    n_members: Count = 4
    learning_rate: Positive = 3e-3
    weight_decay: NonNegative = 0.5
    patience: Count | Literal["auto"] | None = "auto"

    def _learn_inputs(self, X: Any) -> None:
        if hasattr(X, "columns"):
            raise TypeError(
                "X is a table; read it with pytsm.read_visits or pytsm.read_panel first"
            )
        data = X if isinstance(X, Visits) else as_panel(X)
        scale = None
        if self.time_scale is not None:
            scale = clock.duration_ticks(self.time_scale, data.starts, "time_scale")
            scale /= clock.NANOSECONDS if data.has_datetimes else 1
        self.scaling_: Scaling = self._fit_scaling(data, scale)
        self.vocabulary_ = Vocabulary.fit(X, self.min_code_count) if isinstance(X, Visits) else None

    def _inputs(self, X: Any) -> Inputs:
        return super()._inputs(self.vocabulary_.apply(X) if self.vocabulary_ else X)

    def _encoder(self) -> Encoder:
        options = {name: getattr(self, name) for name in _LAYER_OPTIONS}
        if self.time_scale is not None:
            options["time_scale"] = 1.0  # a batch's times are in this unit already
        return AttentionEncoder(
            self.scaling_, self.width, self.vocabulary_, self.input_dropout, **options
        )

    def _settings(self) -> dict[str, Any]:
        return {"max_gradient_norm": 1.0, "averaging": 0.1}

    def explain(self, X: Any) -> pd.DataFrame:
        """How much the model attends to each visit, as the mean over the ensemble.

        The table has a line for each visit, in the order of ``X``: its ``row`` in ``X``, ``id``,
        ``time``, ``codes`` (for Visits), and the ``local``, ``global`` and ``fused`` weights. Each
        kind sums to 1 over a row. They show where the model looks, not which way the risk moves.
        """
        self._check_fitted()
        inputs, parts, done = self._inputs(X), [], 0

        def weigh(batch: Batch) -> Tensor:
            """Adds the real visits' weights to ``parts``, and returns where each row's begin."""
            nonlocal done
            votes = torch.stack([member.encoder.explain(batch)[1] for member in self.network_])
            lengths = batch.lengths.cpu()
            parts.append(votes.mean(0).cpu()[torch.arange(votes.shape[2]) < lengths[:, None]])
            done += len(parts[-1])
            return done - len(parts[-1]) + lengths.cumsum(0) - lengths

        data, starts = inputs.data, inputs.map(weigh, width=self.network_[0].encoder.width)
        weights = torch.cat(parts).numpy()[ranges(starts.numpy(), data.lengths)]
        rows = np.repeat(np.arange(len(data)), data.lengths)
        table = {
            "row": rows,
            "id": data.ids[rows],
            "time": clock.with_zone(data.times, data.timezone),
        }
        if self.vocabulary_:
            table["codes"] = X.code_text()
        return pd.DataFrame(table | dict(zip(("local", "global", "fused"), weights.T, strict=True)))
