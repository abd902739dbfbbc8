"""The part of a supervised model that is not a network: boosted trees on each row's summaries."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pytsm.estimators.trees import Trees
from pytsm.features.summaries import Summaries
from pytsm.modelfile import storable
from pytsm.tasks import Task
from pytsm.training.inputs import ScaledRows
from pytsm.training.supervision import Supervision

_SHARE = 0.5
_ROWS_AT_ONCE = 1 << 13


@storable("Blend")
@dataclass(frozen=True)
class Blend:
    """Trees for each of a task's ``tree_problems``, and their ``share`` of the model's outputs."""

    trees: tuple[Trees, ...]
    to_outputs: tuple[np.ndarray, ...]  # for each, [its scores, the task's outputs]
    share: float

    @classmethod
    def fit(
        cls,
        task: Task,
        summaries: Summaries,
        training: Supervision,
        validation: Supervision,
        rng: np.random.Generator,
    ) -> Self | None:
        """None if the task has nothing for trees to learn."""
        features, targets, weights = [], [], []
        for part in (training, validation):
            rows, drawn = part.draw(rng), part.drawn_weights()
            features.append(_features(summaries, part.inputs, rows))
            targets.append(part.targets.cpu().numpy()[rows])
            weights.append(np.ones(len(rows)) if drawn is None else drawn[rows])
        table, weight = np.concatenate(features), np.concatenate(weights)
        held = np.arange(len(table)) >= len(features[0])
        problems, trees = task.tree_problems(np.concatenate(targets)), []
        for problem in problems:
            known = ~np.isnan(problem.targets)
            learned = known & ~held if (known & ~held).any() else known
            trees.append(
                Trees.fit(
                    table,
                    problem.targets,
                    problem.objective,
                    np.flatnonzero(learned),
                    np.flatnonzero(known & ~learned),
                    weights=weight / weight.mean(),
                    classes=len(problem.to_outputs),
                    alpha=problem.alpha,
                    seed=int(rng.integers(2**31)),
                )
            )
        to_outputs = tuple(problem.to_outputs for problem in problems)
        return cls(tuple(trees), to_outputs, _SHARE) if trees else None

    def outputs(self, summaries: Summaries, inputs: ScaledRows) -> np.ndarray:
        """float64 [N, the task's outputs], before the blending."""
        outputs = np.zeros((len(inputs), self.to_outputs[0].shape[1]))
        for start in range(0, len(inputs), _ROWS_AT_ONCE):
            rows = np.arange(start, min(start + _ROWS_AT_ONCE, len(inputs)))
            features = _features(summaries, inputs, rows)
            for trees, to_outputs in zip(self.trees, self.to_outputs, strict=True):
                outputs[rows] += trees.scores(features) @ to_outputs
        return outputs

    def contributions(
        self, summaries: Summaries, inputs: ScaledRows, rows: np.ndarray, factors: np.ndarray
    ) -> np.ndarray:
        """What each summary and static feature adds to ``outputs @ factors``, [R, F + S]."""
        features = _features(summaries, inputs, rows)
        total = np.zeros(features.shape)
        for trees, to_outputs in zip(self.trees, self.to_outputs, strict=True):
            on_scores = factors @ to_outputs.T
            if on_scores.any():
                total += np.einsum("rs,rsf->rf", on_scores, trees.contributions(features)[..., :-1])
        return total


def _features(summaries: Summaries, inputs: ScaledRows, rows: np.ndarray) -> np.ndarray:
    return np.hstack([summaries.transform(inputs.data[rows]), inputs.static[rows]])
