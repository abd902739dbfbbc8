"""The half of the Retriever that learns codes and computes them."""

from typing import Annotated, Literal

import numpy as np
import pandas as pd
import torch
from torch import nn

from pytsm.data import Panel, Visits, as_panel, match_labels
from pytsm.data.aliases import PerRow, SeriesData
from pytsm.data.sequences import Sequences
from pytsm.encoders import Encoder
from pytsm.encoders.base import OwnEncoder, width_of
from pytsm.encoders.choice import EncoderName, named_encoder
from pytsm.estimators.base import Estimator
from pytsm.estimators.options import Count, Fraction, Module, NonNegative, Positive, Rule, whole
from pytsm.estimators.retriever.network import CodeNetwork
from pytsm.estimators.retriever.objective import (
    Objective,
    affordable_rows,
    epoch,
    favouring_unusual,
    sensor_risk,
    similar_pairs,
)
from pytsm.estimators.retriever.sketches import (
    PanelSketch,
    SignalSketch,
    VisitSketch,
    sample_rows,
    suits_distances,
)
from pytsm.estimators.retriever.timeline import Timeline
from pytsm.features.batch import Batch
from pytsm.features.scaling import Scaling
from pytsm.features.vocabulary import Vocabulary
from pytsm.metrics.retrieval import hamming_distances, mean_average_precision
from pytsm.search import Metric
from pytsm.training.batching import validation_splits
from pytsm.training.inputs import ScaledRows
from pytsm.training.loop import History, cosine
from pytsm.training.seeding import seeded

Bits = Annotated[
    int, Rule("a multiple of 8 from 8 to 1024", lambda v: whole(v) and 0 < v <= 1024 and v % 8 == 0)
]

_SAMPLE_ROWS = 8192  # for the detail bits, the thresholds and the score
_SAMPLE_FEATURES = 1 << 24  # fewer rows for thousands of variables
_SIGNAL_FEATURES, _FEWEST_SEGMENTS = 64, 16  # of a row's signal, and of each variable's
_SCORED_QUERIES = 1024


def pack(values: np.ndarray) -> np.ndarray:
    """The signs of ``values`` [N, bits] as uint8 [N, bits / 8], lowest bit first as in FAISS."""
    return np.packbits(values > 0, axis=1, bitorder="little")


