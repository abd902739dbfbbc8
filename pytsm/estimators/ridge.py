"""A linear model on thousands of shape features, which is what learns best from few dense series.

It serves any task as one step of gradient boosting: ridge regression predicts which way each row's
outputs should move, and the task's own loss then decides how far.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pytsm.modelfile import storable

MOST_ROWS = 1500  # the fit takes time in proportion to the cube of the rows

_MOST_SHAPES, _SHAPES_A_STEP = 10_240, 128
_PENALTIES = torch.logspace(-3, 1, 9, dtype=torch.float64, device="cpu")
_LEAST_SPREAD = 1e-3
_USUAL_STEP = 5.0  # a step much longer than this needs evidence


def shapes_for(steps: float) -> int:
    """How many shape features the model should read of rows that have about this many steps."""
    return int(min(_MOST_SHAPES, _SHAPES_A_STEP * steps))


@storable("Ridge")
@dataclass(frozen=True)
class Ridge:
    """Gives a task's outputs as ``(features - center) @ weights + bias``. NaN adds nothing."""

    center: np.ndarray  # float32 [F]
    weights: np.ndarray  # float32 [F, outputs]
    bias: np.ndarray  # float64 [outputs]

    @classmethod
    def constant(cls, features: np.ndarray, outputs: np.ndarray) -> Self:
        """The model that gives these ``outputs`` for every row."""
        known = np.maximum((features == features).sum(0), 1)
        center = (np.nansum(features, axis=0) / known).astype(np.float32)
        return cls(center, np.zeros((len(center), len(outputs)), np.float32), outputs)

    def improved(
        self,
        features: np.ndarray,
        row_loss: Callable[[Tensor], Tensor],
        weights: np.ndarray,
        groups: np.ndarray,
        pace: float = 1.0,
    ) -> tuple[Self, np.ndarray]:
        """This model after learning from some rows.

        Args:
            features: float32 [N, F].
            row_loss: From the outputs of these rows to the loss of each, [N].
            weights: [N], above 0.
            groups: [N]. Rows of one group never vouch for each other.
            pace: The share of the best step that is taken.

        Returns:
            The new model, and the outputs [N, outputs] of each row if its group were left out.
        """
        start = torch.from_numpy(self.outputs(features))
        weight = torch.from_numpy(weights / weights.mean())
        wanted = -_gradient(row_loss, start)
        wanted /= wanted.square().mean().sqrt().clamp(min=1e-12)
        centered = torch.from_numpy(self._centered(features))
        scales = 1 / (centered.square().mean(0).sqrt() + _LEAST_SPREAD) / len(self.center) ** 0.5
        root = weight.sqrt()[:, None]
        standard = centered.mul_(scales).mul_(root.float())
        dual, errors = _leave_groups_out(standard @ standard.T, wanted * root, groups)
        held_out = wanted - errors / root
        step, shift = _best_step(lambda outputs: row_loss(outputs) * weight, start, held_out)
        step, shift = pace * step, pace * shift
        change = step * scales[:, None] * (standard.T @ dual.float())
        model = type(self)(self.center, self.weights + change.numpy(), self.bias + shift.numpy())
        return model, (start + step * held_out + shift).numpy()

    def _centered(self, features: np.ndarray) -> np.ndarray:
        return torch.from_numpy(features - self.center).nan_to_num_().numpy()

    def outputs(self, features: np.ndarray) -> np.ndarray:
        """float64 [N, outputs]."""
        return self._centered(features) @ self.weights + self.bias

    def contributions(self, features: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """What each feature adds to the sum of each row's outputs times ``factors``, [N, F]."""
        return self._centered(features) * (factors.astype(np.float32) @ self.weights.T)


def _gradient(loss: Callable[[Tensor], Tensor], point: Tensor) -> Tensor:
    with torch.enable_grad():
        point = point.clone().requires_grad_()
        return torch.autograd.grad(loss(point).sum(), point)[0]


def _leave_groups_out(gram: Tensor, targets: Tensor, groups: np.ndarray) -> tuple[Tensor, Tensor]:
    """The dual weights and the held-out errors, [N, outputs] each, at the best penalty.

    With ``A`` the inverse of the penalised Gram matrix, the errors of a group ``g`` that is left
    out are ``inverse(A[g, g]) @ (A @ targets)[g]``, so one decomposition serves all of them.
    """
    # The features are centered, so without the constant a left-out row could be told from the rest.
    values, vectors = torch.linalg.eigh(gram.double() + 1)
    inverses = 1 / (values.clamp(min=0) + _PENALTIES[:, None])  # [penalties, N]
    duals = vectors @ (inverses[..., None] * (vectors.T @ targets))  # [penalties, N, outputs]
    errors = duals / (inverses @ vectors.square().T)[..., None]  # right for groups of one row
    names, sizes = np.unique(groups, return_counts=True)
    for name in names[sizes > 1]:
        rows = torch.from_numpy(np.flatnonzero(groups == name))
        blocks = (vectors[rows] * inverses[:, None]) @ vectors[rows].T
        errors[:, rows] = torch.linalg.solve(blocks, duals[:, rows])
    best = errors.square().sum((1, 2)).argmin()
    return duals[best], errors[best]


def _best_step(
    losses: Callable[[Tensor], Tensor], start: Tensor, direction: Tensor
) -> tuple[float, Tensor]:
    """The step along ``direction``, and the shift of each output, that give the least loss."""
    from scipy.optimize import minimize

    def cost(point: Tensor) -> Tensor:
        step, shift = point[0], point[1:]
        caution = ((step / _USUAL_STEP) ** 2 + shift.square().sum()) / 2
        return losses(start + step * direction + shift).sum() + caution

    def cost_and_gradient(numbers: np.ndarray) -> tuple[float, np.ndarray]:
        point = torch.from_numpy(numbers)
        return float(cost(point)), _gradient(cost, point).numpy()

    bounds = [(0, None)] + [(None, None)] * start.shape[1]
    best = minimize(cost_and_gradient, np.zeros(len(bounds)), jac=True, bounds=bounds).x
    return float(best[0]), torch.from_numpy(best[1:])
