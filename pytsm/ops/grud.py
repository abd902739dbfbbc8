"""The GRU-D op: one layer in one direction over whole sequences."""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pytsm.ops import backends
from pytsm.ops.fused import Buffers, FusedOp, transformed
from pytsm.ops.grud_checks import CLOCK, check_weights, checked_data, weight_shapes
from pytsm.ops.grud_reference import Inputs, Outputs, check_values, reference

__all__ = ["Inputs", "Outputs", "grud"]

_PARAMETERS = tuple(name for name in weight_shapes(0, 0) if name != "mean")


def grud(inputs: Inputs, forward_fill: bool = False, sequence: bool = True) -> Outputs:
    """Runs the cell that ``grud_reference`` defines, on the fastest backend that is right.

    Without ``sequence`` only the state is wanted, and the output may be empty. Half-precision
    inputs are summed in float32; results have the weights' dtype, except the gaps and the time.
    """
    check_weights(inputs)
    return run_cell(inputs, forward_fill, sequence)


def run_cell(inputs: Inputs, forward_fill: bool, sequence: bool) -> Outputs:
    """:func:`grud` for a caller that made the weights itself, and so need not have them checked."""
    inputs = checked_data(inputs)
    dtype, device = inputs.weight_hh.dtype, "cpu" if inputs.x.is_cpu else inputs.x.device.type
    backend = "reference" if dtype is torch.float64 else backends.choose(device)
    bfloat16 = dtype is torch.bfloat16 or (
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") is torch.bfloat16
    )
    if dtype.itemsize > 2:
        return Outputs(*_grud(*inputs, forward_fill, sequence, bfloat16, backend=backend))
    named = inputs._asdict().items()
    wide = [t if t is None or name in CLOCK else t.float() for name, t in named]
    output, hidden, last, gap, time = _grud(
        *wide, forward_fill, sequence, bfloat16, backend=backend
    )
    return Outputs(output.to(dtype), hidden.to(dtype), last.to(dtype), gap, time)


class _GRUD(FusedOp):
    name = "grud"
    arguments = ", ".join(f"Tensor? {name}" for name in Inputs._fields)
    arguments += ", bool forward_fill, bool sequence, bool bfloat16"
    results = ("output", "new_hidden", "new_last", "new_gap", "new_time")
    constant = ("new_gap", "new_time")
    extras = ("saved",)
    kept = ("output", "saved")  # backward reads each step's previous state from the output
    differentiable = ("x", "hidden", "last", *_PARAMETERS)
    absent_gradients = saves_on_demand = True

    def reference(self, *arguments: Any) -> tuple[Tensor, ...]:
        inputs = Inputs(*arguments[:-3])
        if inputs.x.is_cpu and not (torch.compiler.is_compiling() or transformed()):
            check_values(inputs)
        return reference(inputs, arguments[-3])

    def allocate(self, buffers: Buffers) -> tuple[Tensor, ...]:
        x, times, save = buffers["x"], buffers["times"], buffers["save"]
        (batch, steps, variables), size = x.shape, buffers["weight_hh"].shape[1]
        width = 0
        if save and buffers["backend"] == "cuda":
            width = _cuda().saved_width(int(variables), int(size))
        elif save and buffers["backend"] != "reference":  # which is the meta device's
            width = backends.module("baseline").grud_saved_width(int(variables), int(size))
        return (
            x.new_empty(batch, steps if save or buffers["sequence"] else 0, size),
            x.new_empty(batch, size),
            x.new_empty(batch, variables),
            x.new_empty(batch, variables),
            x.new_empty(batch, dtype=torch.float64 if times is None else times.dtype),
            x.new_empty(batch * steps, width),
        )

    def clear(self, buffers: Buffers) -> None:
        if buffers["backend"] == "cuda":
            buffers["saved"].zero_()
        elif buffers["lengths"] is not None:
            buffers["saved"][int(buffers["lengths"].sum()) :].zero_()

    def forward(self, buffers: Buffers, backend: str) -> None:
        if not buffers["save"]:
            buffers["saved"] = None
            if not buffers["sequence"]:
                buffers["output"] = None
        if backend == "cuda":
            return _cuda().forward(buffers)
        integer_clock = buffers["new_time"].dtype is torch.int64
        if not backends.module(backend).grud_forward(buffers, *_settings(buffers), integer_clock):
            check_values(Inputs._make(map(buffers.get, Inputs._fields)))
            raise ValueError("times spans more than its dtype can subtract; use a coarser unit")

    def backward(self, buffers: Buffers, wanted: Sequence[str], backend: str) -> Buffers:
        if buffers["grad_output"] is not None and not buffers["grad_output"].numel():
            buffers["grad_output"] = None
        gradients = {}
        for name in (*_PARAMETERS, *(name for name in wanted if name not in _PARAMETERS)):
            if buffers[name] is not None:
                gradients[name] = buffers["grad_" + name] = torch.empty_like(buffers[name])
        if backend == "cuda":
            _cuda().backward(buffers)
        else:
            backends.module(backend).grud_backward(buffers, *_settings(buffers))
        return gradients


def _cuda() -> ModuleType:
    return importlib.import_module("pytsm.ops.grud_cuda")


def _settings(buffers: Buffers) -> tuple[int, ...]:
    sizes = *buffers["x"].shape, buffers["weight_hh"].shape[1]
    return *sizes, buffers["forward_fill"], buffers["bfloat16"], torch.get_num_threads()


_grud = _GRUD()
