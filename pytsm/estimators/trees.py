"""Gradient-boosted trees on a table of features, through LightGBM."""

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
import torch  # loaded before LightGBM, so that both use torch's OpenMP runtime

from pytsm.modelfile import storable

if TYPE_CHECKING:
    import lightgbm

Objective = Literal["binary", "multiclass", "l2", "l1", "quantile"]

# There is at most a round for each row, within these limits. The lower holds without validation.
_ROUNDS = 100, 1000
_PATIENCE = 45
_FEATURE_SHARE = 0.2  # that each tree may use
_SETTINGS: dict[str, object] = {
    "learning_rate": 0.08,
    "num_leaves": 12,
    "extra_trees": True,  # random thresholds, which give smoother and more accurate trees
    "lambda_l2": 5.0,
    "max_bin": 31,
    "min_data_in_bin": 1,
    "feature_pre_filter": False,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}


@storable("Trees")
@dataclass(frozen=True)
class Trees:
    """Fitted trees, which give raw scores: logits for classes, and values for numbers."""

    text: str  # LightGBM's own text format
    shift: float = 0.0  # added to every score

    @classmethod
    def fit(
        cls,
        features: np.ndarray,
        targets: np.ndarray,
        objective: Objective,
        training: np.ndarray,
        validation: np.ndarray,
        *,
        weights: np.ndarray | None = None,
        start: np.ndarray | None = None,
        classes: int = 1,
        alpha: float = 0.5,
        seed: int = 0,
    ) -> Self:
        """Learns from the ``training`` rows, until the ``validation`` rows stop improving.

        Args:
            features: float32 [N, F], with NaN where undefined.
            targets: [N] numbers, or classes counted from 0. Other rows' targets are never read.
            objective: The loss.
            training: Positions of rows.
            validation: Positions of other rows. It may be empty.
            weights: [N], the weight of each row.
            start: [N, outputs], the scores of earlier trees, to which these add.
            classes: The number of classes, for ``"multiclass"``.
            alpha: The quantile, for ``"quantile"``.
            seed: The same seed gives the same trees, on any number of threads.
        """
        import lightgbm

        settings = _SETTINGS | {
            "objective": objective,
            "num_class": classes if objective == "multiclass" else 1,
            "alpha": alpha,
            "min_data_in_leaf": int(np.clip(len(training) // 20, 1, 40)),
            "feature_fraction": max(_FEATURE_SHARE, min(1.0, 8 / features.shape[1])),
            "seed": seed,
            "num_threads": torch.get_num_threads(),
        }

        def dataset(rows: np.ndarray, like: lightgbm.Dataset | None = None) -> lightgbm.Dataset:
            weight = None if weights is None else weights[rows]
            scores = None if start is None else start[rows]
            return lightgbm.Dataset(
                features[rows], targets[rows], like, weight, init_score=scores, params=settings
            )

        learned = dataset(training)
        if not len(validation):
            booster = lightgbm.train(settings, learned, _ROUNDS[0])
        else:
            stop = lightgbm.early_stopping(_PATIENCE, verbose=False)
            checked = [dataset(validation, learned)]
            rounds = int(np.clip(len(training), *_ROUNDS))
            booster = lightgbm.train(
                settings, learned, rounds, checked, callbacks=[stop], keep_training_booster=True
            )
        # The rounds after the best are kept: they hardly raise the loss, and improve the ranking.
        trees = cls(booster.model_to_string(num_iteration=-1))
        if objective != "quantile" or not len(validation):
            return trees
        # Trees fit their own rows too well, so their quantiles cover too few of any others.
        errors = targets[validation] - trees.scores(features[validation])[:, 0]
        errors -= 0 if start is None else start[validation, 0]
        weight = None if weights is None else weights[validation]
        shift = np.quantile(errors, alpha, weights=weight, method="inverted_cdf")
        return replace(trees, shift=float(shift))

    @functools.cached_property
    def _booster(self) -> "lightgbm.Booster":
        import lightgbm

        return lightgbm.Booster(model_str=self.text)

    def _predict(self, features: np.ndarray, shape: tuple[int, ...], **kind: bool) -> np.ndarray:
        shape = len(features), self._booster.num_model_per_iteration(), *shape
        if not len(features):
            return np.zeros(shape)
        result = self._booster.predict(features, num_threads=torch.get_num_threads(), **kind)
        return np.asarray(result).reshape(shape)

    def scores(self, features: np.ndarray) -> np.ndarray:
        """float64 [N, outputs]. There is an output for each class of ``"multiclass"``, else one."""
        return self._predict(features, (), raw_score=True) + self.shift

    def contributions(self, features: np.ndarray) -> np.ndarray:
        """float64 [N, outputs, F + 1]: each feature's Shapley value, then the expected score.

        They add up to ``scores``.
        """
        parts = self._predict(features, (features.shape[1] + 1,), pred_contrib=True)
        parts[..., -1] += self.shift
        return parts
