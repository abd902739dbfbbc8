import numpy as np
import pytest

from pytsm.metrics import outcome_scores, separation_scores


def test_a_rare_class_is_called_where_it_exceeds_its_prior():
    y, clusters = np.array([0, 0, 0, 0, 0, 1]), np.array([0, 0, 0, 1, 1, 1])
    probabilities = np.array([[0.99, 0.01], [0.7, 0.3]])[clusters]
    scores = outcome_scores(y, probabilities, clusters, prior=[5 / 6, 1 / 6])
    assert [scores[name] for name in ("auroc", "recall", "f1")] == pytest.approx([0.8, 0.8, 0.625])


def test_separation_of_two_pairs_and_of_one_cluster():
    points = np.array([[0.0], [2], [10], [12]])
    want = {"silhouette": (9 / 11 + 7 / 9) / 2, "davies_bouldin": 0.2, "variance_ratio": 50}
    assert separation_scores(points, [0, 0, 1, 1]) == pytest.approx(want)
    assert np.isnan(list(separation_scores(points, [0, 0, 0, 0]).values())).all()
