"""CAMELOTClassifier: clusters of series that share an outcome and a physiology."""

import warnings
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional

from pytsm.data import as_panel, names
from pytsm.estimators.camelot.grid import Grid, GridInputs
from pytsm.estimators.camelot.maps import Maps, Method
from pytsm.estimators.camelot.rates import Split, outcome_counts, outcome_rates
from pytsm.estimators.camelot.start import (
    k_means,
    physiology,
    starting_clusters,
    trajectories,
)
from pytsm.estimators.classifying import Classifying
from pytsm.estimators.labelled import Examples
from pytsm.estimators.options import Count, Duration, Fraction, NonNegative, Positive, Rule, number
from pytsm.features.scaling import Scaling
from pytsm.metrics.classification import indicators
from pytsm.metrics.clustering import outcome_scores, separation_scores
from pytsm.modelfile import storable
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


@storable("CAMELOTClassifier")
class CAMELOTClassifier(Classifying):
    """Sorts series into clusters, and predicts the outcome from the cluster alone.

    Args:
        n_clusters: Clusters are numbered by rising risk: their mean place in ``classes_``.
        step: The width of the grid's bins, as a number or, for datetimes, a duration.
        n_steps: The grid's length. By default a usual series takes about 12 steps, and the grid
            holds the longest. If series differ in duration, its last bin then also takes in
            new series that last up to half as long again.
        encoder, hidden_size, num_layers, dropout, ridge: See ``pytsm.nn.CAMELOT``.
        start: ``"embedding"`` is the paper's k-means on the embeddings. ``"physiology"``
            weighs the predicted risk and the series themselves.
        risk_tolerance: The share of the predicted risk's variance that the start may give up for
            clusters that are more alike in physiology.
        outcome_weight, balance_weight, separation_weight: Of the paper's three losses.
        anchor_weight: Of a fourth, the cross-entropy to the starting clusters.
        max_epochs, patience: Hold for each of the three stages of training.
    """

    n_clusters: Count = 6
    step: Positive | Duration | None = None
    n_steps: Count | None = None
    encoder: Literal["lstm", "grud"] = "lstm"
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

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = False
        return tags

    def _build(self) -> nn.Module:
        return CAMELOT(
            len(self.scaling_.variables) + len(self.scaling_.static_names),
            self.grid_.length,
            self.n_clusters,
            len(self.classes_),
            width=self.hidden_size,
            encoder=self.encoder,
            num_layers=self.num_layers,
            dropout=self.dropout,
            ridge=self.ridge,
        )

    def _inputs(self, X: Any) -> GridInputs:
        self._check_fitted()
        return self.grid_.apply(self._scaled(X, self.scaling_))

    def _embeddings(self, inputs: GridInputs, rows: np.ndarray | None = None) -> Tensor:
        def embed(batch: Any) -> Tensor:
            return self.network_.attend(batch.x, batch.lengths).pooled

        return inputs.map(embed, rows, 8 * self.network_.clusters.shape[1])

    @torch.no_grad()
    def _cluster_logits(self, inputs: GridInputs) -> Tensor:
        return self.network_.identifier(self._embeddings(inputs)).cpu().double()

    def _clusters(self, inputs: GridInputs) -> np.ndarray:
        return self._cluster_logits(inputs).argmax(1).numpy()

    def _learn(self, examples: Examples, held: Examples | None, rng: np.random.Generator) -> None:
        if held is not None or examples.weights is not None:
            raise ValueError("CAMELOTClassifier takes no weights and no eval_set")
        panel = as_panel(examples.data)
        self.scaling_: Scaling = self._fit_scaling(panel)
        self.grid_: Grid = Grid.fit(panel, self.step, self.n_steps)
        targets = torch.tensor(examples.targets, device=self._device)
        if self.multilabel_:
            raise ValueError("y must be one column of classes; join several labels into one")
        if len(panel) < self.n_clusters:
            raise ValueError(f"n_clusters={self.n_clusters} is more than X's {len(panel)} series")
        inputs = self._inputs(panel)
        split = self._splits(examples, rng)[0]
        self.history_: list[History] = []
        self._fit_stages(self._start(), inputs, targets, split, rng)
        self._describe_clusters(inputs, targets.cpu().numpy(), split)

    def _fit_stages(
        self,
        network: CAMELOT,
        inputs: GridInputs,
        targets: Tensor,
        split: Split,
        rng: np.random.Generator,
    ) -> None:
        training, validation = split
        prior = targets.bincount() / len(targets)

        def stage(
            name: str, trained: nn.Module, loss: Callable[[Tensor, Any], Tensor], rate: float = 1.0
        ) -> None:
            def batch_loss(rows: np.ndarray) -> Tensor:
                batch = inputs.batch(rows)
                return loss(network.attend(batch.x, batch.lengths).pooled, torch.from_numpy(rows))

            def validate() -> float:
                return float(loss(self._embeddings(inputs, validation), validation))

            history = self._train(
                network,
                batch_loss,
                lambda: inputs.shuffled(training, self.batch_size, rng),
                validate if len(validation) else None,
                groups=[Group(trained.parameters(), rate * self.learning_rate, self.weight_decay)],
                max_gradient_norm=1.0,
                averaging=0.2,
                description=name,
            )
            self.history_.append(history)

        def risk_loss(embedding: Tensor, rows: Any) -> Tensor:
            return functional.cross_entropy(network.predictor(embedding), targets[rows])

        def start_loss(embedding: Tensor, rows: Any) -> Tensor:
            anchor = functional.cross_entropy(network.identifier(embedding), start[rows])
            return anchor + risk_loss(embedding, rows)

        def joint_loss(embedding: Tensor, rows: Any) -> Tensor:
            logits = network.identifier(embedding)
            outcome = cluster_outcome_loss(logits, network.cluster_outcomes(), targets[rows], prior)
            return (
                self.outcome_weight * outcome
                + self.balance_weight * cluster_balance_loss(logits)
                + self.separation_weight * cluster_separation_loss(network.clusters)
                + self.anchor_weight * functional.cross_entropy(logits, start[rows])
            )

        network.predictor.bias.data.copy_(prior.log())
        stage("Outcome", network, risk_loss)
        start = self._starting_clusters(inputs, targets, split, rng)
        # An embedding that was trained on the outcome alone has yet to learn the physiology.
        stage("Clusters", network if self.start == "physiology" else network.identifier, start_loss)
        members = functional.one_hot(start, self.n_clusters).float()
        centers = functional.normalize(members, p=1, dim=0).T @ self._embeddings(inputs)
        network.clusters.data.copy_(centers)
        stage("Together", network, joint_loss, rate=0.25)

    @torch.no_grad()
    def _starting_clusters(
        self,
        inputs: GridInputs,
        targets: Tensor,
        split: Split,
        rng: np.random.Generator,
    ) -> Tensor:
        embeddings = self._embeddings(inputs)
        if self.start == "embedding":
            clusters = k_means(embeddings.cpu().numpy(), self.n_clusters, rng)
        else:
            risks = (self.network_.predictor(embeddings) - targets.bincount().log()).softmax(1)
            clusters = starting_clusters(
                risks.cpu().double().numpy(),
                physiology(inputs, rng),
                targets.cpu().numpy(),
                split,
                self.n_clusters,
                self.risk_tolerance,
                rng,
            )
        return torch.from_numpy(distributed.gathered(clusters)[0]).to(targets)

    @torch.no_grad()
    def _describe_clusters(self, inputs: GridInputs, y: np.ndarray, split: Split) -> None:
        """Counts each cluster's outcomes, and numbers the clusters by risk, empty ones last."""
        network = self.network_
        predicted = network.cluster_outcomes().cpu().double().softmax(1).numpy()
        clusters = self._clusters(inputs)
        counts = outcome_counts(clusters, y, predicted.shape)
        sizes, rates = counts.sum(1), outcome_rates(clusters, y, predicted, split)
        order = np.lexsort([rates @ np.arange(len(self.classes_)), sizes == 0])
        for parameter in (network.clusters, *network.identifier[-1].parameters()):
            parameter.copy_(parameter[order])
        self.cluster_counts_: np.ndarray = counts[order]
        self.cluster_proba_: np.ndarray = rates[order]
        self.empty_clusters_: np.ndarray = np.flatnonzero(sizes[order] == 0)
        if len(self.empty_clusters_):
            warnings.warn(
                f"{len(self.empty_clusters_)} of the {self.n_clusters} clusters ended empty "
                f"({names.preview(self.empty_clusters_)}); n_clusters can be lowered",
                stacklevel=2,
            )

    def predict_cluster(self, X: Any) -> np.ndarray:
        """Each row's cluster, [N]."""
        return self._clusters(self._inputs(X))

    def predict_cluster_proba(self, X: Any) -> np.ndarray:
        """The probability that each row belongs to each cluster, [N, n_clusters]."""
        return self._cluster_logits(self._inputs(X)).softmax(1).numpy()

    def predict_proba(self, X: Any) -> np.ndarray:
        """The outcome probabilities of each row's cluster, [N, classes], as in ``classes_``."""
        clusters = self.predict_cluster(X)
        return self.cluster_proba_[clusters]

    def embed(self, X: Any) -> np.ndarray:
        """The vectors from which the clusters are chosen, [N, hidden_size]."""
        return self._embeddings(self._inputs(X)).cpu().numpy()

    def cluster_summary(self) -> pd.DataFrame:
        """Each ``cluster``'s ``size`` and ``share`` in training, and ``p_CLASS`` for each class."""
        self._check_fitted()
        sizes = self.cluster_counts_.sum(1)
        table = {"cluster": np.arange(len(sizes)), "size": sizes, "share": sizes / sizes.sum()}
        outcomes = zip(self.classes_, self.cluster_proba_.T, strict=True)
        return pd.DataFrame(table | {f"p_{label}": rates for label, rates in outcomes})

    def _maps(self, X: Any, method: Method) -> Maps:
        inputs = self._inputs(X)
        clusters = self._clusters(inputs)
        return Maps(self.network_, self.scaling_, self.grid_, inputs, clusters, method)

    def explain(self, X: Any, method: Method = "gradients") -> pd.DataFrame:
        """Why each row is in its cluster: row, id, cluster, time, variable, value, importance.

        ``time`` is a bin's start, since the row's first time. With ``"gradients"``, ``importance``
        is how far the value draws the row to its cluster, in logits, against the training median.
        ``"attention"`` gives the paper's map, which does not measure an effect.
        """
        return self._maps(X, method).of_rows()

    def cluster_maps(self, X: Any, method: Method = "gradients") -> pd.DataFrame:
        """:meth:`explain`, averaged over the members that each cluster has in ``X``."""
        return self._maps(X, method).of_clusters()

    def cluster_scores(self, X: Any, y: Any) -> dict[str, float]:
        """The paper's metrics; see ``pytsm.metrics.outcome_scores`` and ``separation_scores``.

        Separation is that of the scaled series on the grid, so other methods can be compared.
        """
        inputs = self._inputs(X)
        places = indicators(self.targets_for(X, y), self.classes_).argmax(1)
        clusters, counts = self._clusters(inputs), self.cluster_counts_.sum(0)
        series = inputs.map(lambda batch: trajectories(inputs, batch).cpu()).numpy()
        return {
            **outcome_scores(
                places, self.cluster_proba_[clusters], clusters, counts / counts.sum()
            ),
            **separation_scores(series, clusters),
        }
