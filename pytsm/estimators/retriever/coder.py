"""The half of the Retriever that learns codes and computes them."""

from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import torch

from pytsm.data import Visits, as_panel, match_labels
from pytsm.data.sequences import Sequences
from pytsm.encoders import EncoderName, named_encoder
from pytsm.estimators.base import Estimator
from pytsm.estimators.options import Count, Fraction, NonNegative, Positive, Rule, whole
from pytsm.estimators.retriever.encoders import PanelSketch, VisitSketch
from pytsm.estimators.retriever.network import CodeNetwork
from pytsm.estimators.retriever.objective import (
    Neighbours,
    Objective,
    affordable_rows,
    epoch,
    favouring_unusual,
    sensor_risk,
    similar_pairs,
)
from pytsm.features.scaling import Scaling
from pytsm.features.vocabulary import Vocabulary
from pytsm.metrics.retrieval import hamming_distances, mean_average_precision
from pytsm.training.batching import validation_splits
from pytsm.training.inputs import ScaledRows
from pytsm.training.loop import History, cosine
from pytsm.training.seeding import seeded

Bits = Annotated[
    int, Rule("a multiple of 8 from 8 to 1024", lambda v: whole(v) and 0 < v <= 1024 and v % 8 == 0)
]

_SAMPLE_ROWS = 8192  # for the detail bits, the thresholds and the score
_SAMPLE_FEATURES = 1 << 24  # fewer rows for thousands of variables
_SCORED_QUERIES = 1024


def pack(values: np.ndarray) -> np.ndarray:
    """The signs of ``values`` [N, bits] as uint8 [N, bits / 8], lowest bit first as in FAISS."""
    return np.packbits(values > 0, axis=1, bitorder="little")


def classes_of(X: Any, y: Any) -> np.ndarray:
    """Each row's class as a number, or float32 [N, labels] of 0 and 1."""
    labels = match_labels(X, y)
    if labels.ndim == 2:
        if not np.isin(labels, (0, 1)).all():
            raise ValueError("y has several columns, so each must hold only 0 and 1")
        return labels.astype(np.float32)
    if labels.dtype.kind == "f" and np.any(labels != labels.round()):
        raise ValueError("y holds continuous numbers; cut them into classes, as pandas.qcut does")
    return pd.factorize(labels)[0]


