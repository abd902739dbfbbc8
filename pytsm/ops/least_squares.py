"""CAMELOT's least-squares attention: each state as a ridge regression on its step's variables."""

from typing import Any

import torch
from torch import Tensor

from pytsm.ops import backends

MIN_RIDGE = 1e-4  # below this, float32 rounding can outweigh the ridge


def least_squares_attention(
    states: Tensor, x: Tensor, weight: Tensor, bias: Tensor, ridge: float = 0.01
) -> tuple[Tensor, Tensor]:
    """Approximates each state by one basis vector per variable. At every step::

        R[f]         = tanh(weight[f] * x[f] + bias[f]), or zero where x[f] is NaN
        coefficients = argmin_a mean((state - a @ R) ** 2) + ridge * sum(a ** 2)
        fitted       = coefficients @ R

    ``states`` is [..., width], ``x`` is [..., variables], and ``weight`` and ``bias`` are
    [variables, width]. Returns ``fitted`` and ``coefficients``, shaped like ``states`` and ``x``.
    The solve runs in float32 or wider, under autocast too. The CPU kernel never stores R.
    """
    _check(states, x, weight, bias, ridge)
    result = torch.promote_types(states.dtype, weight.dtype)
    working = torch.promote_types(result, torch.float32)
    inputs = [tensor.to(working) for tensor in (states, x, weight, bias)]
    penalty = ridge * weight.shape[1]
    backend = backends.choose(states.device.type, gpu="reference")
    if backend == "reference" or working != torch.float32:
        fitted, coefficients = reference(inputs[0], inputs[1], inputs[2], inputs[3], penalty)
    else:
        fitted, coefficients, _ = torch.ops.pytsm.least_squares(*inputs, penalty, backend)
    return fitted.to(result), coefficients.to(result)


def reference(
    states: Tensor, x: Tensor, weight: Tensor, bias: Tensor, penalty: float
) -> tuple[Tensor, Tensor]:
    """The op in plain torch, with ``penalty = ridge * width``."""
    if states.device.type != "meta" and torch.is_autocast_enabled(states.device.type):
        with torch.autocast(states.device.type, enabled=False):
            return reference(states, x, weight, bias, penalty)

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
    factor = torch.linalg.cholesky_ex(rows @ rows.mT + penalty * identity).L
    if dual:
        return (basis @ torch.cholesky_solve(target[..., None], factor)).squeeze(-1)
    return torch.cholesky_solve(basis @ target[..., None], factor).squeeze(-1)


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


_INPUTS = ("states", "x", "weight", "bias")
_library = torch.library.Library("pytsm", "FRAGMENT")
_library.define(
    "least_squares(Tensor states, Tensor x, Tensor weight, Tensor bias, float penalty, str backend)"
    " -> (Tensor, Tensor, Tensor)"
)
_library.define(
    "least_squares_backward(Tensor grad_fitted, Tensor grad_coefficients, Tensor factors,"
    " Tensor states, Tensor x, Tensor weight, Tensor bias, float penalty, str backend)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)


def _launch(kernel: str, backend: str, penalty: float, buffers: dict[str, Tensor]) -> None:
    variables, width = buffers["weight"].shape
    cells = buffers["x"].numel() // variables
    buffers = {name: tensor.contiguous() for name, tensor in buffers.items()}
    run = getattr(backends.module(backend), kernel)
    run(buffers, cells, variables, width, penalty, torch.get_num_threads())


def _empty_solution(states: Tensor, x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
    order = torch.sym_min(*weight.shape)
    factors = x.new_empty((*x.shape[:-1], order * (order + 1) // 2))
    return states.new_empty(states.shape), x.new_empty(x.shape), factors


def _empty_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in arguments[3:7])


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    *inputs, penalty, backend = arguments
    outputs = _empty_solution(*inputs)
    names = (*_INPUTS, "fitted", "coefficients", "factors")
    buffers = dict(zip(names, (*inputs, *outputs), strict=True))
    _launch("least_squares_forward", backend, penalty, buffers)
    return outputs


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    *inputs, penalty, backend = arguments
    outputs = _empty_gradients(*inputs)
    names = ("grad_fitted", "grad_coefficients", "factors", *_INPUTS)
    names += tuple(f"grad_{name}" for name in _INPUTS)
    buffers = dict(zip(names, (*inputs, *outputs), strict=True))
    _launch("least_squares_backward", backend, penalty, buffers)
    return outputs


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.penalty, ctx.backend = inputs
    ctx.save_for_backward(output[2], *tensors)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)  # or a zero gradient as large as the factors is made


def _differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    factors, *inputs = ctx.saved_tensors
    upstream = tuple(
        torch.zeros_like(like) if grad is None else grad
        for grad, like in zip(grads[:2], inputs[:2], strict=True)
    )
    if torch.is_grad_enabled():  # create_graph: the gradient must be differentiable in turn
        pull_back = torch.func.vjp(lambda *tensors: reference(*tensors, ctx.penalty), *inputs)[1]
        return *pull_back(upstream), None, None
    backward = torch.ops.pytsm.least_squares_backward
    return *backward(*upstream, factors, *inputs, ctx.penalty, ctx.backend), None, None


_library.impl("least_squares", _forward, "CPU")
_library.impl("least_squares_backward", _backward, "CPU")
torch.library.register_fake("pytsm::least_squares", _empty_solution, lib=_library)
torch.library.register_fake("pytsm::least_squares_backward", _empty_gradients, lib=_library)
torch.library.register_autograd(
    "pytsm::least_squares", _differentiate, setup_context=_save, lib=_library
)
