"""Labels, validation and scikit-learn's tools, through GRUDClassifier."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score

import pytsm
from pytsm.estimators.ensemble import Ensemble
from tests.estimator_contract import small_cohort

PANEL, Y = small_cohort(120)


def model(**options):
    small = {"hidden_size": 8, "summary_size": 8, "n_members": 1, "max_epochs": 8}
    quick = {"batch_size": 32, "learning_rate": 0.03, "random_state": 0}
    return pytsm.GRUDClassifier(**small | quick | options)


def test_binary_labels_keep_their_type():
    fresh, truth = small_cohort(200, seed=1)
    for classes in (np.array(["died", "lived"]), np.array([False, True]), np.array([-1, 7])):
        fitted = model().fit(PANEL, classes[Y])
        assert fitted.predict(fresh).dtype == classes.dtype
        assert fitted.score(fresh, classes[truth]) > 0.85
        np.testing.assert_allclose(fitted.predict_proba(fresh).sum(1), 1)


def test_several_classes():
    y = np.arange(150) % 3
    x = np.random.default_rng(0).normal(size=(150, 5, 3)) + 2 * np.eye(3)[y][:, None]
    assert model().fit(x[:90], y[:90]).score(x[90:], y[90:]) > 0.9


def test_several_labels_are_matched_by_id_and_name():
    y = pd.DataFrame({"id": PANEL.ids, "high": Y, "old": PANEL.static[:, 0] > 0})
    fitted = model(max_epochs=20).fit(PANEL, y[::-1])
    assert fitted.label_names_ == ("high", "old")
    assert roc_auc_score(y[["high", "old"]], fitted.predict_proba(PANEL)) > 0.95
    assert fitted.score(PANEL, y[["old", "id", "high"]]) == fitted.score(PANEL, y) > 0.7
    with pytest.raises(ValueError, match="columns 'high', 'old'"):
        fitted.score(PANEL, y.rename(columns={"old": "tall"}))
    with pytest.raises(ValueError, match="2 column"):
        fitted.score(PANEL, Y)


def test_pandas_labels_are_matched_by_id():
    y = pd.Series(Y, PANEL.ids).sample(frac=1, random_state=0)
    by_id, by_place = model().fit(PANEL, y), model().fit(PANEL, Y)
    np.testing.assert_array_equal(by_id.predict_proba(PANEL), by_place.predict_proba(PANEL))
    assert by_id.score(PANEL, y) == by_id.score(PANEL, Y)


def test_a_shuffled_index_beside_an_array_is_ambiguous():
    with pytest.raises(ValueError, match="to_numpy"):
        model().fit(np.asarray(PANEL), pd.Series(Y)[::-1])


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (None, "y is required"),
        (Y[:5], "120 rows"),
        (0 * Y, "two classes"),
        (Y + 0.5, "continuous"),
        (np.where(Y, np.nan, 0), "missing"),
        (np.c_[Y, 2 * Y], "only 0 and 1"),
        (pd.Series(Y), "row numbers"),
    ],
)
def test_bad_labels(y, message):
    with pytest.raises(ValueError, match=message):
        model().fit(PANEL, y)


@pytest.fixture
def splits(monkeypatch):
    seen, fit_member = [], Ensemble._fit_member

    def record(self, number, training, validation, rng):
        seen.append((training.rows, validation.rows))
        return fit_member(self, number, training, validation, rng)

    monkeypatch.setattr(Ensemble, "_fit_member", record)
    return seen


def test_windows_of_a_patient_stay_on_one_side(splits):
    windows = pytsm.Panel.from_array(np.random.default_rng(0).normal(size=(10, 24, 2))).windows(
        5, 1
    )
    model(max_epochs=1, n_members=3).fit(windows, pd.Series(np.arange(10) % 2))
    assert len(splits) == 3
    for training, validation in splits:
        assert (len(training), len(validation)) == (160, 40)
        assert not set(windows.ids[training]) & set(windows.ids[validation])


def test_groups_keep_stays_of_a_patient_together(splits):
    patients = np.arange(120) // 6
    model(max_epochs=1).fit(PANEL, Y, groups=pd.Series(patients, PANEL.ids)[::-1])
    ((training, validation),) = splits
    assert len(validation) and not set(patients[training]) & set(patients[validation])


@pytest.mark.parametrize("X", [PANEL, np.asarray(PANEL)], ids=["panel", "array"])
def test_cross_val_score(X):
    y = pd.Series(Y, PANEL.ids)
    assert cross_val_score(model(), X, y, cv=2, scoring="roc_auc", error_score="raise").min() > 0.9


def test_grid_search():
    search = GridSearchCV(model(), {"learning_rate": [1e-9, 0.03]}, cv=GroupKFold(2))
    search.fit(PANEL, Y, groups=np.arange(120) // 4)
    assert search.best_params_ == {"learning_rate": 0.03}
    assert search.predict(PANEL).shape == (120,)


def test_refitting_forgets_the_old_task():
    fitted = model(max_epochs=1).fit(PANEL, np.c_[Y, Y]).fit(PANEL, Y)
    assert not fitted.multilabel_ and not hasattr(fitted, "label_names_")
