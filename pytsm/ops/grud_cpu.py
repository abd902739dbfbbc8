"""Calls the C++ GRU-D kernels. ``grud_cuda`` offers the same three functions."""

import torch
from torch import Tensor

from pytsm.ops import backends
from pytsm.ops.grud_reference import Inputs, Outputs, check_values


def saved_shape(inputs: Inputs, backend: str) -> tuple[int, ...]:
    """The shape of the float32 buffer that forward fills for backward. Sizes may be symbolic."""
    size, variables = inputs.weight_hh.shape[1], inputs.weight_ih.shape[1]
    width = backends.module(backend).grud_saved_width(int(variables), int(size))
    return inputs.x.shape[0] * inputs.x.shape[1], width


def forward(
    inputs: Inputs, forward_fill: bool, outputs: Outputs, saved: Tensor, backend: str
) -> None:
    """Fills ``outputs`` and ``saved``, skipping ``outputs.output`` or ``saved`` if it is empty."""
    buffers = inputs._asdict()
    buffers["output"] = outputs.output if outputs.output.numel() else None
    buffers["saved"] = saved if saved.numel() else None
    _, buffers["new_hidden"], buffers["new_last"], buffers["new_gap"], buffers["new_time"] = outputs
    settings = *_settings(inputs, forward_fill), outputs.time.dtype is torch.int64
    if not backends.module(backend).grud_forward(buffers, *settings):
        check_values(inputs)
        raise ValueError("times spans more than its dtype can subtract; use a coarser unit")


def backward(
    inputs: Inputs,
    forward_fill: bool,
    output: Tensor,
    saved: Tensor,
    upstream: tuple[Tensor | None, Tensor | None, Tensor | None],
    gradients: dict[str, Tensor],
    backend: str,
) -> None:
    """Fills ``gradients``, keyed by input, from those of the output, ``hidden`` and ``last``.

    It has every weight that is present, and ``x``, ``hidden`` and ``last`` where they are wanted.
    """
    buffers = inputs._asdict()
    buffers["output"], buffers["saved"] = output, saved
    buffers["grad_output"], buffers["grad_new_hidden"], buffers["grad_new_last"] = upstream
    buffers.update((f"grad_{name}", gradient) for name, gradient in gradients.items())
    backends.module(backend).grud_backward(buffers, *_settings(inputs, forward_fill))


def _settings(inputs: Inputs, forward_fill: bool) -> tuple[int, ...]:
    return *inputs.x.shape, inputs.weight_hh.shape[1], forward_fill, torch.get_num_threads()
