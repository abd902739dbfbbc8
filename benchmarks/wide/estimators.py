"""The estimators' methods. Fits have few epochs unless the job says otherwise."""

import copy
import functools

import numpy as np
import torch
from sklearn.base import clone
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.neighbors import NearestNeighbors

import pytsm
from benchmarks.test_gain import miss_forest
from benchmarks.wide.job import Job, beside_plain_torch, flushed
from benchmarks.wide.layers import uneven
from pytsm.timing import peer


def walks(*shape, missing=0.6):
    """Random walks along the second axis, with gaps."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape, np.float32).cumsum(1) / np.float32(shape[1] ** 0.5)
    return np.where(rng.random(shape, np.float32) < missing, np.nan, x)


class Fitted(Job):
    """``prepare`` sets the unfitted ``estimator`` and the ``data`` of its fit, X first."""

    axes = "series, steps, variables"
    tiny, usual, tenfold = (16, 8, 3), (600, 40, 20), (6000, 40, 20)

    def _panel(self, count, steps, variables, kind="equal"):
        panel = pytsm.Panel.from_array(
            walks(count, steps, variables), lengths=uneven(count, steps, kind)
        )
        return panel.compact(), np.arange(count) % 2

    def _fit(self):
        self.model = clone(self.estimator).fit(*self.data)

    @functools.cached_property
    def model(self):
        self._fit()
        return self.model

    def _on_data(self, method):
        return beside_plain_torch(functools.partial(getattr(self.model, method), self.data[0]))

    def fit(self):
        return beside_plain_torch(self._fit)


class GRUDClassifier(Fitted):
    """pytsm trains its default ensemble, and PyPOTS one network."""

    title = "GRUDClassifier"
    awkward = ((1001, 23, 1), (101, 23, 1000))
    unsized = ("save", "load")

    def prepare(self, *shape):
        self.data = panel, y = self._panel(*shape)
        options = {"max_epochs": 3, "validation_fraction": 0.0}
        self.estimator = pytsm.GRUDClassifier(**options)
        self.given = {"X": np.asarray(panel), "y": y}
        self.peer = peer("pypots.classification").GRUD(
            *panel.shape[1:], 2, 64, batch_size=128, epochs=3, device="cpu", verbose=False
        )

    def fit(self):
        return {"pytsm": self._fit, "PyPOTS": lambda: self.peer.fit(self.given)}

    def predict_proba(self):
        return {
            "pytsm": functools.partial(self.model.predict_proba, self.data[0]),
            "PyPOTS": lambda: self.peer.predict_proba({"X": self.given["X"]}),
        }

    def save(self):
        return {
            "pytsm": functools.partial(self.model.save, self.folder / "model"),
            "torch.save": flushed(
                functools.partial(torch.save, self.model), self.folder / "pickle"
            ),
        }

    def load(self):
        for save in self.save().values():
            save()
        return {
            "pytsm": lambda: pytsm.load(self.folder / "model"),
            "torch.load": lambda: torch.load(self.folder / "pickle", weights_only=False),
        }


class HiTANetClassifier(Fitted):
    title, axes = "HiTANetClassifier", "patients"
    tiny, usual, tenfold = (16,), (600,), (6000,)

    def prepare(self, count):
        self.data = pytsm.datasets.simulate_visits(count, seed=7)
        self.estimator = pytsm.HiTANetClassifier(max_epochs=1)

    def predict_proba(self):
        return self._on_data("predict_proba")

    def explain(self):
        return self._on_data("explain")


class CAMELOTClassifier(Fitted):
    title = "CAMELOTClassifier"
    usual, tenfold = (200, 40, 20), (2000, 40, 20)

    def prepare(self, *shape):
        self.data = self._panel(*shape)
        self.estimator = pytsm.CAMELOTClassifier(n_clusters=3, max_epochs=2)

    def predict_proba(self):
        return self._on_data("predict_proba")

    def explain(self):
        return self._on_data("explain")

    def cluster_maps(self):
        return self._on_data("cluster_maps")


class GAINOnTables(Fitted):
    """The fit has the defaults, as MissForest's is whole."""

    title, axes = "GAINImputer on a table", "rows, columns"
    tiny, usual, tenfold = (30, 4), (1500, 14), (15_000, 14)

    def prepare(self, rows, columns):
        self.data, self.estimator = [walks(rows, columns, missing=0.2)], pytsm.GAINImputer()

    def fit(self):
        imputer = miss_forest()
        return {"pytsm": self._fit, "MissForest": lambda: imputer.fit(*self.data)}

    def transform(self):
        mice = IterativeImputer().fit(self.data[0][:2000])
        return {
            "pytsm": functools.partial(self.model.transform, *self.data),
            "MICE": functools.partial(mice.transform, *self.data),
        }

    def sample(self):
        mice = IterativeImputer(sample_posterior=True).fit(self.data[0][:2000])
        return {
            "pytsm": functools.partial(self.model.sample, *self.data, 3),
            "MICE": lambda: [mice.transform(*self.data) for _ in range(3)],
        }


class GAINOnSeries(Fitted):
    title, usual, tenfold = "GAINImputer on a Panel", (200, 40, 20), (2000, 40, 20)

    def prepare(self, *shape):
        self.data = self._panel(*shape)[:1]
        self.estimator = pytsm.GAINImputer(max_epochs=1, steps_per_epoch=10)

    def transform(self):
        return self._on_data("transform")


class Retriever(Fitted):
    """Windows have 32 steps of 8 variables, and are 4 steps apart. It has the default encoder."""

    title, axes = "Retriever", "windows, queries, k"
    tiny, usual, tenfold = (100, 1, 5), (20_000, 30, 10), (200_000, 30, 10)

    def prepare(self, count, queries, k):
        each = min(count // 2, 1000)
        panel = pytsm.Panel.from_array(walks(count // each + 1, 28 + 4 * each, 8, missing=0))
        windows = panel.windows(32, 4)
        self.data, self.queries, self.k = [windows[:count]], windows[-queries:], k
        self.estimator = pytsm.Retriever(max_epochs=1)

    def encode(self):
        return self._on_data("encode")

    def add(self):
        model = copy.copy(self.model)
        return beside_plain_torch(lambda: model.clear().add(*self.data))

    def search(self):
        """scikit-learn searches the raw windows, and neither collapses nor names its hits."""
        model = copy.copy(self.model).clear().add(*self.data)
        flat = [np.asarray(rows).reshape(len(rows), -1) for rows in (*self.data, self.queries)]
        exact = NearestNeighbors(algorithm="brute").fit(flat[0])
        return {
            "pytsm": lambda: model.search(self.queries, self.k),
            "scikit-learn": lambda: exact.kneighbors(flat[1], self.k),
        }


JOBS = GRUDClassifier, HiTANetClassifier, CAMELOTClassifier, GAINOnTables, GAINOnSeries, Retriever
