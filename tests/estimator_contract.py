"""What every estimator must do. Subclass ``EstimatorContract`` in a test file to apply it."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

import pytsm


def small_cohort(count=40, steps=8, seed=0):
    """A ragged, gappy Panel with static features, and a label that raises its first variable."""
    rng = np.random.default_rng(seed)
    y = np.arange(count) % 2
    x = rng.normal(size=(count, steps, 3))
    x[..., 0] += 2 * y[:, None]
    x[rng.random(x.shape) < 0.3] = np.nan
    panel = pytsm.Panel.from_array(
        x,
        times=rng.exponential(size=(count, steps)).cumsum(1),
        lengths=rng.integers(steps // 2, steps + 1, count),
        variables=["a", "b", "c"],
        static=rng.normal(size=(count, 2)),
        ids=np.arange(count) + 100,
    )
    return panel, y


class EstimatorContract:
    """Set ``estimator`` (tiny and quick) and ``changes``; override ``data`` and ``output``."""

    estimator = None
    # For each option that is not in `common_changes`, a value that changes the output. A pair
    # (value, {other options}) tries it on top of those options.
    changes = {}  # noqa: RUF012
    common_changes = {  # noqa: RUF012
        "max_epochs": (2, {"max_epochs": 1, "validation_fraction": 0.0}),
        "batch_size": 7,
        "learning_rate": 0.0123,
        "weight_decay": 0.9,
        "validation_fraction": 0.45,
        "random_state": 1,
    }
    tested_elsewhere = (
        *("patience", "device", "verbose", "allow_absent", "unknown_categories"),
        *("allow_label_input", "class_weight", "warm_start"),
    )

    def data(self):
        return small_cohort()

    def output(self, model, X):
        """An array with a row for each row of X."""
        return model.predict_proba(X)

    def make(self, **options):
        return clone(self.estimator).set_params(**{"random_state": 0} | options)

    @pytest.fixture(scope="class")
    @classmethod
    def fitted(cls):
        self = cls()
        X, y = self.data()
        model = self.make().fit(X, y)
        return model, X, y, self.output(model, X)

    def test_every_option_survives_clone_and_has_an_effect(self, fitted):
        _, X, y, usual = fitted
        changes = self.common_changes | self.changes
        assert {*changes, *self.tested_elsewhere} >= set(self.estimator.get_params(deep=False))
        for name, change in changes.items():
            if name in self.tested_elsewhere:
                continue
            paired = isinstance(change, tuple) and isinstance(change[-1], dict)
            value, others = change if paired else (change, {})
            before = self.output(self.make(**others).fit(X, y), X) if others else usual
            model = clone(self.make(**others | {name: value}))
            assert model.get_params()[name] == value
            after = self.output(model.fit(X, y), X)
            assert not np.array_equal(before, after, equal_nan=True), name

    def test_a_seed_repeats_and_leaves_global_generators_alone(self, fitted):
        _, X, y, expected = fitted
        torch.manual_seed(123)
        states = torch.get_rng_state(), pickle.dumps(np.random.get_state())
        with torch.no_grad():
            model = self.make().fit(X, y)
        np.testing.assert_array_equal(self.output(model, X), expected)
        assert torch.equal(torch.get_rng_state(), states[0])
        assert pickle.dumps(np.random.get_state()) == states[1]

    def test_inputs_are_not_modified(self):
        X, y = self.data()
        before = pickle.dumps((X, y))
        self.output(self.make().fit(X, y), X)
        assert pickle.dumps((X, y)) == before

    def test_a_row_does_not_depend_on_its_batch(self, fitted):
        model, X, _, expected = fitted
        for rows in ([3], [5, 0, 2]):
            np.testing.assert_allclose(self.output(model, X[rows]), expected[rows], 1e-4, 1e-5)

    def test_saving_and_pickling_keep_the_model(self, fitted, tmp_path):
        model, X, _, expected = fitted
        model.save(tmp_path / "model")
        loaded = pytsm.load(tmp_path / "model")
        assert type(loaded) is type(model)
        assert loaded.get_params() == model.get_params()
        loaded.save(tmp_path / "model")
        for copy in (loaded, pytsm.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
            np.testing.assert_array_equal(self.output(copy, X), expected)

    def test_an_interrupted_fit_leaves_the_model_as_it_was(self, fitted, monkeypatch):
        model, X, y, expected = fitted

        def interrupt(*arguments):
            raise KeyboardInterrupt

        monkeypatch.setattr("pytsm.training.adam.Adam.step", interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.fit(X[:30], None if y is None else y[:30])
        np.testing.assert_array_equal(self.output(model, X), expected)

    def test_grid_search_takes_it(self, fitted):
        _, X, y, _ = fitted

        def rows_returned(model, X, y=None):
            return len(self.output(model, X)) / len(X)

        options = {"cv": 2, "refit": False, "error_score": "raise", "scoring": rows_returned}
        assert GridSearchCV(self.make(), {"max_epochs": [1]}, **options).fit(X, y).best_score_ == 1

    def test_an_unfitted_model_says_so(self, tmp_path):
        with pytest.raises(NotFittedError):
            self.output(self.make(), self.data()[0])
        with pytest.raises(NotFittedError):
            self.make().save(tmp_path / "model")

    @pytest.mark.parametrize(
        "option", [{"batch_size": 0}, {"learning_rate": np.nan}, {"device": "nowhere"}]
    )
    def test_a_bad_option_is_named(self, option):
        with pytest.raises(ValueError, match=next(iter(option))):
            self.make(**option).fit(*self.data())
