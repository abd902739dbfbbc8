"""What users would pick instead of pytsm's predictors: pandas with LightGBM, and 1-NN."""

import lightgbm
import numpy as np
import pandas as pd
import torch

OVERALL = ["count", "last", "mean", "min", "max", "first", "std"]
AT_EACH_STEP = ["last", "count", "since_last", "window_mean", "window_min", "window_max"]
# Slow, small and regularised trees. LightGBM's own defaults are less accurate on these tasks.
SETTINGS = {
    "n_estimators": 300,
    "learning_rate": 0.03,
    "num_leaves": 15,
    "min_child_samples": 40,
    "colsample_bytree": 0.2,
    "reg_lambda": 5.0,
    "max_bin": 63,
    "verbose": -1,
}


def wide_table(panel):
    """The Panel as a pandas user has it: a line for each step, with ``id`` and ``time``."""
    table = pd.DataFrame(panel.values, columns=panel.variables)
    return table.assign(id=np.repeat(np.arange(len(panel)), panel.lengths), time=panel.times)


def stay_features(table):
    """Seven statistics of each variable of each series."""
    groups = table.drop(columns="time").groupby("id")
    return pd.concat({name: groups.agg(name) for name in OVERALL}, axis=1)


def step_features(table, window=6):
    """At each step: last values, counts, ages, and the mean and extremes of the last steps."""
    ids, times, values = table["id"], table["time"], table.drop(columns=["id", "time"])
    seen = values.notna()
    last_seen = seen.mul(times, axis=0).where(seen).groupby(ids).ffill()
    recent = values.groupby(ids).rolling(window, min_periods=1)
    parts = {
        "last": values.groupby(ids).ffill(),
        "count": seen.groupby(ids).cumsum(),
        "since_last": last_seen.rsub(times, axis=0),
    }
    for name in ("mean", "min", "max"):
        parts[f"{name}_{window}"] = getattr(recent, name)().droplevel(0)
    return pd.concat(parts, axis=1)


class PandasAndTrees:
    """LightGBM on pandas' features. Each input is ``(wide table, static features of each row)``."""

    def __init__(self, features, objective="binary", seed=0):
        self.features = features
        options = SETTINGS | {"random_state": seed, "n_jobs": torch.get_num_threads()}
        self.trees = lightgbm.LGBMModel(objective=objective, **options)

    def _table(self, table, static):
        return np.hstack([self.features(table).to_numpy(np.float32), static], dtype=np.float32)

    def fit(self, inputs, y):
        self.trees.fit(self._table(*inputs), y)
        return self

    def predict(self, inputs):
        """The probability of the event, or the predicted number."""
        return self.trees.booster_.predict(self._table(*inputs))


def nearest_neighbour(x, y, new):
    """The class of the nearest series by Euclidean distance. Shorter series end in zeros."""
    known, asked = (torch.tensor(part).nan_to_num().flatten(1) for part in (x, new))
    return y[torch.cdist(asked, known).argmin(1).numpy()]
