import numpy as np

from pytsm.estimators.camelot.outcomes import Outcomes

CLUSTERS = np.arange(4000) % 2
SPLIT = np.arange(3000), np.arange(3000, 4000)
EVEN = np.full((3, 2), 0.5)


def outcome_rates(clusters, y, predicted):
    return Outcomes(y, np.ones(4000), 2, *SPLIT, np.arange(4000)).rates(clusters, predicted)


def outcomes():
    return np.random.default_rng(0).binomial(1, 0.1 + 0.8 * CLUSTERS)


def test_honest_clusters_keep_their_rates_and_an_empty_one_takes_the_predictors():
    y = outcomes()
    want = [y[CLUSTERS == 0].mean(), y[CLUSTERS == 1].mean(), 0.5]
    np.testing.assert_allclose(outcome_rates(CLUSTERS, y, EVEN)[:, 1], want, atol=0.003)


def test_clusters_that_memorised_their_training_rows_are_not_believed():
    y = outcomes()
    memorised = np.concatenate([y[:3000], CLUSTERS[3000:]])
    rates = outcome_rates(memorised, y, EVEN)
    np.testing.assert_allclose(rates[:2, 1], [0.1, 0.9], atol=0.03)


def test_a_cluster_without_events_is_not_called_free_of_risk():
    certain = np.array([[1.0, 0.0], [0.0, 1.0]])
    assert outcome_rates(CLUSTERS, CLUSTERS, certain)[0, 1] > 1e-4