class Coder(Estimator):
    """:class:`Retriever` describes the options."""

    bits: Bits = 64
    encoder: EncoderName | Literal["none"] = "auto"
    hidden_size: Count = 64
    loss: Literal["root_rank", "triplet", "pairwise"] = "root_rank"
    rank_power: Positive = 0.3
    detail: Fraction | None = None
    jitter: NonNegative | None = None
    dropout: Fraction | None = None
    step_dropout: Fraction = 0.0
    max_epochs: Count = 10
    batch_size: Count = 128
    learning_rate: Positive = 4e-3
    weight_decay: NonNegative = 0.01
    validation_fraction: Fraction = 0.0

    def _build(self) -> CodeNetwork:
        scaling, vocabulary, size = self.scaling_, self.vocabulary_, self.hidden_size
        if vocabulary and self.encoder == "grud":
            raise ValueError("encoder='grud' reads Panels here; for Visits use 'attention'")
        name = "summary" if self.encoder == "none" else self.encoder
        encoder = named_encoder(name, scaling, vocabulary, size, self.dropout_ / 2)
        sketch = VisitSketch(scaling, len(vocabulary.codes)) if vocabulary else PanelSketch(scaling)
        return CodeNetwork(
            encoder, sketch, self.bits, self.detail_bits_, self.dropout_, scaling.static_size
        )

    def _fit(self, X: Any, y: Any, rng: np.random.Generator) -> None:
        data = X if isinstance(X, Visits) else as_panel(X)
        labels = None if y is None else classes_of(X, y)
        if len(data) < 2:
            raise ValueError(
                f"X needs at least two rows, and has {len(data)}; "
                "cut a long series into rows with panel.windows(size, stride)"
            )
        if labels is not None:
            kinds = len(np.unique(labels, axis=0))
            if kinds < 2 or (labels.ndim == 1 and kinds == len(labels)):
                raise ValueError("y needs two classes, and a class with two rows; or fit without y")
        self.scaling_: Scaling = self._fit_scaling(data)
        self.vocabulary_ = Vocabulary.fit(data) if isinstance(data, Visits) else None
        # Both kinds of noise at full strength would leave too little to learn from.
        risk = 0.0 if self.vocabulary_ else sensor_risk(data.groups, labels)
        self.jitter_: float = 0.2 + 0.7 * risk if self.jitter is None else self.jitter
        self.dropout_: float = 0.5 * (1 - risk) if self.dropout is None else self.dropout
        detail = (0.5 if labels is None else 0.25) if self.detail is None else self.detail
        self.detail_bits_: int = int(detail * self.bits)

        inputs, network = self._inputs(data).for_many_passes(), self._start()
        sample = rng.permutation(len(inputs))[:_SAMPLE_ROWS]
        affordable = max(_SAMPLE_FEATURES // network.sketch.width, self.bits)
        network.fit_sketch(inputs.map(network.sketch, sample[:affordable]))
        similarity = Neighbours(data) if labels is None else labels
        noise = self.jitter_, self.step_dropout
        objective = Objective(network, inputs, similarity, *noise, self.loss, self.rank_power)
        strata = labels if labels is not None and labels.ndim == 1 else None
        self.history_: History = self._learn(objective, strata, rng)
        network.fit_thresholds(inputs.map(network, sample, network.width))

    def _learn(
        self, objective: Objective, strata: np.ndarray | None, rng: np.random.Generator
    ) -> History:
        groups = objective.inputs.data.groups
        ((training, validation),) = validation_splits(groups, self.validation_fraction, rng, strata)
        if len(training) < 2:
            raise ValueError("validation_fraction leaves fewer than two rows to train on")
        if isinstance(objective.similarity, Neighbours):
            drawn = rng.permutation(training)[: self.max_epochs * _SAMPLE_ROWS]
            novelty = objective.inputs.map(objective.network.novelty, drawn).cpu().numpy()
            novelty[objective.length_classes[drawn] > 0] = 0  # long rows cost too much to repeat
            training = favouring_unusual(drawn, novelty, rng)
        size = affordable_rows(objective.inputs.data, self.batch_size)
        held = epoch(validation, size, rng) if len(validation) else []

        def validate() -> float:
            with seeded(0, self._device):  # the same neighbours each time
                return float(torch.stack([objective(rows) for rows in held]).mean())

        return self._train(
            objective.network,
            objective,
            lambda: epoch(training, size, rng),
            validate if held else None,
            schedule=cosine,
            max_gradient_norm=1.0,
            description="Learning codes",
        )

    def _inputs(self, X: Any) -> ScaledRows:
        data = self.vocabulary_.apply(X) if self.vocabulary_ else X
        return self._scaled(data, self.scaling_)

    def embed(self, X: Any) -> np.ndarray:
        """float32 [N, bits] between -1 and 1: the numbers whose signs are the codes."""
        self._check_fitted()
        network = self.network_
        return self._inputs(X).map(network, width=network.width).tanh_().cpu().numpy()

    def encode(self, X: Any) -> np.ndarray:
        """Each row's code, packed as uint8 [N, bits / 8]."""
        self._check_fitted()
        network = self.network_

        def codes(batch: Any) -> torch.Tensor:
            return torch.from_numpy(pack(network(batch).cpu().numpy()))

        return self._inputs(X).map(codes, width=network.width).numpy()

    def score(self, X: Any, y: Any) -> float:
        """The mean average precision of rows of ``X`` as queries among those of its other series.

        One lone series is searched itself. Large data is thinned to evenly spaced rows.
        """
        self._check_fitted()
        data = self._rows(X)
        rows = np.arange(0, len(data), 1 + len(data) // _SAMPLE_ROWS)
        labels, groups = classes_of(X, y)[rows], data.groups[rows]
        groups = groups if len(np.unique(groups)) > 1 else rows
        codes, asked = self.encode(data[rows]), slice(None, None, 1 + len(rows) // _SCORED_QUERIES)
        others = groups[asked, None] != groups
        distances = np.where(others, hamming_distances(codes[asked], codes), 8 * codes.shape[1] + 1)
        return mean_average_precision(distances, others & similar_pairs(labels[asked], labels))

    def _rows(self, X: Any) -> Sequences:
        return X if isinstance(X, Sequences) else as_panel(X, self.scaling_.variables or None)
