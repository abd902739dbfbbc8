"""A dense layer on pytsm's own float32 product, which is faster than torch's on some CPUs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pytsm.ops import backends
from pytsm.ops.fused import Buffers, FusedOp

# Below these sizes, calling the kernel and packing the weight cost more than they save.
_MIN_ROWS, _MIN_PRODUCTS = 4, 2_000_000
_MIN_OUTPUTS = 16  # the kernel's vectors span outputs
_VECTORIZED = ("avx2", "avx512")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``torch.nn.functional.linear``, to which it leaves all but large float32 CPU products."""
    if _suits_kernel(x, weight, bias) and (backend := backends.choose("cpu")) in _VECTORIZED:
        return _linear(x, weight, bias, backend=backend)[0]
    return functional.linear(x, weight, bias)


def _suits_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if weight.dim() != 2:
        return False
    outputs, inputs = weight.shape
    if not torch.compiler.is_compiling():  # a compiled graph must serve every number of rows
        cells = x.numel()
        if cells * outputs < _MIN_PRODUCTS or cells < _MIN_ROWS * inputs:
            return False
    if outputs < _MIN_OUTPUTS or not inputs or x.dim() < 2 or x.shape[-1] != inputs:
        return False
    tensors = (x, weight) if bias is None else (x, weight, bias)
    return (
        all(t.dtype is torch.float32 and t.is_cpu and t.layout is torch.strided for t in tensors)
        and (bias is None or bias.shape == weight.shape[:1])
        and not torch.is_autocast_enabled("cpu")
    )


class _Linear(FusedOp):
    name = "linear"
    arguments = "Tensor x, Tensor weight, Tensor? bias"
    results = ("out",)
    differentiable = ("x", "weight", "bias")

    def reference(self, *arguments: Any) -> tuple[Tensor, ...]:
        return (functional.linear(*arguments),)

    def allocate(self, buffers: Buffers) -> tuple[Tensor, ...]:
        x = buffers["x"]
        return (x.new_empty((*x.shape[:-1], buffers["weight"].shape[0])),)

    def forward(self, buffers: Buffers, backend: str) -> None:
        backends.module(backend).linear_forward(buffers, *_sizes(buffers))

    def backward(self, buffers: Buffers, wanted: Sequence[str], backend: str) -> Buffers:
        names = {*wanted, "weight"} if "bias" in wanted else wanted
        gradients = {name: torch.empty_like(buffers[name]) for name in names}
        buffers.update((f"grad_{name}", gradient) for name, gradient in gradients.items())
        backends.module(backend).linear_backward(buffers, *_sizes(buffers))
        return gradients


def _sizes(buffers: Buffers) -> tuple[int, ...]:
    outputs, inputs = buffers["weight"].shape
    return buffers["x"].numel() // inputs, inputs, outputs, torch.get_num_threads()


_linear = _Linear()
