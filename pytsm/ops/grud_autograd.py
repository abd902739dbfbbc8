"""Joins the compiled GRU-D kernels to autograd, ``torch.compile`` and ``torch.export``."""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pytsm.ops import grud_cpu
from pytsm.ops.grud_reference import Inputs, Outputs, reference

_COUNT = len(Inputs._fields)
_WEIGHTS = [name for name in Inputs._fields[Inputs._fields.index("weight_ih") :] if name != "mean"]
_FUSED_GRADIENTS = frozenset(("x", "hidden", "last", *_WEIGHTS))
_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None)))


def _kernels(backend: str) -> ModuleType:
    return importlib.import_module("pytsm.ops.grud_cuda") if backend == "cuda" else grud_cpu


def _contiguous(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _allocate(inputs: Inputs, sequence: bool, save: bool, backend: str) -> tuple[Outputs, Tensor]:
    x = inputs.x
    batch, steps, variables = x.shape
    size = inputs.weight_hh.shape[1]
    outputs = Outputs(
        # Backward reads each step's previous state from the output.
        x.new_empty(batch, steps if sequence or save else 0, size),
        x.new_empty(batch, size),
        x.new_empty(batch, variables),
        x.new_empty(batch, variables),
        x.new_empty(batch, dtype=torch.float64 if inputs.times is None else inputs.times.dtype),
    )
    return outputs, x.new_empty(*_kernels(backend).saved_shape(inputs, backend) if save else (0,))


def _forward(*arguments: Any, clear: bool = False) -> tuple[Tensor, ...]:
    inputs = Inputs._make(_contiguous(arguments[:_COUNT]))
    forward_fill, sequence, save, backend = arguments[_COUNT:]
    outputs, saved = _allocate(inputs, sequence, save, backend)
    if clear and backend == "cuda":
        saved.zero_()
    elif clear and inputs.lengths is not None:
        saved[int(inputs.lengths.sum()) :].zero_()
    _kernels(backend).forward(inputs, forward_fill, outputs, saved, backend)
    return *outputs, saved


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    outputs, saved = _allocate(Inputs._make(arguments[:_COUNT]), *arguments[_COUNT + 1 :])
    return *outputs, saved


def _fake_backward(*arguments: Any) -> list[Tensor]:
    inputs, names = Inputs._make(arguments[:_COUNT]), arguments[-1].split()
    return [inputs.x.new_empty(*getattr(inputs, name).shape) for name in names]


def _backward(*arguments: Any) -> list[Tensor]:
    inputs = Inputs._make(_contiguous(arguments[:_COUNT]))
    output, saved, *upstream = _contiguous(arguments[_COUNT:-3])
    forward_fill, backend, names = arguments[-3:]
    if not saved.numel():  # traced under no_grad, as an export may be, and differentiated later
        output, *_, saved = _forward(*inputs, forward_fill, True, True, backend)
    gradients = _fake_backward(*arguments)
    named = dict(zip(names.split(), gradients, strict=True))
    _kernels(backend).backward(inputs, forward_fill, output, saved, tuple(upstream), named, backend)
    return gradients


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    sequence, _, _, gap, time, saved = output
    ctx.save_for_backward(*inputs[:_COUNT], sequence, saved)
    ctx.forward_fill, _, _, ctx.backend = inputs[_COUNT:]
    ctx.mark_non_differentiable(gap, time, saved)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    *tensors, output, saved = ctx.saved_tensors
    inputs = Inputs._make(tensors)
    upstream = (upstream[0] if output.numel() else None, *upstream[1:3])
    names = [name for name, needed in zip(Inputs._fields, ctx.needs_input_grad) if needed]  # noqa: B905
    if torch.is_grad_enabled() or not _FUSED_GRADIENTS.issuperset(names):
        gradients = _reference_gradients(inputs, ctx.forward_fill, upstream, names)
    else:
        names = [name for name in names if name in ("x", "hidden", "last")]
        names += [name for name in _WEIGHTS if getattr(inputs, name) is not None]
        run = _backward if _are_plain(upstream + inputs) else torch.ops.pytsm.grud_backward
        settings = ctx.forward_fill, ctx.backend, " ".join(names)
        gradients = run(*inputs, output, saved, *upstream, *settings)
    named = dict(zip(names, gradients, strict=True))
    return *(named.get(name) for name in Inputs._fields), None, None, None, None


def _reference_gradients(
    inputs: Inputs, forward_fill: bool, upstream: Sequence[Tensor | None], names: list[str]
) -> Sequence[Tensor | None]:
    """Gradients that can be differentiated again, or that the kernels do not give."""
    again = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(inputs.x.device.type, enabled=False):
        # Fresh views keep the gradients apart when one input was computed from another.
        views = {name: getattr(inputs, name).view_as(getattr(inputs, name)) for name in names}
        outputs = reference(inputs._replace(**views), forward_fill)
    pairs = [
        (output, gradient)
        for output, gradient in zip(outputs, upstream, strict=False)
        if gradient is not None and output.requires_grad
    ]
    if not pairs:
        return [None] * len(names)
    used, gradients = zip(*pairs, strict=True)
    return torch.autograd.grad(
        used, list(views.values()), gradients, create_graph=again, allow_unused=True
    )


_TENSORS = ", ".join(
    f"Tensor{'' if kind is Tensor else '?'} {name}" for name, kind in Inputs.__annotations__.items()
)
torch.library.define(
    "pytsm::grud",
    f"({_TENSORS}, bool forward_fill, bool sequence, bool save, str backend)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
torch.library.define(
    "pytsm::grud_backward",
    f"({_TENSORS}, Tensor output, Tensor saved, Tensor? grad_output, Tensor? grad_hidden,"
    " Tensor? grad_last, bool forward_fill, str backend, str names) -> Tensor[]",
)
# A registered op's results must repeat, so what the kernel leaves unwritten in `saved` is cleared.
torch.library.impl("pytsm::grud", "default", lambda *arguments: _forward(*arguments, clear=True))
torch.library.impl("pytsm::grud_backward", "default", _backward)
torch.library.register_fake("pytsm::grud", _fake_forward)
torch.library.register_fake("pytsm::grud_backward", _fake_backward)
torch.library.register_autograd("pytsm::grud", _differentiate, setup_context=_setup_context)


class _Eager(torch.autograd.Function):
    """The registered op without the dispatcher, which costs more than a small call's arithmetic."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        results = _forward(*arguments)
        _setup_context(ctx, arguments, results)
        return results

    backward = staticmethod(_differentiate)


def _are_plain(tensors: Sequence[Tensor | None]) -> bool:
    return _PLAIN.issuperset(map(type, tensors))


def fused(inputs: Inputs, forward_fill: bool, sequence: bool, backend: str) -> Outputs:
    """Runs the cell on float32 inputs. Without ``sequence`` the output may be empty."""
    save = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not _are_plain(inputs):
        run = torch.ops.pytsm.grud
    else:
        run = _Eager.apply if save else _forward
    return Outputs(*run(*inputs, forward_fill, sequence, save, backend)[:5])
