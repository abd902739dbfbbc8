"""CAMELOT's least-squares attention: each state as a ridge regression on its step's variables."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pytsm.ops import backends
from pytsm.ops.fused import Buffers, FusedOp, transformed

MIN_RIDGE = 1e-4  # below this, float32 rounding can outweigh the ridge


def least_squares_attention(
    states: Tensor, x: Tensor, weight: Tensor, bias: Tensor, ridge: float = 0.01
) -> tuple[Tensor, Tensor]:
    """Approximates each state by a weighted sum of one basis vector for each variable.

    At every step::

        R[f]         = tanh(weight[f] * x[f] + bias[f]), or zero where x[f] is NaN
        coefficients = argmin_a mean((state - a @ R) ** 2) + ridge * sum(a ** 2)
        fitted       = coefficients @ R

    The solve runs in float32 or wider, under autocast too. The CPU kernel never stores R.

    Args:
        states: [..., width].
        x: [..., variables], with NaN where missing.
        weight, bias: [variables, width].
        ridge: The penalty on the coefficients, from 1e-4.

    Returns:
        ``fitted``, shaped like ``states``, and ``coefficients``, shaped like ``x``.

    Example:
        >>> fitted, coefficients = least_squares_attention(states, x, weight, bias)
    """
    _check(states, x, weight, bias, ridge)
    result = torch.promote_types(states.dtype, weight.dtype)
    working = torch.promote_types(result, torch.float32)
    inputs = [tensor.to(working) for tensor in (states, x, weight, bias)]
    backend = backends.choose(states.device.type, gpu="reference")
    backend = backend if working == torch.float32 else "reference"
    fitted, coefficients = _op(*inputs, float(ridge) * weight.shape[1], backend=backend)
    return fitted.to(result), coefficients.to(result)


def reference(
    states: Tensor, x: Tensor, weight: Tensor, bias: Tensor, penalty: float
) -> tuple[Tensor, Tensor]:
    """The op in plain torch, with ``penalty = ridge * width``."""
    missing = x.isnan()[..., None]
    basis = torch.tanh(torch.addcmul(bias, x[..., None].masked_fill(missing, 0), weight))
    basis = basis.masked_fill(missing, 0)  # [..., variables, width]
    coefficients = ridge_regression(basis, states, penalty)
    return (coefficients[..., None, :] @ basis).squeeze(-2), coefficients


def ridge_regression(basis: Tensor, target: Tensor, penalty: float | Tensor) -> Tensor:
    """``argmin_a |target - a @ basis|^2 + penalty |a|^2`` for ``basis`` [..., n, width]."""
    dual = basis.shape[-2] > basis.shape[-1]  # the same solution from the smaller system
    rows = basis.mT if dual else basis
    identity = torch.eye(rows.shape[-2], dtype=rows.dtype, device=rows.device)
    gram = rows @ rows.mT + penalty * identity
    right = target[..., None] if dual else basis @ target[..., None]
    if torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export():
        solution = _eliminate(gram, right, identity.bool())
    elif torch.compiler.is_compiling() or transformed():  # these derive backward themselves
        solution = _substitute(torch.linalg.cholesky_ex(gram).L, right)
    else:
        solution = _Solve.apply(gram, right, torch.linalg.cholesky_ex(gram.detach()).L)
    return (basis @ solution if dual else solution).squeeze(-1)


def _eliminate(gram: Tensor, right: Tensor, diagonal: Tensor) -> Tensor:
    """Gauss-Jordan elimination, since ONNX has no solver. A ridge's matrix needs no pivoting."""
    system = torch.cat([gram, right], -1)
    for pivot in range(gram.shape[-1]):
        row, column = system.narrow(-2, pivot, 1), system.narrow(-1, pivot, 1)
        row = row / row.narrow(-1, pivot, 1)
        system = row.where(diagonal[pivot, :, None], system - column * row)
    return system[..., -1:]


def _substitute(factor: Tensor, right: Tensor) -> Tensor:
    """What ``torch.cholesky_solve`` gives, without making the host wait for a GPU."""
    half = torch.linalg.solve_triangular(factor, right, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)


class _Solve(torch.autograd.Function):
    """Solves ``gram @ solution = right``. Backward is one more solve with the same factor."""

    @staticmethod
    def forward(ctx: Any, gram: Tensor, right: Tensor, factor: Tensor) -> Tensor:
        solution = _substitute(factor, right)
        ctx.save_for_backward(gram, solution, factor)
        return solution

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        gram, solution, factor = ctx.saved_tensors
        adjoint = _Solve.apply(gram, gradient, factor)
        return -adjoint * solution.mT, adjoint, None


def _check(states: Tensor, x: Tensor, weight: Tensor, bias: Tensor, ridge: float) -> None:
    if weight.ndim != 2 or bias.shape != weight.shape or weight.numel() == 0:
        raise ValueError(
            "weight and bias must both be [variables, width] and not empty, "
            f"not {list(weight.shape)} and {list(bias.shape)}"
        )
    variables, width = weight.shape
    if states.ndim == 0 or states.shape[-1] != width:
        raise ValueError(f"states must be [..., {width}] to match weight, not {list(states.shape)}")
    if x.shape != (*states.shape[:-1], variables):
        raise ValueError(
            f"x must be {[*states.shape[:-1], variables]} to match states and weight, "
            f"not {list(x.shape)}"
        )
    for name, tensor in (("states", states), ("x", x), ("weight", weight), ("bias", bias)):
        if not tensor.is_floating_point():
            raise TypeError(f"{name} must hold floats, not {tensor.dtype}; call .float() on it")
        if tensor.device != states.device:
            raise ValueError(f"{name} is on {tensor.device} but states is on {states.device}")
    if not ridge >= MIN_RIDGE:
        raise ValueError(f"ridge must be at least {MIN_RIDGE}, not {ridge}")


class _LeastSquares(FusedOp):
    name = "least_squares"
    arguments = "Tensor states, Tensor x, Tensor weight, Tensor bias, float penalty"
    results = ("fitted", "coefficients")
    extras = kept = ("factors",)  # the Cholesky factors' triangles
    differentiable = ("states", "x", "weight", "bias")
    saves_on_demand = True

    def reference(self, *arguments: Any) -> tuple[Tensor, ...]:
        return reference(*arguments)

    def allocate(self, buffers: Buffers) -> tuple[Tensor, ...]:
        states, x = buffers["states"], buffers["x"]
        order = torch.sym_min(*buffers["weight"].shape) if buffers["save"] else 0
        factors = x.new_empty((*x.shape[:-1], order * (order + 1) // 2))
        return states.new_empty(states.shape), x.new_empty(x.shape), factors

    def forward(self, buffers: Buffers, backend: str) -> None:
        if not buffers["save"]:
            buffers = buffers | {"factors": None}
        backends.module(backend).least_squares_forward(buffers, *_sizes(buffers))

    def backward(self, buffers: Buffers, wanted: Sequence[str], backend: str) -> Buffers:
        gradients = {name: torch.empty_like(buffers[name]) for name in self.differentiable}
        buffers |= {f"grad_{name}": gradient for name, gradient in gradients.items()}
        backends.module(backend).least_squares_backward(buffers, *_sizes(buffers))
        return gradients


def _sizes(buffers: Buffers) -> tuple[int, int, int, float, int]:
    variables, width = buffers["weight"].shape
    cells = buffers["x"].numel() // variables
    return cells, variables, width, buffers["penalty"], torch.get_num_threads()


_op = _LeastSquares()
