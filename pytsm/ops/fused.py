"""Joins a kernel and its reference to autograd, ``torch.compile`` and ``torch.export``."""

import contextlib
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from itertools import compress
from operator import or_
from typing import Any, ClassVar

import torch
from torch import Tensor

from pytsm.ops import backends

Buffers = dict[str, Any]  # an op's tensors and flags, by name

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_keys = torch._C._dispatch_keys
# Any dispatch key beyond these marks a tensor whose memory does not simply hold its values.
_PLAIN_KEYS = ("CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutocastCPU", "AutocastCUDA")
_OTHER_KEYS = ~reduce(
    or_, (torch.DispatchKeySet(getattr(torch.DispatchKey, key)).raw_repr() for key in _PLAIN_KEYS)
)


def in_plain_memory(tensors: Iterable[Tensor | None]) -> bool:
    """Whether a kernel can read these tensors through their pointers.

    It cannot read subclasses, nor tensors that are meta, fake, sparse, batched, functional, lazily
    zero or lazily negated.
    """
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN_TYPES or _keys(tensor).raw_repr() & _OTHER_KEYS
        ):
            return False
    return True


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
    ``torch.func``, batched and second derivatives, ONNX, and gradients that the kernel does not
    give. Tensors that are not in plain memory go through torch's dispatcher, which hands the
    kernel their values, or calls no kernel if they have none.
    """

    name: ClassVar[str]
    arguments: ClassVar[str]  # as in a schema; tensors first, and the very first on the op's device
    results: ClassVar[tuple[str, ...]]  # what the reference returns
    constant: ClassVar[tuple[str, ...]] = ()  # results that no `differentiable` argument affects
    extras: ClassVar[tuple[str, ...]] = ()  # further outputs of the kernel, for backward alone
    kept: ClassVar[tuple[str, ...]] = ()  # the results and extras that backward reads
    differentiable: ClassVar[tuple[str, ...]]  # the arguments whose gradients the kernel gives
    absent_gradients: ClassVar[bool] = False  # an unused result's gradient is None, not zeros
    # With this, a last argument `save` is added, false where no backward follows. What is `kept`
    # may then be left empty.
    saves_on_demand: ClassVar[bool] = False

    def reference(self, *arguments: Any) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def allocate(self, buffers: Buffers) -> tuple[Tensor, ...]:
        """Empty results and extras for these arguments and ``backend``. Sizes may be symbolic."""
        raise NotImplementedError

    def forward(self, buffers: Buffers, backend: str) -> None:
        """Fills the results and extras. Every tensor is contiguous."""
        raise NotImplementedError

    def backward(self, buffers: Buffers, wanted: Sequence[str], backend: str) -> Buffers:
        """New gradients of at least the ``wanted`` arguments, from each ``grad_RESULT``."""
        raise NotImplementedError

    def clear(self, buffers: Buffers) -> None:
        """Zeroes what ``forward`` will leave unwritten: a registered op's outputs must repeat."""

    def __init__(self) -> None:
        schema = self.arguments + (", bool save" if self.saves_on_demand else "")
        kinds = {name: kind for kind, name in map(str.split, schema.split(","))}
        self._names = [*kinds, "backend"]
        self._tensors = [name for name, kind in kinds.items() if kind.startswith("Tensor")]
        self._outputs = self.results + self.extras
        self._varying = [name for name in self.results if name not in self.constant]
        self._later = [name for name in self._outputs if name in self.kept]
        self._later += [f"grad_{name}" for name in self._varying]
        self._differentiable = frozenset(self.differentiable)
        # Which outputs belong to each kind. Selecting by these is faster than by name.
        self._is_kept, self._is_varying = (
            [name in names for name in self._outputs] for names in (self.kept, self._varying)
        )
        self._is_constant = [not varies for varies in self._is_varying]

        forward, backward = f"pytsm::{self.name}", f"pytsm::{self.name}_backward"
        outputs = ", ".join("Tensor" for _ in self._outputs)
        later = ", ".join(f"Tensor? {name}" for name in self._later)
        torch.library.define(forward, f"({schema}, str backend) -> ({outputs})")
        torch.library.define(backward, f"({schema}, str backend, {later}, str wanted) -> Tensor[]")
        torch.library.impl(forward, "default", self._registered_forward)
        torch.library.impl(backward, "default", self._registered_backward)
        torch.library.register_fake(forward, self._fake_forward)
        torch.library.register_fake(backward, self._fake_backward)
        torch.library.register_autograd(forward, self._differentiate, setup_context=self._save)

        def eager(ctx: Any, *given: Any) -> Any:
            outputs = self._forward(given)
            self._save(ctx, given, outputs)
            return outputs

        # The same op without the dispatcher, which costs more than a small call's arithmetic.
        backward_of_eager = partial(self._differentiate, saved_are_plain=True)
        methods = {"forward": staticmethod(eager), "backward": staticmethod(backward_of_eager)}
        function = type(self.name.title(), (torch.autograd.Function,), methods)
        # Function.apply adds only support for torch.func, under which the reference runs.
        self._apply_eagerly = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def __call__(self, *arguments: Any, backend: str) -> tuple[Tensor, ...]:
        compiling, meta = torch.compiler.is_compiling(), arguments[0].is_meta
        tracked = []
        if torch.is_grad_enabled():
            named = zip(self._tensors, arguments, strict=False)
            tracked = [name for name, a in named if a is not None and a.requires_grad]
        if not meta and (
            backend == "reference"
            or (torch.onnx.is_in_onnx_export() if compiling else transformed())
            or not self._differentiable.issuperset(tracked)
        ):
            with without_autocast(arguments[0].device):
                return self.reference(*arguments)
        given = (
            (*arguments, len(tracked) > 0, backend)
            if self.saves_on_demand
            else (*arguments, backend)
        )
        if compiling or not _can_skip_dispatcher(arguments[: len(self._tensors)]):
            outputs = _wrapped(getattr(torch.ops.pytsm, self.name)(*map(_strided, given)))
        else:
            outputs = self._apply_eagerly(*given) if tracked else self._forward(given)
        return outputs[: len(self.results)]

    def _buffers(self, given: Sequence[Any]) -> Buffers:
        buffers = dict(zip(self._names, given, strict=False))
        for name in self._tensors:
            tensor = buffers[name]
            if tensor is not None and not tensor.is_contiguous():
                buffers[name] = tensor.contiguous()
        return buffers

    def _forward(self, given: Sequence[Any], clear: bool = False) -> tuple[Tensor, ...]:
        buffers = self._buffers(given)
        outputs = self.allocate(buffers)
        buffers.update(zip(self._outputs, outputs, strict=True))
        if clear:
            self.clear(buffers)
        self.forward(buffers, given[-1])
        return outputs

    def _backward(
        self, given: Sequence[Any], later: Sequence[Any], wanted: list[str]
    ) -> list[Tensor]:
        buffers = self._buffers(given)
        for name, tensor in zip(self._later, later, strict=True):
            buffers[name] = None if tensor is None else tensor.contiguous()
        gradients = self.backward(buffers, wanted, given[-1])
        return [gradients[name] for name in wanted]

    def _registered_forward(self, *given: Any) -> Any:
        return _unwrapped(self._forward(_runnable(given), clear=True))

    def _registered_backward(self, *given: Any) -> list[Tensor]:
        count = len(self._names)
        return self._backward(_runnable(given[:count]), given[count:-1], given[-1].split())

    def _fake_forward(self, *given: Any) -> Any:
        return _unwrapped(self.allocate(dict(zip(self._names, given, strict=True))))

    def _fake_backward(self, *given: Any) -> list[Tensor]:
        named = dict(zip(self._names, given, strict=False))
        return [named[name].new_empty(named[name].shape) for name in given[-1].split()]

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        outputs, count = _wrapped(output), len(self._tensors)
        ctx.flags = inputs[count:]
        ctx.save_for_backward(*inputs[:count], *compress(outputs, self._is_kept))
        ctx.mark_non_differentiable(*compress(outputs, self._is_constant))
        ctx.set_materialize_grads(not self.absent_gradients)

    def _differentiate(
        self, ctx: Any, *upstream: Any, saved_are_plain: bool = False
    ) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(self._tensors)
        given, kept = (*saved[:count], *ctx.flags), saved[count:]
        upstream = tuple(compress(upstream, self._is_varying))
        wanted = list(compress(self._names, ctx.needs_input_grad))
        direct = _can_skip_dispatcher(upstream if saved_are_plain else (*saved, *upstream))
        if not direct:
            upstream = tuple(map(_strided, upstream))
        gradients: Sequence[Tensor]
        if (
            torch.is_grad_enabled()
            or transformed()
            or not self._differentiable.issuperset(wanted)
            or (not direct and any(map(_is_batched, upstream)))
        ):
            named = dict(zip(self._names, given, strict=True))
            gradients = self._through_reference(named, wanted, upstream)
        else:
            if self.saves_on_demand and not given[-2]:  # exported under no_grad, and trained later
                outputs = getattr(torch.ops.pytsm, self.name)(*given[:-2], True, given[-1])
                kept = compress(outputs, self._is_kept)
            later = (*kept, *upstream)
            if direct:
                gradients = self._backward(_runnable(given), later, wanted)
            else:
                run = getattr(torch.ops.pytsm, f"{self.name}_backward")
                gradients = run(*given, *later, " ".join(wanted))
        return tuple(map(dict(zip(wanted, gradients, strict=True)).get, self._names))

    def _through_reference(
        self, named: Buffers, wanted: list[str], upstream: Sequence[Tensor | None]
    ) -> Sequence[Tensor]:
        arguments = {name: named[name] for name in self._names[: -1 - self.saves_on_demand]}
        pairs = zip(self._varying, upstream, strict=True)
        used = {name: gradient for name, gradient in pairs if gradient is not None}

        def of_wanted(*tensors: Tensor) -> dict[str, Tensor]:
            results = self.reference(
                *(arguments | dict(zip(wanted, tensors, strict=True))).values()
            )
            return {name: results[self.results.index(name)] for name in used}

        if not used:
            return [torch.zeros_like(named[name]) for name in wanted]
        with without_autocast(named[self._names[0]].device):
            return torch.func.vjp(of_wanted, *(named[name] for name in wanted))[1](used)


