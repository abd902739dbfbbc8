"""A loop over the steps of a batch that stays a loop when it is exported to ONNX."""

from collections.abc import Callable

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]


def scan(
    step: Callable[[Tensors, Tensors], tuple[Tensors, Tensors]], state: Tensors, inputs: Tensors
) -> tuple[Tensors, Tensors]:
    """Runs ``state, outputs = step(state, inputs at one step)`` along ``inputs`` [B,T,...].

    Returns the last state, and the outputs stacked as [B,T,...]. T must be at least 1.
    """
    if torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export():
        # torch's operator takes no result that shares its memory with another tensor.
        def copying(state: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
            state, outputs = step(state, now)
            return _copies(state), _copies(outputs)

        with torch.no_grad():  # or the exporter spends seconds on a backward loop, and drops it
            return torch._higher_order_ops.scan(copying, _copies(state), inputs, dim=1)
    each_step = []
    for now in zip(*(tensor.unbind(1) for tensor in inputs), strict=True):
        state, outputs = step(state, now)
        each_step.append(outputs)
    return state, tuple(torch.stack(output, 1) for output in zip(*each_step, strict=True))


def _copies(tensors: Tensors) -> Tensors:
    return tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors)
