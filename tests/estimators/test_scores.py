import numpy as np
import pytest
from sklearn import metrics

import pytsm
from tests.estimator_contract import small_cohort

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("classes", [["a", "b"], ["a", "b", "c"]])
def test_scores_equal_scikit_learns(classes):
    y, chances = RNG.choice(classes, 60), RNG.dirichlet(np.ones(len(classes)), 60)
    guess, binary = np.array(classes)[chances.argmax(1)], len(classes) == 2
    average = {"pos_label": min(classes, key=list(y).count)} if binary else {"average": "macro"}
    expected = {
        "auroc": metrics.roc_auc_score(y, chances[:, 1] if binary else chances, multi_class="ovr"),
        "f1": metrics.f1_score(y, guess, **average),
        "accuracy": metrics.accuracy_score(y, guess),
        "log_loss": metrics.log_loss(y, chances),
    }
    scores = pytsm.metrics.classification_scores(y, chances, classes)
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_scores_of_two_labels_cover_both():
    y, chances = RNG.integers(0, 2, (60, 2)), RNG.random((60, 2))
    scores = pytsm.metrics.classification_scores(y, chances, [0, 1])
    assert scores["auprc"] == pytest.approx(metrics.average_precision_score(y, chances))


def test_one_class_has_no_auroc_and_an_unknown_one_is_refused():
    assert np.isnan(pytsm.metrics.classification_scores([1], [[0.2, 0.8]], [0, 1])["auroc"])
    with pytest.raises(ValueError, match="classes 'x'"):
        pytsm.metrics.classification_scores(["x"], [[0.2, 0.8]], [0, 1])


def test_pictures_show_the_models_numbers():
    panel, y = small_cohort()
    model = pytsm.GRUDClassifier(n_members=1, max_epochs=3).fit(panel, y)
    losses = pytsm.plot.training(model).axes[0].lines[1].get_ydata()
    assert list(losses) == model.history_[0].validation_loss
    (text,) = pytsm.plot.performance(model, panel, y).axes[0].get_legend().texts
    assert f"{metrics.roc_auc_score(y, model.predict_proba(panel)[:, 1]):.3f}" in text.get_text()
