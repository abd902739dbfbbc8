"""The outcomes of the rows that a fit sees, and each cluster's probabilities from them."""

from dataclasses import dataclass

import numpy as np

_PREDICTOR_MEMBERS = 10  # how many members' worth the predictor counts for
_BLENDS = np.linspace(0, 0.3, 16)


@dataclass(frozen=True)
class Outcomes:
    """Of the rows of ``X``, followed by those of ``eval_set`` if there is one."""

    y: np.ndarray  # int64 [rows]: the place of each row's class
    weights: np.ndarray  # [rows], with a mean of about 1
    class_count: int
    training: np.ndarray  # positions of rows
    validation: np.ndarray
    own: np.ndarray  # the rows of X, whose outcomes give the clusters' probabilities

    @property
    def prior(self) -> np.ndarray:
        """[classes]: each class's share of ``X``. An absent one counts as one row."""
        totals = np.bincount(self.y[self.own], self.weights[self.own], self.class_count)
        totals[totals == 0] = 1
        return totals / totals.sum()

    def counts(self, clusters: np.ndarray, rows: np.ndarray, cluster_count: int) -> np.ndarray:
        """[clusters, classes]: the weight that these rows give each class in each cluster."""
        cells = clusters[rows] * self.class_count + self.y[rows]
        counts = np.bincount(cells, self.weights[rows], cluster_count * self.class_count)
        return counts.reshape(cluster_count, self.class_count)

    def loss(self, counts: np.ndarray, clusters: np.ndarray, rows: np.ndarray) -> float:
        """The cross-entropy of these rows, if each is predicted by its cluster's ``counts``."""
        chances = (counts / counts.sum(1, keepdims=True))[clusters[rows], self.y[rows]]
        return float(np.average(-np.log(chances), weights=self.weights[rows]))

    def rates(self, clusters: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """[clusters, classes]: the members' rates, which lean on ``predicted`` where they are few.

        Training sorts its own rows too well, so the rates are blended with the cohort's by the
        least amount that suits the validation rows to within chance.
        """
        prior = self.prior

        def plain_rates(rows: np.ndarray) -> np.ndarray:
            counts = self.counts(clusters, rows, len(predicted))
            counts = counts + _PREDICTOR_MEMBERS * predicted + 0.5  # no cluster is ever certain
            return counts / counts.sum(1, keepdims=True)

        blend = 0.0
        if len(self.validation):
            trained = plain_rates(self.training)
            candidates = ((1 - share) * trained + share * prior for share in _BLENDS)
            losses = np.array([self.loss(each, clusters, self.validation) for each in candidates])
            blend = _BLENDS[np.argmax(losses <= losses.min() + 1 / len(self.validation))]
        return (1 - blend) * plain_rates(self.own) + blend * prior
