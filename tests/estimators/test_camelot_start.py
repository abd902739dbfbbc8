import numpy as np
from scipy.special import expit
from sklearn.metrics import adjusted_rand_score

from pytsm.estimators.camelot.outcomes import Outcomes
from pytsm.estimators.camelot.start import starting_clusters

SPLIT = np.arange(600), np.arange(600, 1200)


def start(logits, physiology, y, count, tolerance):
    risks = np.stack([expit(-logits), expit(logits)], 1)
    rng = np.random.default_rng(0)
    outcomes = Outcomes(y, np.ones(1200), 2, *SPLIT, np.arange(1200))
    return starting_clusters(risks, physiology, outcomes, count, tolerance, rng)


def test_tolerance_buys_clusters_that_differ_at_equal_risk():
    rng = np.random.default_rng(0)
    logits, kind = rng.normal(0, 4, 1200), rng.integers(2, size=1200)
    physiology = rng.normal(size=(1200, 3)) + [4, 0, 0] * kind[:, None]
    y = rng.binomial(1, expit(logits))

    def purity(clusters):
        return np.mean([abs(2 * kind[clusters == c].mean() - 1) for c in clusters])

    assert purity(start(logits, physiology, y, 6, tolerance=0.0)) < 0.2
    assert purity(start(logits, physiology, y, 6, tolerance=0.05)) > 0.7


def test_groups_that_tell_the_outcome_win_over_larger_ones_that_do_not():
    rng = np.random.default_rng(0)
    group, distractor = rng.integers(2, size=(2, 1200))
    physiology = rng.normal(size=(1200, 2)) + np.stack([6 * group, 30 * distractor], 1)
    y = rng.binomial(1, 0.1 + 0.8 * group)
    rough_logits = 2 * group - 1 + rng.normal(0, 0.7, 1200)
    assert adjusted_rand_score(group, start(rough_logits, physiology, y, 2, 0.04)) > 0.95