def classes_of(X: SeriesData, y: PerRow) -> np.ndarray:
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
    encoder: EncoderName | Literal["none"] | Module = "auto"
    metric: Metric | Literal["auto"] | None = "auto"
    hidden_size: Count = 64
    loss: Literal["root_rank", "triplet", "pairwise"] = "root_rank"
    rank_power: Positive = 0.3
    detail: Fraction | None = None
    jitter: NonNegative | None = None
    dropout: Fraction | None = None
    step_dropout: Fraction = 0.0
    max_epochs: Count | Literal["auto"] = "auto"  # type: ignore[assignment]
    batch_size: Count = 128
    learning_rate: Positive = 4e-3
    weight_decay: NonNegative = 0.01
    validation_fraction: Fraction = 0.0

    def _build(self) -> CodeNetwork:
        scaling, vocabulary = self.scaling_, self.vocabulary_
        sketch: Encoder
        if vocabulary:
            sketch = VisitSketch(scaling, len(vocabulary.codes))
        elif self.metric_:
            sketch = SignalSketch(len(scaling.variables), self.segments_)
        else:
            sketch = PanelSketch(scaling)
        sizes = self.bits, self.detail_bits_, self.dropout_, scaling.static_size
        return CodeNetwork(self._encoder(), sketch, *sizes, by_row=self.metric_ == "shape")

    def _encoder(self) -> Encoder | None:
        name = self.encoder
        if isinstance(name, nn.Module):
            return OwnEncoder(name, self.encoder_width_)
        if name == "none" or (name == "auto" and self.metric_):  # the sketch holds the signal
            return None
        settings = self.scaling_, self.vocabulary_, self.hidden_size, self.dropout_ / 2
        return named_encoder(name, *settings)

    def _fit(self, X: SeriesData, y: PerRow | None, rng: np.random.Generator) -> None:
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
        inputs, timeline = self._inputs(data).for_many_passes(), Timeline.of(data)
        risk = 0.0 if self.vocabulary_ else sensor_risk(timeline.groups, labels)
        self._choose_metric(inputs.data, labels, timeline.groups if risk >= 0.5 else None)
        self._choose_noise_and_detail(risk, labels)
        first_rows = np.arange(len(inputs))[:3]
        if isinstance(self.encoder, nn.Module):
            self.encoder_width_ = width_of(self.encoder, inputs.batch(first_rows))

        network = self._start()
        inputs.map(network.eval(), first_rows)  # gives an own encoder's lazy layers their weights
        if self.metric_ == "euclidean" and isinstance(inputs.data, Panel):
            values = inputs.data[sample_rows(inputs.data)].values
            network.sketch.fit_weights(torch.from_numpy(values))
        sample = rng.permutation(len(inputs))[:_SAMPLE_ROWS]
        affordable = max(_SAMPLE_FEATURES // network.sketch.width, self.bits)
        network.fit_sketch(inputs.map(network.features, sample[:affordable]))
        unlabelled = None if self.metric_ else timeline
        similarity = unlabelled if labels is None else labels
        noise = self.jitter_, self.step_dropout
        objective = Objective(network, inputs, similarity, *noise, self.loss, self.rank_power)
        strata = labels if labels is not None and labels.ndim == 1 else None
        self.history_: History = self._learn(objective, timeline.groups, strata, rng)
        network.fit_thresholds(inputs.map(network, sample, network.width))

    def _choose_metric(
        self, scaled: Sequences, labels: np.ndarray | None, series: np.ndarray | None
    ) -> None:
        """``series`` gives each row's series, if the rows are windows of only a few."""
        self.metric_: Metric | None = None if self.metric == "auto" else self.metric
        if not isinstance(scaled, Panel):
            if self.metric_ or self.jitter or self.step_dropout:
                raise ValueError("metric, jitter and step_dropout need a Panel, not Visits")
            return
        if self.metric == "auto" and labels is None and not (scaled.static_names and scaled.whole):
            rows = sample_rows(scaled)
            if suits_distances(scaled[rows], None if series is None else series[rows]):
                self.metric_ = "euclidean"
        if self.metric_:
            wanted = max(_SIGNAL_FEATURES // len(scaled.variables), _FEWEST_SEGMENTS)
            self.segments_: int = int(np.clip(np.median(scaled.lengths), 1, wanted))

    def _choose_noise_and_detail(self, risk: float, labels: np.ndarray | None) -> None:
        # Both kinds of noise at full strength would leave too little to learn from.
        jitter, dropout = 0.0 if self.vocabulary_ else 0.2 + 0.7 * risk, 0.5 * (1 - risk)
        detail = 0.5 if labels is None else 0.25
        if self.metric_ and labels is None:  # the signal itself is to be kept
            jitter, dropout, detail = 0.0, 0.0, 0.25
        self.jitter_: float = jitter if self.jitter is None else self.jitter
        self.dropout_: float = dropout if self.dropout is None else self.dropout
        self.detail_bits_: int = int((detail if self.detail is None else self.detail) * self.bits)

    def _learn(
        self,
        objective: Objective,
        groups: np.ndarray,
        strata: np.ndarray | None,
        rng: np.random.Generator,
    ) -> History:
        ((training, validation),) = validation_splits(groups, self.validation_fraction, rng, strata)
        if len(training) < 2:
            raise ValueError("validation_fraction leaves fewer than two rows to train on")
        # The joint encoder soon learns its training series by heart.
        usual_epochs = 4 if self.encoder == "joint" else 10
        epochs = usual_epochs if self.max_epochs == "auto" else self.max_epochs
        if not isinstance(objective.similarity, np.ndarray):
            drawn = rng.permutation(training)[: epochs * _SAMPLE_ROWS]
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
            max_epochs=epochs,
            schedule=cosine,
            max_gradient_norm=1.0,
            description="Learning codes",
        )

    def _inputs(self, X: SeriesData) -> ScaledRows:
        data = self.vocabulary_.apply(X) if self.vocabulary_ else X
        return self._scaled(data, self.scaling_)

    def embed(self, X: SeriesData) -> np.ndarray:
        """Gives the real numbers whose signs are the codes.

        Args:
            X: A Panel, Visits or an array.

        Returns:
            float32 [rows, bits], between -1 and 1.

        Example:
            >>> vectors = retriever.embed(windows)
        """
        self.check_fitted()
        network = self.network_
        return self._inputs(X).map(network, width=network.width).tanh_().cpu().numpy()

    def encode(self, X: SeriesData) -> np.ndarray:
        """Gives each row's binary code.

        Args:
            X: A Panel, Visits or an array.

        Returns:
            uint8 [rows, bits / 8], with eight bits in each byte.

        Example:
            >>> codes = retriever.encode(windows)
        """
        self.check_fitted()
        network = self.network_

        def codes(batch: Batch) -> torch.Tensor:
            return torch.from_numpy(pack(network(batch).cpu().numpy()))

        return self._inputs(X).map(codes, width=network.width).numpy()

    def score(self, X: SeriesData, y: PerRow) -> float:
        """The mean average precision of rows of ``X`` as queries among those of its other series.

        One lone series is searched itself. Large data is thinned to evenly spaced rows.

        Args:
            X: A Panel, Visits or an array.
            y: The rows' labels. Rows that share one are relevant to each other.

        Returns:
            A number from 0 to 1, where higher is better.

        Example:
            >>> retriever.score(new_stays, died)
        """
        self.check_fitted()
        data = self._rows(X)
        rows = np.arange(0, len(data), 1 + len(data) // _SAMPLE_ROWS)
        labels, groups = classes_of(X, y)[rows], data.groups[rows]
        groups = groups if len(np.unique(groups)) > 1 else rows
        codes, asked = self.encode(data[rows]), slice(None, None, 1 + len(rows) // _SCORED_QUERIES)
        others = groups[asked, None] != groups
        distances = np.where(others, hamming_distances(codes[asked], codes), 8 * codes.shape[1] + 1)
        return mean_average_precision(distances, others & similar_pairs(labels[asked], labels))

    def _rows(self, X: SeriesData) -> Sequences:
        return X if isinstance(X, Sequences) else as_panel(X, self.scaling_.variables or None)
