"""The half of CAMELOTClassifier that learns the clusters."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pytsm.data import as_panel, names
from pytsm.data.aliases import SeriesData
from pytsm.encoders import Encoder
from pytsm.encoders.base import OwnEncoder, width_of
from pytsm.encoders.choice import EncoderName, named_encoder
from pytsm.estimators.camelot.encoders import BinStates, StatisticsEncoder, as_encoders_expect
from pytsm.estimators.camelot.grid import Grid
from pytsm.estimators.camelot.outcomes import Outcomes
from pytsm.estimators.camelot.rows import GridRows
from pytsm.estimators.camelot.start import k_means, physiology, starting_clusters
from pytsm.estimators.classifying import Classifying
from pytsm.estimators.labelled import Examples
from pytsm.estimators.options import (
    Count,
    Duration,
    Fraction,
    Module,
    NonNegative,
    Positive,
    Rule,
    number,
)
from pytsm.features.batch import Batch
from pytsm.features.scaling import Scaling
from pytsm.nn.camelot import CAMELOT
from pytsm.nn.camelot_losses import (
    cluster_balance_loss,
    cluster_outcome_loss,
    cluster_separation_loss,
)
from pytsm.ops.least_squares import MIN_RIDGE
from pytsm.training import distributed
from pytsm.training.adam import Group
from pytsm.training.loop import History

Ridge = Annotated[float, Rule(f"a number from {MIN_RIDGE}", lambda v: number(v) and v >= MIN_RIDGE)]
StageLoss = Callable[[Tensor, Tensor], Tensor]  # from some rows' embeddings and their positions

_LOSS_WEIGHTS = "outcome_weight", "balance_weight", "separation_weight", "anchor_weight"
# Neighbouring rows of one series say nearly the same, so an epoch draws only some of those that
# have prediction times: this many for each series, but never fewer than so many in all.
_ROWS_A_SERIES, _FEWEST_DRAWN = 4, 8192


class ClusterLearner(Classifying):
    """:class:`CAMELOTClassifier` describes the options."""

    n_clusters: Count = 6
    step: Positive | Duration | None = None
    n_steps: Count | None = None
    encoder: Literal["lstm"] | EncoderName | Module = "lstm"
    hidden_size: Count = 32
    num_layers: Count = 2
    dropout: Fraction = 0.35
    ridge: Ridge = 0.1
    start: Literal["physiology", "embedding"] = "physiology"
    risk_tolerance: Fraction = 0.03
    outcome_weight: NonNegative = 1.0
    balance_weight: NonNegative = 0.01
    separation_weight: NonNegative = 0.001
    anchor_weight: NonNegative = 0.3
    learning_rate: Positive = 8e-3
    weight_decay: NonNegative = 0.2
    patience: Count | Literal["auto"] | None = "auto"

    def _build(self) -> CAMELOT:
        scaling = self.scaling_
        return CAMELOT(
            len(scaling.variables) + len(scaling.static_names) + scaling.wait_size,
            self.grid_.length,
            self.n_clusters,
            len(self.classes_),
            width=self.hidden_size,
            encoder=self._bin_encoder(),
            num_layers=self.num_layers,
            dropout=self.dropout,
            ridge=self.ridge,
        )

    def _bin_encoder(self) -> str | nn.Module:
        """The ``encoder`` of ``pytsm.nn.CAMELOT``, which has an LSTM and GRU-D of its own."""
        scaling = self.scaling_
        encoder: Encoder | None
        if isinstance(self.encoder, nn.Module):
            encoder = OwnEncoder(self.encoder, self.encoder_width_)
        elif self.encoder == "lstm":
            return "lstm"
        elif self.encoder in ("auto", "grud"):
            return "grud"
        else:
            in_bins = replace(scaling, duration=self.grid_.length)
            encoder = named_encoder(self.encoder, in_bins, None, self.hidden_size, stepwise=True)
        encoder = StatisticsEncoder(len(scaling.variables)) if encoder is None else encoder
        return BinStates(encoder, scaling, self.hidden_size, self.dropout)

    def _inputs(self, X: SeriesData) -> GridRows:
        self.check_fitted()
        return GridRows.on(self.grid_, self._scaled(X, self.scaling_))

    def _embed(self, batch: Batch) -> Tensor:
        return self.network_.attend(batch.x, batch.lengths, batch=batch).pooled

    def _embeddings(self, inputs: GridRows, rows: np.ndarray | None = None) -> Tensor:
        return inputs.map(self._embed, rows, 8 * self.network_.clusters.shape[1])

    @torch.no_grad()
    def _cluster_logits(self, inputs: GridRows) -> Tensor:
        return self.network_.identifier(self._embeddings(inputs)).cpu().double()

    def _clusters(self, inputs: GridRows) -> np.ndarray:
        return self._cluster_logits(inputs).argmax(1).numpy()

    def _learn(self, examples: Examples, held: Examples | None, rng: np.random.Generator) -> None:
        if self.multilabel_:
            raise ValueError("y must be one column of classes; join several labels into one")
        examples = _with_weight(examples)
        if len(examples.data) < self.n_clusters:
            raise ValueError(
                f"n_clusters={self.n_clusters} is more than X's {len(examples.data)} series"
            )
        is_warm = hasattr(self, "network_")
        if is_warm:
            self._resume("dropout", *_LOSS_WEIGHTS)
        parts = [self._inputs(examples.data) if is_warm else self._begin(examples)]
        if held is not None:
            held = _with_weight(held)
            parts.append(self._inputs(held.data))
        parts = [inputs.for_many_passes() for inputs in parts]
        outcomes = self._outcomes(examples, held, rng)
        self.history_: list[History] = []
        self._fit_stages(parts, outcomes, is_warm, rng)
        self._describe_clusters(parts, outcomes)

    def _begin(self, examples: Examples) -> GridRows:
        """Learns the scaling and the grid, and builds a new network."""
        panel = as_panel(examples.data)
        self.scaling_: Scaling = self._fit_scaling(panel)
        self.grid_: Grid = Grid.fit(panel, self.step, self.n_steps)
        unchecked = replace(self.scaling_, profile=None)  # this is the training data itself
        inputs = GridRows.on(self.grid_, self._scaled(panel, unchecked))
        if not isinstance(self.encoder, nn.Module):
            self._start()
            return inputs
        few = np.arange(len(inputs))[:3]
        batch = inputs.batch(few)
        self.encoder_width_: int = width_of(
            self.encoder, as_encoders_expect(batch, batch.x, self.scaling_)
        )
        self._start().eval()
        self._embeddings(inputs, few)  # a first call gives lazy layers their weights
        return inputs

    def _outcomes(
        self, examples: Examples, held: Examples | None, rng: np.random.Generator
    ) -> Outcomes:
        parts = [examples] if held is None else [examples, held]
        y = np.concatenate([part.targets for part in parts])
        weights = np.concatenate(
            [np.ones(len(part.data)) if part.weights is None else part.weights for part in parts]
        )
        own = np.arange(len(examples.data))
        if held is None:
            training, validation = self._splits(examples, rng)[0]
        else:
            training, validation = own, np.arange(len(own), len(y))
        return Outcomes(y, weights, len(self.classes_), training, validation, own)

    def _all_embeddings(self, parts: list[GridRows]) -> Tensor:
        return torch.cat([self._embeddings(inputs) for inputs in parts])

    def _fit_stages(
        self, parts: list[GridRows], outcomes: Outcomes, is_warm: bool, rng: np.random.Generator
    ) -> None:
        """``parts`` holds the rows of ``X``, and those of ``eval_set`` if there is one."""
        network, device = self.network_.eval(), self._device
        targets = torch.tensor(outcomes.y, device=device)
        prior = torch.tensor(outcomes.prior, dtype=torch.float32, device=device)
        weights = None
        if np.any(outcomes.weights != 1):
            weights = torch.tensor(outcomes.weights, dtype=torch.float32, device=device)

        def cross_entropy(logits: Tensor, classes: Tensor, rows: Tensor) -> Tensor:
            if weights is None:
                return functional.cross_entropy(logits, classes[rows])
            losses = functional.cross_entropy(logits, classes[rows], reduction="none")
            return losses @ weights[rows] / len(rows)

        def risk_loss(embedding: Tensor, rows: Tensor) -> Tensor:
            return cross_entropy(network.predictor(embedding), targets, rows)

        def start_loss(embedding: Tensor, rows: Tensor) -> Tensor:
            anchor = cross_entropy(network.identifier(embedding), start, rows)
            return anchor + risk_loss(embedding, rows)

        def joint_loss(embedding: Tensor, rows: Tensor) -> Tensor:
            logits = network.identifier(embedding)
            outcome = cluster_outcome_loss(
                logits,
                network.cluster_outcomes(),
                targets[rows],
                prior,
                None if weights is None else weights[rows],
            )
            return (
                self.outcome_weight * outcome
                + self.balance_weight * cluster_balance_loss(logits)
                + self.separation_weight * cluster_separation_loss(network.clusters)
                + self.anchor_weight * cross_entropy(logits, start, rows)
            )

        def stage(name: str, trained: nn.Module, loss: StageLoss, rate: float = 1.0) -> None:
            group = Group(trained.parameters(), rate * self.learning_rate, self.weight_decay)
            self.history_.append(self._fit_stage(name, group, loss, parts, outcomes, rng))

        if is_warm:
            clusters = np.concatenate([self._clusters(inputs) for inputs in parts])
        else:
            network.predictor.bias.data.copy_(prior.log())
            stage("Outcome", network, risk_loss)
            clusters = self._starting_clusters(parts, outcomes, prior, rng)
        start = torch.from_numpy(distributed.gathered(clusters)[0]).to(targets)
        # An embedding that was trained on the outcome alone has yet to learn the physiology.
        stage("Clusters", network if self.start == "physiology" else network.identifier, start_loss)
        members = functional.one_hot(start[: len(parts[0])], self.n_clusters).float()
        centers = functional.normalize(members, p=1, dim=0).T @ self._embeddings(parts[0])
        network.clusters.data.copy_(centers)
        stage("Together", network, joint_loss, rate=0.25)

    def _fit_stage(
        self,
        name: str,
        group: Group,
        loss: StageLoss,
        parts: list[GridRows],
        outcomes: Outcomes,
        rng: np.random.Generator,
    ) -> History:
        inputs, held_inputs = parts[0], parts[-1]
        first_held = len(outcomes.y) - len(held_inputs)  # the position of held_inputs' first row
        held = _drawn(held_inputs, outcomes.validation - first_held, rng)
        held_positions = torch.as_tensor(held + first_held, device=self._device)

        def batch_loss(rows: np.ndarray) -> Tensor:
            batch = inputs.batch(rows)
            return loss(self._embed(batch), batch.rows)

        def validate() -> float:
            return float(loss(self._embeddings(held_inputs, held), held_positions))

        return self._train(
            self.network_,
            batch_loss,
            lambda: inputs.shuffled(_drawn(inputs, outcomes.training, rng), self.batch_size, rng),
            validate if len(held) else None,
            groups=[group],
            max_gradient_norm=1.0,
            averaging=0.2,
            description=name,
        )

    @torch.no_grad()
    def _starting_clusters(
        self, parts: list[GridRows], outcomes: Outcomes, prior: Tensor, rng: np.random.Generator
    ) -> np.ndarray:
        embeddings = self._all_embeddings(parts)
        if self.start == "embedding":
            return k_means(embeddings.cpu().numpy(), self.n_clusters, rng)
        risks = (self.network_.predictor(embeddings) - prior.log()).softmax(1)
        return starting_clusters(
            risks.cpu().double().numpy(),
            physiology(parts, rng),
            outcomes,
            self.n_clusters,
            self.risk_tolerance,
            rng,
        )

    @torch.no_grad()
    def _describe_clusters(self, parts: list[GridRows], outcomes: Outcomes) -> None:
        """Counts each cluster's outcomes, and numbers the clusters by risk, empty ones last."""
        network = self.network_
        predicted = network.cluster_outcomes().cpu().double().softmax(1).numpy()
        clusters = np.concatenate([self._clusters(inputs) for inputs in parts])
        unweighted = replace(outcomes, weights=np.ones(len(clusters)))
        counts = unweighted.counts(clusters, outcomes.own, self.n_clusters).astype(np.int64)
        sizes, rates = counts.sum(1), outcomes.rates(clusters, predicted)
        order = np.lexsort([rates @ np.arange(len(self.classes_)), sizes == 0])
        for parameter in (network.clusters, *network.identifier[-1].parameters()):
            parameter.copy_(parameter[order])
        self.class_prior_: np.ndarray = outcomes.prior
        self.cluster_counts_: np.ndarray = counts[order]
        self.cluster_proba_: np.ndarray = rates[order]
        self.empty_clusters_: np.ndarray = np.flatnonzero(sizes[order] == 0)
        if len(self.empty_clusters_):
            warnings.warn(
                f"{len(self.empty_clusters_)} of the {self.n_clusters} clusters ended empty "
                f"({names.preview(self.empty_clusters_)}); n_clusters can be lowered",
                stacklevel=2,
            )


def _with_weight(examples: Examples) -> Examples:
    """The rows whose weight is above 0. The others must not shape the grid or the clusters."""
    if examples.weights is None or examples.weights.all():
        return examples
    kept = examples.weights > 0
    weights = examples.weights[kept] / examples.weights[kept].mean()
    return Examples(examples.data[kept], examples.targets[kept], weights, examples.groups[kept])


def _drawn(inputs: GridRows, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Those of ``rows`` that one epoch reads."""
    if inputs.data.prediction_times is None:
        return rows
    count = max(_ROWS_A_SERIES * len(np.unique(inputs.data.groups[rows])), _FEWEST_DRAWN)
    return rows if len(rows) <= count else rng.choice(rows, count, replace=False)
