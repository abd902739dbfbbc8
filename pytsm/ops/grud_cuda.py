"""Calls the CUDA GRU-D kernels on the buffers that ``grud`` has allocated."""

from functools import partial

import torch

from pytsm.ops import backends
from pytsm.ops.fused import Buffers
from pytsm.ops.launch_cuda import launch


def saved_width(variables: int, size: int) -> int:
    return backends.module("cuda").grud_saved_width(variables, size)


def forward(buffers: Buffers) -> None:
    if buffers["saved"] is None:  # the stages hand their results on through it
        batch, steps, variables = buffers["x"].shape
        width = saved_width(variables, buffers["weight_hh"].shape[1])
        buffers["saved"] = buffers["x"].new_empty(batch * steps, width)
    _launch("grud_forward", buffers, buffers["new_time"].dtype is torch.int64)


def backward(buffers: Buffers) -> None:
    _launch("grud_backward", buffers)


def _launch(function: str, buffers: Buffers, *flags: bool) -> None:
    x, size = buffers["x"], buffers["weight_hh"].shape[1]
    allocate = partial(x.new_empty, dtype=torch.uint8)
    launch(function, buffers, allocate, *x.shape, size, buffers["forward_fill"], *flags)
