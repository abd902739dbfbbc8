"""CAMELOTClassifier: clusters of series that share an outcome and a physiology."""

import numpy as np
import pandas as pd
import torch
from sklearn.utils import Tags

from pytsm.data.aliases import PerRow, SeriesData
from pytsm.estimators.camelot.learner import ClusterLearner
from pytsm.estimators.camelot.maps import Maps, Method
from pytsm.estimators.camelot.start import trajectories
from pytsm.metrics.classification import indicators
from pytsm.metrics.clustering import outcome_scores, separation_scores
from pytsm.modelfile import storable
from pytsm.tasks.base import place_of


@storable("CAMELOTClassifier")
class CAMELOTClassifier(ClusterLearner):
    """Sorts series into clusters, and predicts the outcome from the cluster alone.

    Args:
        n_clusters: How many clusters to find. They are numbered by rising risk.
        step: The width of the grid's bins, as a number or, for datetimes, a duration.
        n_steps: The number of bins. By default a usual series takes about 12, and the grid holds
            the longest.
        encoder: What reads the bins: ``"lstm"``, as in the paper, or any encoder that
            :class:`Classifier` takes, your own module included.
        hidden_size: The width of the encoder and of the embedding.
        num_layers: The depth of the LSTM or of GRU-D.
        dropout: On what enters the LSTM or GRU-D, and on what any other encoder gives.
        ridge: The penalty in the attention's regression.
        start: How the starting clusters are found. ``"physiology"`` weighs the predicted risk and
            the series themselves. ``"embedding"`` is the paper's k-means on the embeddings.
        risk_tolerance: The share of the predicted risk's variance that the start may give up for
            clusters that are more alike in physiology.
        outcome_weight, balance_weight, separation_weight: The weights of the paper's three losses.
        anchor_weight: The weight of a fourth loss, which keeps rows in their starting clusters.
        max_epochs, patience: These hold for each of the three stages of training.
        class_weight: ``"balanced"``, or a dictionary from classes to weights. The probabilities
            then no longer estimate real rates.
        warm_start: A further ``fit`` keeps the grid, and goes on from the present clusters.

    Example:
        >>> model = pytsm.CAMELOTClassifier(n_clusters=4).fit(panel, died)
        >>> model.cluster_summary()
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = False
        return tags

    def predict_cluster(self, X: SeriesData) -> np.ndarray:
        """Each row's cluster, [N]."""
        return self._clusters(self._inputs(X))

    def predict_cluster_proba(self, X: SeriesData) -> np.ndarray:
        """The probability that each row belongs to each cluster, [N, n_clusters]."""
        return self._cluster_logits(self._inputs(X)).softmax(1).numpy()

    def predict_proba(self, X: SeriesData) -> np.ndarray:
        """The outcome probabilities of each row's cluster, [N, classes], as in ``classes_``."""
        clusters = self.predict_cluster(X)
        return self.cluster_proba_[clusters]

    def embed(self, X: SeriesData) -> np.ndarray:
        """The vectors from which the clusters are chosen, [N, hidden_size]."""
        return self._embeddings(self._inputs(X)).cpu().numpy()

    def cluster_summary(self) -> pd.DataFrame:
        """Each ``cluster``'s ``size`` and ``share`` in training, and ``p_CLASS`` for each class."""
        self.check_fitted()
        sizes = self.cluster_counts_.sum(1)
        table = {"cluster": np.arange(len(sizes)), "size": sizes, "share": sizes / sizes.sum()}
        outcomes = zip(self.classes_, self.cluster_proba_.T, strict=True)
        return pd.DataFrame(table | {f"p_{label}": rates for label, rates in outcomes})

    def _maps(self, X: SeriesData, method: Method, target: object = None) -> Maps:
        inputs, rates = self._inputs(X), None
        if target is not None:
            rates = torch.tensor(self.cluster_proba_[:, place_of(target, self.classes_)])
        return Maps(self.network_, self.scaling_, inputs, self._clusters(inputs), method, rates)

    def explain(
        self, X: SeriesData, method: Method = "gradients", target: object = None
    ) -> pd.DataFrame:
        """Which values drew each row to its cluster, or raised its risk.

        Args:
            X: Rows like those that ``fit`` took.
            method: ``"gradients"`` measures each value's effect, compared with the training median.
                ``"attention"`` gives the paper's map, which does not measure an effect.
            target: A class, to explain its log-odds in place of the choice of cluster.

        Returns:
            A table of ``row``, ``id``, ``cluster``, ``time``, ``variable``, ``value`` and
            ``importance``, and ``target`` if one was given. It has a line for each variable in each
            bin. ``time`` is the bin's start, counted from the row's first time.

        Example:
            >>> model.explain(panel[0], target=1).nlargest(5, "importance")
        """
        table = self._maps(X, method, target).of_rows()
        if target is None:
            return table
        return table.assign(target=self.classes_[place_of(target, self.classes_)])

    def cluster_maps(self, X: SeriesData, method: Method = "gradients") -> pd.DataFrame:
        """What defines each cluster: :meth:`explain`, averaged over its members.

        Args:
            X: The rows to average over. A cluster without members among them is left out.
            method: As for :meth:`explain`.

        Returns:
            A table of ``cluster``, ``time``, ``variable``, ``value`` and ``importance``.
        """
        return self._maps(X, method).of_clusters()

    def cluster_scores(self, X: SeriesData, y: PerRow) -> dict[str, float]:
        """The paper's metrics; see ``pytsm.metrics.outcome_scores`` and ``separation_scores``.

        Separation is that of the scaled series on the grid, so other methods can be compared.
        """
        inputs = self._inputs(X)
        places = indicators(self.targets_for(X, y), self.classes_).argmax(1)
        clusters = self._clusters(inputs)
        series = inputs.map(lambda batch: trajectories(inputs, batch).cpu()).numpy()
        return {
            **outcome_scores(places, self.cluster_proba_[clusters], clusters, self.class_prior_),
            **separation_scores(series, clusters),
        }
