import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score

from pytsm import metrics


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=5), st.integers(1, 7))
def test_scores_are_the_mean_over_every_order_of_ties(items, k):
    distances, relevant = map(np.array, zip(*items, (1, True), strict=True))
    scores = []
    for order in map(list, itertools.permutations(range(len(distances)))):
        if (np.diff(distances[order]) >= 0).all():
            hits = relevant[order]
            precisions = hits.cumsum() / np.arange(1, len(hits) + 1)
            scores.append([precisions[hits].mean(), hits[:k].mean(), hits[:k].sum() / hits.sum()])
    ours = [
        metrics.mean_average_precision([distances], [relevant]),
        metrics.precision_at_k([distances], [relevant], k),
        metrics.recall_at_k([distances], [relevant], k),
    ]
    assert ours == pytest.approx(np.mean(scores, 0))


def test_without_ties_map_is_scikit_learns():
    rng = np.random.default_rng(0)
    distances, relevant = rng.random((3, 400_000)), rng.random((3, 400_000)) < 0.1
    expected = np.mean([*map(average_precision_score, relevant, -distances)])
    assert metrics.mean_average_precision(distances, relevant) == pytest.approx(expected)


def test_codes_score_like_their_distance_matrix():
    rng = np.random.default_rng(0)
    history = rng.integers(0, 256, (40, 3), dtype=np.uint8).repeat(2, 0)
    labels = rng.choice(["walk", "run"], 80)
    distances = np.unpackbits(history[:9, None] ^ history, axis=2).sum(2)
    relevant = labels[:9, None] == labels
    assert metrics.retrieval_scores(history[:9], labels[:9], history, labels, k=5) == pytest.approx(
        {
            "map": metrics.mean_average_precision(distances, relevant),
            "precision": metrics.precision_at_k(distances, relevant, 5),
            "recall": metrics.recall_at_k(distances, relevant, 5),
            "distinct": 0.5,
        }
    )


def test_a_query_with_nothing_relevant_counts_for_precision_only():
    distances, relevant = [[0, 1], [0, 1]], [[True, False], [False, False]]
    assert metrics.mean_average_precision(distances, relevant) == pytest.approx(1)
    assert metrics.precision_at_k(distances, relevant, 1) == 0.5


@pytest.mark.parametrize(
    ("distances", "relevant", "k", "message"),
    [
        ([[0, 1]], [[True]], 1, "must both be"),
        ([[0, np.nan]], [[True, True]], 1, "NaN"),
        ([[0]], [[False]], 1, "no query has a relevant"),
        ([[0]], [[True]], 0, "k must"),
        ([[]], [[]], 1, "nothing to score"),
    ],
)
def test_bad_input_is_refused(distances, relevant, k, message):
    with pytest.raises(ValueError, match=message):
        metrics.recall_at_k(distances, relevant, k)
