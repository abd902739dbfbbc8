"""The clusters from which CAMELOT starts: alike in outcome, and as alike in physiology as can be.

Bands of predicted risk know little of physiology, and clusters of the raw series little of
the outcome. The start is a compromise between the two, unless the series hold natural groups that
tell the outcome about as well.
"""

import warnings
from functools import partial

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from threadpoolctl import threadpool_limits
from torch import Tensor

from pytsm.estimators.camelot.outcomes import Outcomes
from pytsm.estimators.camelot.rows import GridRows
from pytsm.features.batch import Batch
from pytsm.ops.filling import fill_forward

_COMPONENTS = 80
_SAMPLE_ROWS, _SAMPLE_CELLS = 4096, 1 << 25  # what the principal components are found from
_PHYSIOLOGY_WEIGHTS = 2.0 ** -np.arange(-1, 5.5, 0.5)  # beside the outcome's 1, heaviest first
_MIXTURE_STARTS = 6
_CHANCE = 4.0  # the validation log-likelihood by which natural groups may trail, in nats


def trajectories(inputs: GridRows, batch: Batch) -> Tensor:
    """The time-varying variables over the whole grid, filled forward, as [B, steps * variables]."""
    x = inputs.padded(batch.x[..., : len(inputs.data.variables)])
    return fill_forward(x).nan_to_num().flatten(1)


def physiology(parts: list[GridRows], rng: np.random.Generator) -> np.ndarray:
    """The trajectories of all the parts' rows, along the principal components of the first's."""
    inputs = parts[0]
    cells = inputs.grid.length * len(inputs.data.variables)
    count = min(_SAMPLE_ROWS, max(256, _SAMPLE_CELLS // cells))
    sample = inputs.map(partial(trajectories, inputs), rng.permutation(len(inputs))[:count])
    # With few rows to a component, any partition of them would look well separated.
    axes = torch.pca_lowrank(sample, min(_COMPONENTS, cells, 1 + len(sample) // 10))[2]
    points = [part.map(lambda batch: trajectories(inputs, batch) @ axes) for part in parts]
    return torch.cat(points).double().cpu().numpy()


def k_means(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Each point's cluster. Too few distinct points leave clusters empty."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return KMeans(count, n_init=3, random_state=rng.integers(2**31)).fit_predict(points)


def starting_clusters(
    risks: np.ndarray,
    physiology: np.ndarray,
    outcomes: Outcomes,
    count: int,
    tolerance: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Each row's cluster, from its class-balanced probabilities [N,C] and its physiology [N,P].

    ``tolerance`` is the share of the variance of ``risks`` that the compromise may leave
    unexplained beyond what plain bands of risk do.
    """
    # A probability's square root is about equally uncertain whether it is small or large.
    risks, physiology = _unit_variance(np.sqrt(risks)), _unit_variance(physiology)
    validation = outcomes.validation if len(outcomes.validation) else outcomes.training

    def large_enough(clusters: np.ndarray) -> bool:
        return np.bincount(clusters, minlength=count).min() >= min(0.04, 0.25 / count) * len(risks)

    def unexplained(clusters: np.ndarray) -> float:
        members = (risks[clusters == cluster] for cluster in np.unique(clusters))
        return sum(len(rows) * rows.var(0).sum() for rows in members) / len(risks)

    def validation_loss(clusters: np.ndarray) -> float:
        counts = outcomes.counts(clusters, outcomes.training, count) + 2 * outcomes.prior
        return outcomes.loss(counts, clusters, validation)

    bands = k_means(risks, count, rng)
    limit = unexplained(bands) + tolerance
    mixed = (
        k_means(np.hstack([risks, weight**0.5 * physiology]), count, rng)
        for weight in _PHYSIOLOGY_WEIGHTS
    )
    compromise = next((c for c in mixed if unexplained(c) <= limit and large_enough(c)), bands)
    # NumPy and SciPy have a pool of threads each, and on these small products the two fight.
    with threadpool_limits(1, "blas"):
        natural = filter(large_enough, _natural_groups(physiology, compromise, count, rng))
    worst = validation_loss(compromise) + _CHANCE / len(validation)
    return next((groups for groups in natural if validation_loss(groups) <= worst), compromise)


def _natural_groups(
    points: np.ndarray, hint: np.ndarray, count: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """The best mixture of Gaussians from fresh starts and that from ``hint``, likelier first.

    They share one covariance, so that what varies within every group does not decide the groups.
    """

    def mixture(**start: object) -> GaussianMixture:
        seed = rng.integers(2**31)
        model = GaussianMixture(count, covariance_type="tied", random_state=seed, **start)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return model.set_params(max_iter=30, reg_covar=1e-5).fit(points)

    found = [mixture(n_init=_MIXTURE_STARTS)]
    sizes = np.bincount(hint, minlength=count)
    if sizes.all():
        means = np.stack([points[hint == cluster].mean(0) for cluster in range(count)])
        within = points - means[hint]
        precision = np.linalg.inv(within.T @ within / len(hint) + 1e-5 * np.eye(points.shape[1]))
        start = {"weights_init": sizes / len(hint), "precisions_init": precision}
        found.append(mixture(means_init=means, **start))
    return [model.predict(points) for model in sorted(found, key=lambda m: -m.lower_bound_)]


def _unit_variance(points: np.ndarray) -> np.ndarray:
    return (points - points.mean(0)) / (np.sqrt(points.var(0).sum()) or 1.0)