def _runnable(given: Sequence[Any]) -> Sequence[Any]:
    """An exported program names the instruction set of the CPU that made it, which may differ."""
    if given[-1] in ("avx2", "avx512") and given[-1] not in backends.instruction_sets():
        return *given[:-1], backends.instruction_sets()[-1]
    return given


def _can_skip_dispatcher(tensors: Sequence[Tensor | None]) -> bool:
    """A tracer or a dispatch mode, such as ``make_fx``'s, sees only registered ops."""
    watched = torch._C._is_tracing() or torch._C._len_torch_dispatch_stack()
    return not watched and in_plain_memory(tensors)


def _strided(argument: Any) -> Any:
    """The dispatcher does not convert sparse and oneDNN layouts by itself."""
    if isinstance(argument, Tensor) and argument.layout is not torch.strided:
        return argument.to_dense()
    return argument


def _is_batched(gradient: Tensor | None) -> bool:
    """Whether it comes from ``is_grads_batched=True``, which does not use ``torch.func``."""
    return gradient is not None and torch._C._functorch.is_legacy_batchedtensor(gradient)


def _wrapped(outputs: Any) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _unwrapped(outputs: tuple[Tensor, ...]) -> Any:
    """A registered op with one result returns a tensor, not a tuple."""
    return outputs if len(outputs) > 1 else outputs[0]
