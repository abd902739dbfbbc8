"""The parts of a supervised model that are not networks: trees, and a linear model on shapes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import nn

from pytsm.estimators import ridge
from pytsm.estimators.ridge import Ridge
from pytsm.estimators.trees import Trees
from pytsm.features.summaries import Summaries
from pytsm.modelfile import storable
from pytsm.tasks import Task
from pytsm.training.inputs import ScaledRows
from pytsm.training.supervision import Supervision

# Trees, and the matrix [their scores, the task's outputs] that turns their scores into outputs.
Term = tuple[Trees, np.ndarray]

_CELLS_AT_ONCE = 1 << 21
# The shares of the networks, the trees and the linear model, until validation shows better ones.
_USUAL_SHARES = {
    ("trees",): (0.5, 0.5, 0.0),
    ("linear",): (0.4, 0.0, 0.6),
    ("trees", "linear"): (0.3, 0.1, 0.6),
}
_CAUTION = 15.0  # the summed loss that a squared distance of 1 from the usual shares must save
_SHARE_STEPS = 10
_FULL_PACE = 5e-3  # the learning rate from which a warm start takes whole steps


@storable("Blend")
@dataclass(frozen=True)
class Blend:
    """A model's outputs are ``network_share`` of its networks', plus :meth:`outputs`."""

    summaries: Summaries  # the trees read the statistics, and the linear model reads the shapes
    has_trees: bool
    terms: tuple[Term, ...] = ()  # the trees' outputs are the sum of these
    linear: Ridge | None = None
    tree_share: float = 0.0
    linear_share: float = 0.0

    @property
    def network_share(self) -> float:
        return 1 - self.tree_share - self.linear_share

    @property
    def is_fitted(self) -> bool:
        return bool(self.terms) or self.linear is not None

    def outputs(self, inputs: ScaledRows) -> np.ndarray:
        """float64 [N, the task's outputs]."""
        pieces = 1 + len(inputs) * self.summaries.width // _CELLS_AT_ONCE
        outputs = []
        for rows in np.array_split(np.arange(len(inputs)), pieces):
            table, shapes = _features(self.summaries, inputs, rows)
            of_linear = self.linear.outputs(shapes) if self.linear else 0
            of_trees = _tree_outputs(self.terms, table)
            outputs.append(self.tree_share * of_trees + self.linear_share * of_linear)
        return np.vstack(outputs)

    def contributions(
        self, inputs: ScaledRows, rows: np.ndarray, factors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """What each summary, [R, F], and each static feature, [R, S], adds to the explained output.

        That output is the sum of a row's :meth:`outputs` times its ``factors``.
        """
        table, shapes = _features(self.summaries, inputs, rows)
        of_trees = np.zeros(table.shape)
        for trees, to_outputs in self.terms:
            on_scores = self.tree_share * factors @ to_outputs.T
            if on_scores.any():
                of_trees += np.einsum("rs,rsf->rf", on_scores, trees.contributions(table)[..., :-1])
        of_statistics, of_static = np.hsplit(of_trees, [table.shape[1] - inputs.static.shape[1]])
        if self.linear is None:
            return of_statistics, of_static
        of_shapes = self.linear.contributions(shapes, self.linear_share * factors)
        return np.hstack([of_statistics, of_shapes]), of_static


class BlendFit:
    """The fit of a blend, as ``jobs`` that can run beside the networks', and then ``finish``.

    Args:
        blend: What to go on from. That of a new model has only its summaries.
        task: What is learned.
        everything: All the training rows.
        groups: Of all rows. Validation never splits one.
        splits: The training and validation rows of each member of the ensemble.
        rng: Draws the rows, and seeds the trees.
        learning_rate: The networks'. A warm start that changes them little does so here too.
    """

    def __init__(
        self,
        blend: Blend,
        task: Task,
        everything: Supervision,
        groups: np.ndarray,
        splits: Sequence[tuple[Supervision, Supervision]],
        rng: np.random.Generator,
        learning_rate: float,
    ) -> None:
        self._pace = min(1.0, learning_rate / _FULL_PACE) if blend.is_fitted else 1.0
        self._start, self._task, self._everything, self._groups = blend, task, everything, groups
        self._splits = splits
        self._held = [validation.draw(rng) for _, validation in self._splits]
        self._rngs = rng.spawn(len(self._splits) + 1)
        # What the jobs give. The outputs are those of each split's held-out rows.
        self._terms: dict[int, list[Term]] = {}
        self._tree_outputs: dict[int, np.ndarray] = {}
        self._linear: Ridge | None = None
        self._linear_outputs: list[np.ndarray] = []

    def jobs(self) -> list[Callable[[], None]]:
        jobs: list[Callable[[], None]] = [self._fit_linear] if self._start.summaries.shapes else []
        if self._start.has_trees:
            jobs += [partial(self._fit_trees, split) for split in range(len(self._splits))]
        return jobs

    def _fit_trees(self, split: int) -> None:
        (training, validation), rng = self._splits[split], self._rngs[split]
        parts = (training, training.draw(rng)), (validation, self._held[split])
        statistics = self._start.summaries.with_shapes(0)
        table = np.vstack([_features(statistics, part.inputs, rows)[0] for part, rows in parts])
        targets = np.concatenate([_targets(part, rows) for part, rows in parts])
        weights = np.concatenate([_weights(part, rows) for part, rows in parts])
        held = np.arange(len(table)) >= len(parts[0][1])
        so_far = _tree_outputs(self._start.terms, table) if self._start.terms else None
        terms = self._terms[split] = []
        for problem in self._task.tree_problems(targets):
            known = ~np.isnan(problem.targets)
            learned = known & ~held if (known & ~held).any() else known
            trees = Trees.fit(
                table,
                problem.targets,
                problem.objective,
                np.flatnonzero(learned),
                np.flatnonzero(known & ~learned),
                weights=weights / weights.mean(),
                start=None if so_far is None else so_far @ np.linalg.pinv(problem.to_outputs),
                classes=len(problem.to_outputs),
                alpha=problem.alpha,
                seed=int(rng.integers(2**31)),
            )
            terms.append((trees, problem.to_outputs))
        self._tree_outputs[split] = _tree_outputs(terms, table[held])

    def _fit_linear(self) -> None:
        everything, summaries = self._everything, self._start.summaries
        # Only a warm start can bring more rows than the linear model takes.
        rows = np.sort(self._rngs[-1].permutation(everything.rows)[: ridge.MOST_ROWS])
        shapes = _features(summaries, everything.inputs, rows)[1]
        targets, weights = _targets(everything, rows), _weights(everything, rows)
        linear = self._start.linear or Ridge.constant(shapes, self._task.start(targets, weights))
        row_loss = partial(self._task.loss, targets=torch.from_numpy(targets))
        groups = self._groups[rows]
        self._linear, left_out = linear.improved(shapes, row_loss, weights, groups, self._pace)
        if self._start.is_fitted:
            return
        for (_, validation), held in zip(self._splits, self._held, strict=True):
            if validation.inputs is everything.inputs:
                outputs = left_out[np.searchsorted(rows, held)]
            else:
                outputs = self._linear.outputs(_features(summaries, validation.inputs, held)[1])
            self._linear_outputs.append(outputs)

    def finish(self, members: nn.ModuleList) -> Blend:
        """The blend with these trained networks, once the jobs have run."""
        count, start = len(self._splits), self._start
        new = [
            (trees, to_outputs * self._pace / count)
            for split in sorted(self._terms)
            for trees, to_outputs in self._terms[split]
        ]
        blend = replace(start, terms=(*start.terms, *new), linear=self._linear)
        if start.is_fitted:  # a warm start may have learned from the rows that it now holds out
            return blend
        others = {}
        if start.has_trees:
            others["trees"] = np.vstack([self._tree_outputs[split] for split in range(count)])
        if self._linear is not None:
            others["linear"] = np.vstack(self._linear_outputs)
        networks = [
            validation.inputs.map(members[split], self._held[split]).cpu().numpy()
            for split, (_, validation) in enumerate(self._splits)
        ]
        _, trees, linear = self._best_shares(np.vstack(networks), others)
        return replace(blend, tree_share=float(trees), linear_share=float(linear))

    def _best_shares(self, networks: np.ndarray, others: dict[str, np.ndarray]) -> np.ndarray:
        """The three shares, from each part's outputs for the held-out rows."""
        usual = np.array(_USUAL_SHARES[tuple(others)])
        if not len(networks):
            return usual
        held = [(part, rows) for (_, part), rows in zip(self._splits, self._held, strict=True)]
        targets = torch.from_numpy(np.concatenate([_targets(*pair) for pair in held]))
        weights = np.concatenate([_weights(*pair) for pair in held])
        weights *= sum(part.units() for part, _ in held) / weights.sum()  # a series counts once

        def cost(shares: np.ndarray) -> float:
            blended = shares[0] * networks + shares[1] * others.get("trees", 0)
            blended += shares[2] * others.get("linear", 0)
            loss = self._task.loss(torch.from_numpy(blended), targets).numpy() @ weights
            return float(loss + _CAUTION * np.square(shares - usual).sum())

        candidates = [
            np.array([_SHARE_STEPS - trees - linear, trees, linear]) / _SHARE_STEPS
            for linear in range(_SHARE_STEPS + 1 if "linear" in others else 1)
            for trees in range(_SHARE_STEPS + 1 - linear if "trees" in others else 1)
        ]
        return min(candidates, key=cost)


def _features(
    summaries: Summaries, inputs: ScaledRows, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The statistics and static features that the trees read, and the shapes."""
    features = summaries.transform(inputs.data[rows], inputs.static[rows])
    if not summaries.shapes:
        return features, features[:, :0]
    shapes = slice(summaries.width - summaries.shapes, summaries.width)
    return np.delete(features, shapes, axis=1), features[:, shapes]


def _tree_outputs(terms: Sequence[Term], table: np.ndarray) -> np.ndarray:
    return np.sum([trees.scores(table) @ to_outputs for trees, to_outputs in terms], axis=0)


def _targets(part: Supervision, rows: np.ndarray) -> np.ndarray:
    return part.targets.cpu().numpy()[rows]


def _weights(part: Supervision, rows: np.ndarray) -> np.ndarray:
    weights = part.drawn_weights()
    return np.ones(len(rows)) if weights is None else weights[rows]
