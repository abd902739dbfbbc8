"""Classifier, Regressor and Summarizer with their defaults, beside pandas with LightGBM."""

import functools

import numpy as np

import pytsm
from benchmarks import risk_peers as peers
from benchmarks.wide.estimators import walks
from benchmarks.wide.job import Job


class Predictor(Job):
    """The label depends on the first two variables, so that early stopping has work to do."""

    axes = "series, steps, variables"
    tiny, usual, tenfold = (16, 8, 3), (300, 40, 20), (3000, 40, 20)
    objective = "binary"

    def prepare(self, *shape):
        x = walks(*shape, missing=0)
        self.panel = pytsm.Panel.from_array(walks(*shape))
        self.rows, self.y, features = self._task(x[..., 0] * x[..., 1])
        self.given = peers.wide_table(self.panel), self.rows.static
        self.peer = peers.PandasAndTrees(features, self.objective)

    def _task(self, signal):
        """The rows, their labels, and the function that gives the peer's features."""
        return self.panel, signal[:, -1] > 0, peers.stay_features

    def _fit(self):
        kind = pytsm.Classifier if self.objective == "binary" else pytsm.Regressor
        self.model = kind(random_state=0).fit(self.rows, self.y)

    @functools.cached_property
    def model(self):
        self._fit()
        return self.model

    def fit(self):
        return {"pytsm": self._fit, "LightGBM": lambda: self.peer.fit(self.given, self.y)}

    def predict(self):
        self.peer.fit(self.given, self.y)
        return {
            "pytsm": functools.partial(self.model.predict, self.rows),
            "LightGBM": lambda: self.peer.predict(self.given),
        }


class Classifier(Predictor):
    title = "Classifier"

    def explain(self):
        """LightGBM explains its summaries, and pytsm each measurement."""
        trees = self.peer.fit(self.given, self.y).trees.booster_
        return {
            "pytsm": functools.partial(self.model.explain, self.rows),
            "LightGBM": lambda: trees.predict(
                peers.stay_features(self.given[0]).to_numpy(), pred_contrib=True
            ),
        }


class Regressor(Predictor):
    title, objective = "Regressor", "l2"

    def _task(self, signal):
        return self.panel, signal[:, -1], peers.stay_features


class EveryStep(Predictor):
    title = "Classifier, a label a step"
    usual, tenfold = (100, 40, 20), (1000, 40, 20)

    def _task(self, signal):
        return self.panel.each_step(), signal.ravel() > 0, peers.step_features


class Summarizer(Job):
    title, axes = "Summarizer", "series, steps, variables"
    tiny, usual, tenfold = (16, 8, 3), (300, 40, 20), (3000, 40, 20)

    def prepare(self, *shape):
        self.panel = pytsm.Panel.from_array(walks(*shape), np.arange(shape[1]))
        self.table = peers.wide_table(self.panel)

    def each_series(self):
        summarizer = pytsm.Summarizer(statistics=peers.OVERALL, shapes=0)
        return {
            "pytsm": lambda: summarizer.fit_transform(self.panel),
            "pandas": lambda: peers.stay_features(self.table),
        }

    def each_step(self):
        summarizer = pytsm.Summarizer(statistics=peers.AT_EACH_STEP, windows=[6])
        return {
            "pytsm": lambda: summarizer.fit_transform(self.panel.each_step()),
            "pandas": lambda: peers.step_features(self.table),
        }


JOBS = (Classifier, Regressor, EveryStep, Summarizer)
