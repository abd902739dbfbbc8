import numpy as np
import pytest

from pytsm.estimators.trees import Trees

TRAINING, VALIDATION, NEW = np.arange(400), np.arange(400, 500), np.arange(500, 700)


@pytest.fixture(scope="module")
def features():
    features = np.random.default_rng(0).normal(size=(700, 6)).astype(np.float32)
    features[::3, 1] = np.nan
    return features


@pytest.mark.parametrize("classes", [2, 3])
def test_classes_are_learned_and_explained(features, classes):
    targets = np.digitize(features[:, 2], [0, 1][: classes - 1])
    objective = "binary" if classes == 2 else "multiclass"
    trees = Trees.fit(features, targets, objective, TRAINING, VALIDATION, classes=classes)
    scores, parts = trees.scores(features[NEW]), trees.contributions(features[NEW])
    predicted = scores[:, 0] > 0 if classes == 2 else scores.argmax(1)
    assert np.mean(predicted == targets[NEW]) > 0.93
    np.testing.assert_allclose(parts.sum(2), scores, atol=1e-9)
    assert np.abs(parts[..., :-1]).sum((0, 1)).argmax() == 2
    assert trees.scores(features[:0]).shape == (0, scores.shape[1])


def test_a_quantile_covers_its_share(features):
    targets = features[:, 0] + np.random.default_rng(1).normal(size=700)
    trees = Trees.fit(features, targets, "quantile", TRAINING, VALIDATION, alpha=0.8)
    assert np.mean(targets[NEW] < trees.scores(features[NEW])[:, 0]) == pytest.approx(0.8, abs=0.08)


def test_rows_without_weight_teach_nothing(features):
    honest = np.arange(700) % 2 == 0
    targets = np.where(honest, features[:, 0], -features[:, 0])
    trees = Trees.fit(features, targets, "l2", TRAINING, NEW[:0], weights=honest * 1.0)
    assert np.corrcoef(trees.scores(features[NEW])[:, 0], features[NEW, 0])[0, 1] > 0.95


def test_the_seed_settles_the_trees_on_any_number_of_threads(features, set_threads):
    def scores(threads, seed):
        set_threads(threads)
        trees = Trees.fit(features, features[:, 0], "l1", TRAINING[:100], VALIDATION, seed=seed)
        return trees.scores(features)

    np.testing.assert_array_equal(scores(1, 5), scores(2, 5))
