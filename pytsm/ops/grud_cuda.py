"""Calls the CUDA GRU-D kernels, through the same three functions as ``grud_cpu``."""

from functools import partial

import torch
from torch import Tensor

from pytsm.ops.grud_cpu import saved_shape
from pytsm.ops.grud_reference import Inputs, Outputs
from pytsm.ops.launch_cuda import launch

__all__ = ["backward", "forward", "saved_shape"]


def forward(
    inputs: Inputs, forward_fill: bool, outputs: Outputs, saved: Tensor, backend: str
) -> None:
    if not saved.numel():  # the stages pass their results through it
        saved = saved.new_empty(saved_shape(inputs, backend))
    buffers = forward_buffers(inputs, outputs, saved)
    _launch("grud_forward", buffers, inputs, forward_fill, outputs.time.dtype is torch.int64)


def backward(
    inputs: Inputs,
    forward_fill: bool,
    output: Tensor,
    saved: Tensor,
    upstream: tuple[Tensor | None, Tensor | None, Tensor | None],
    gradients: dict[str, Tensor],
    backend: str,
) -> None:
    buffers = backward_buffers(inputs, output, saved, upstream, gradients)
    _launch("grud_backward", buffers, inputs, forward_fill)


def _launch(function: str, buffers: dict[str, Tensor | None], inputs: Inputs, *flags: bool) -> None:
    allocate = partial(inputs.x.new_empty, dtype=torch.uint8)
    launch(function, buffers, allocate, *inputs.x.shape, inputs.weight_hh.shape[1], *flags)


def forward_buffers(inputs: Inputs, outputs: Outputs, saved: Tensor) -> dict[str, Tensor | None]:
    buffers = inputs._asdict()
    buffers["output"] = outputs.output if outputs.output.numel() else None
    buffers["saved"] = saved
    _, buffers["new_hidden"], buffers["new_last"], buffers["new_gap"], buffers["new_time"] = outputs
    return buffers


def backward_buffers(
    inputs: Inputs,
    output: Tensor,
    saved: Tensor,
    upstream: tuple[Tensor | None, Tensor | None, Tensor | None],
    gradients: dict[str, Tensor],
) -> dict[str, Tensor | None]:
    buffers = dict(inputs._asdict(), output=output, saved=saved)
    buffers["grad_output"], buffers["grad_new_hidden"], buffers["grad_new_last"] = upstream
    return buffers | {f"grad_{name}": gradient for name, gradient in gradients.items()}
