"""Joins a kernel and its reference to autograd, ``torch.compile`` and ``torch.export``."""

import contextlib
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from pytsm.ops import backends

Buffers = dict[str, Any]  # an op's tensors and flags, by name

_PLAIN = (Tensor, torch.nn.Parameter, type(None), bool, int, float)


def transformed() -> bool:
    """Whether ``torch.func`` or forward-mode differentiation is at work."""
    active = torch._C._are_functorch_transforms_active()
    return active or torch.autograd.forward_ad._current_level >= 0


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


class FusedOp:
    """Subclass it and make one instance, which registers ``pytsm::NAME`` and ``NAME_backward``.

    Calling the instance runs the kernel where that is right. The reference takes over for
    ``torch.func``, second derivatives, ONNX, and gradients that the kernel does not give.
    """

    name: ClassVar[str]
    arguments: ClassVar[str]  # as in a schema; the first is a tensor on the op's device
    results: ClassVar[tuple[str, ...]]  # what the reference returns
    extras: ClassVar[tuple[str, ...]] = ()  # further outputs of the kernel, for backward alone
    kept: ClassVar[tuple[str, ...]] = ()  # the results and extras that backward reads
    differentiable: ClassVar[tuple[str, ...]]  # the arguments whose gradients the kernel gives

    def reference(self, *arguments: Any) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def allocate(self, buffers: Buffers) -> tuple[Tensor, ...]:
        """Empty results and extras for these arguments. Sizes may be symbolic."""
        raise NotImplementedError

    def forward(self, buffers: Buffers, backend: str) -> None:
        """Fills the results and extras. Every tensor is contiguous."""
        raise NotImplementedError

    def backward(self, buffers: Buffers, wanted: Sequence[str], backend: str) -> Buffers:
        """New gradients of the ``wanted`` arguments or more, given each ``grad_RESULT``."""
        raise NotImplementedError

    def __init__(self) -> None:
        self._names = [argument.split()[1] for argument in self.arguments.split(",")]
        self._outputs = self.results + self.extras
        self._later = [*self.kept, *(f"grad_{name}" for name in self.results)]
        forward, backward = f"pytsm::{self.name}", f"pytsm::{self.name}_backward"
        outputs = ", ".join("Tensor" for _ in self._outputs)
        later = ", ".join(f"Tensor {name}" for name in self._later)
        torch.library.define(forward, f"({self.arguments}, str backend) -> ({outputs})")
        torch.library.define(
            backward, f"({self.arguments}, {later}, str wanted, str backend) -> Tensor[]"
        )
        torch.library.impl(forward, "default", lambda *given: _unwrapped(self._forward(*given)))
        torch.library.impl(backward, "default", self._backward)
        torch.library.register_fake(forward, self._fake_forward)
        torch.library.register_fake(backward, self._fake_backward)
        torch.library.register_autograd(forward, self._differentiate, setup_context=self._save)

        def eager(ctx: Any, *given: Any) -> Any:
            outputs = _unwrapped(self._forward(*given))
            self._save(ctx, given, outputs)
            return outputs

        # The same op without the dispatcher, which costs more than a small call's arithmetic.
        methods = {"forward": staticmethod(eager), "backward": staticmethod(self._differentiate)}
        self._eager: Any = type(self.name.title(), (torch.autograd.Function,), methods)

    def __call__(self, *arguments: Any, backend: str) -> tuple[Tensor, ...]:
        compiling = torch.compiler.is_compiling()
        tracked = [
            name
            for name, argument in zip(self._names, arguments, strict=True)
            if isinstance(argument, Tensor) and argument.requires_grad and torch.is_grad_enabled()
        ]
        device = arguments[0].device
        if device.type != "meta" and (
            backend == "reference"
            or (torch.onnx.is_in_onnx_export() if compiling else transformed())
            or any(name not in self.differentiable for name in tracked)
        ):
            with without_autocast(device):
                return self.reference(*arguments)
        if compiling or device.type == "meta" or torch.jit.is_tracing() or not _plain(arguments):
            run = getattr(torch.ops.pytsm, self.name)
        else:
            run = self._eager.apply if tracked else self._forward
        return _wrapped(run(*arguments, backend))[: len(self.results)]

    def _forward(self, *given: Any) -> tuple[Tensor, ...]:
        buffers = _contiguous(self._names, given)
        outputs = self.allocate(buffers)
        buffers.update(zip(self._outputs, outputs, strict=True))
        self.forward(buffers, _runnable(given[-1], given[0]))
        return outputs

    def _backward(self, *given: Any) -> list[Tensor]:
        buffers, wanted = _contiguous(self._names + self._later, given), given[-2].split()
        gradients = self.backward(buffers, wanted, _runnable(given[-1], given[0]))
        return [gradients[name] for name in wanted]

    def _fake_forward(self, *given: Any) -> Any:
        return _unwrapped(self.allocate(dict(zip(self._names, given, strict=False))))

    def _fake_backward(self, *given: Any) -> list[Tensor]:
        named = dict(zip(self._names, given, strict=False))
        return [named[name].new_empty(named[name].shape) for name in given[-2].split()]

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        *arguments, ctx.backend = inputs
        outputs = dict(zip(self._outputs, _wrapped(output), strict=True))
        ctx.flags = [None if isinstance(argument, Tensor) else argument for argument in arguments]
        tensors = [argument if isinstance(argument, Tensor) else None for argument in arguments]
        ctx.save_for_backward(*tensors, *(outputs[name] for name in self.kept))
        ctx.mark_non_differentiable(*(outputs[name] for name in self.extras))

    def _differentiate(self, ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, upstream = ctx.saved_tensors, upstream[: len(self.results)]
        arguments = [t if flag is None else flag for flag, t in zip(ctx.flags, saved, strict=False)]
        needed = zip(self._names, ctx.needs_input_grad, strict=False)
        wanted = [name for name, needs in needed if needs]
        gradients: Sequence[Tensor]
        if (
            torch.is_grad_enabled()
            or transformed()
            or any(name not in self.differentiable for name in wanted)
        ):
            gradients = self._through_reference(arguments, wanted, upstream)
        else:
            given = (*arguments, *saved[len(arguments) :], *upstream)
            direct = _plain(given) and not given[0].is_meta
            run = self._backward if direct else getattr(torch.ops.pytsm, f"{self.name}_backward")
            gradients = run(*given, " ".join(wanted), ctx.backend)
        named = dict(zip(wanted, gradients, strict=True))
        return *(named.get(name) for name in self._names), None

    def _through_reference(
        self, arguments: list[Any], wanted: list[str], upstream: tuple[Tensor, ...]
    ) -> Sequence[Tensor]:
        named = dict(zip(self._names, arguments, strict=True))

        def of_wanted(*tensors: Tensor) -> tuple[Tensor, ...]:
            return self.reference(*(named | dict(zip(wanted, tensors, strict=True))).values())

        with without_autocast(arguments[0].device):
            return torch.func.vjp(of_wanted, *(named[name] for name in wanted))[1](upstream)


def _runnable(backend: str, tensor: Tensor) -> str:
    """An exported program names the instruction set of the CPU that made it, which may differ."""
    if tensor.is_cpu and backend != "triton" and backend not in backends.instruction_sets():
        return backends.instruction_sets()[-1]
    return backend


def _plain(arguments: Sequence[Any]) -> bool:
    return all(type(argument) in _PLAIN for argument in arguments)


def _contiguous(names: Sequence[str], values: Sequence[Any]) -> Buffers:
    pairs = zip(names, values, strict=False)
    return {name: v.contiguous() if isinstance(v, Tensor) else v for name, v in pairs}


def _wrapped(outputs: Any) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _unwrapped(outputs: tuple[Tensor, ...]) -> Any:
    """A registered op with one result returns a tensor, not a tuple."""
    return outputs if len(outputs) > 1 else outputs[0]
