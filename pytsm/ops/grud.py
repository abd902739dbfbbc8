"""The GRU-D op: one layer in one direction over whole sequences."""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar

import torch
from torch import Tensor

from pytsm.ops import backends
from pytsm.ops.fused import Buffers, FusedOp, transformed
from pytsm.ops.grud_checks import CLOCK, check_weights, checked_data, checked_sparse, weight_shapes
from pytsm.ops.grud_reference import Inputs, Outputs, check_values, reference
from pytsm.ops.sparse import SparseValues

__all__ = ["Inputs", "Outputs", "grud"]

_PARAMETERS = tuple(name for name in weight_shapes(0, 0) if name != "mean")
_NOT_VALUES = (*CLOCK, "columns", "offsets")
_FLAGS = "bool forward_fill, bool sequence, bool bfloat16"
# What the sparse kernel pays for a measurement and a step, in cells of the dense one. Measured.
_MEASUREMENT_COST, _STEP_COST = 10, 70
_PADDING_COST = 20_000  # of the calls that check and pad the measurements, however few they are


def grud(inputs: Inputs, forward_fill: bool = False, sequence: bool = True) -> Outputs:
    """Runs the cell that ``grud_reference`` defines, on the fastest backend that is right.

    Args:
        inputs: The data, the starting state and the weights.
        forward_fill: Without an input decay, fills a gap with the last value instead of the mean.
        sequence: If false, only the state is wanted, and the output may be empty.

    Returns:
        The output and the state. They have the weights' dtype, except the gaps and the time.
        Half-precision inputs are summed in float32.
    """
    check_weights(inputs)
    return run_cell(inputs, forward_fill, sequence)


def run_cell(
    inputs: Inputs, forward_fill: bool, sequence: bool, sparse: SparseValues | None = None
) -> Outputs:
    """:func:`grud` for a caller that made the weights itself, and so need not have them checked.

    ``sparse``, if given, holds the values. ``inputs.x`` is then [B,T,0], and gives B and T alone.
    """
    if torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():
        raise RuntimeError("tracing would fix GRU-D's number of steps; export with dynamo=True")
    inputs = checked_data(inputs, sparse is not None)
    dtype, device = inputs.weight_hh.dtype, "cpu" if inputs.x.is_cpu else inputs.x.device.type
    backend = "reference" if dtype is torch.float64 else backends.choose(device)
    bfloat16 = dtype is torch.bfloat16 or (
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") is torch.bfloat16
    )
    op: _GRUD = _grud
    tensors: Sequence[Tensor | None] = inputs
    if sparse is not None:
        sparse = checked_sparse(sparse, inputs)
        if device == "cpu" and _sparse_kernel_wins(sparse, inputs):
            op, tensors = _sparse_grud, (*inputs, *sparse)
        else:
            tensors = _densified(inputs, sparse)
    if dtype.itemsize > 2:
        return Outputs(*op(*tensors, forward_fill, sequence, bfloat16, backend=backend))
    named = zip((*Inputs._fields, *SparseValues._fields), tensors, strict=False)
    wide = [t if t is None or name in _NOT_VALUES else t.float() for name, t in named]
    output, hidden, last, gap, time = op(*wide, forward_fill, sequence, bfloat16, backend=backend)
    return Outputs(output.to(dtype), hidden.to(dtype), last.to(dtype), gap, time)


def _sparse_kernel_wins(sparse: SparseValues, inputs: Inputs) -> bool:
    if inputs.weight_dh is not None:  # every gap reaches the gates, each under its own dropout
        return False
    if torch.compiler.is_compiling():  # one graph must serve every density
        return True
    (batch, steps, _), variables = inputs.x.shape, inputs.weight_ih.shape[1]
    if steps == 1:  # no larger than the state, and multiplied without rearranging the weights
        return False
    cost = _MEASUREMENT_COST * sparse.values.shape[0] + _STEP_COST * sparse.offsets.shape[0]
    return cost < _PADDING_COST + batch * steps * variables


def _densified(inputs: Inputs, sparse: SparseValues) -> Inputs:
    assert inputs.lengths is not None
    sizes = inputs.lengths, inputs.x.shape[1], inputs.weight_ih.shape[1]
    sparse.check(*sizes)
    return inputs._replace(x=sparse.dense(*sizes))


class _GRUD(FusedOp):
    name = "grud"
    arguments = "".join(f"Tensor? {name}, " for name in Inputs._fields) + _FLAGS
    results = ("output", "new_hidden", "new_last", "new_gap", "new_time")
    constant = ("new_gap", "new_time")
    extras: ClassVar[tuple[str, ...]] = ("saved",)
    kept: ClassVar[tuple[str, ...]] = ("output", "saved")  # the output holds the previous states
    differentiable: ClassVar[tuple[str, ...]] = ("x", "hidden", "last", *_PARAMETERS)
    absent_gradients = saves_on_demand = True

    def reference(self, *arguments: Any) -> tuple[Tensor, ...]:
        *tensors, forward_fill, _sequence, _bfloat16 = arguments
        inputs = Inputs(*tensors)
        if inputs.x.is_cpu and not (torch.compiler.is_compiling() or transformed()):
            check_values(inputs)
        return reference(inputs, forward_fill)

    def allocate(self, buffers: Buffers) -> tuple[Tensor, ...]:
        x, times, save = buffers["x"], buffers["times"], buffers["save"]
        batch, steps, dense_variables = x.shape
        variables, size = buffers["weight_ih"].shape[1], buffers["weight_hh"].shape[1]
        width = 0
        if save and buffers["backend"] == "cuda":
            width = _cuda().saved_width(int(variables), int(size))
        elif save and buffers["backend"] != "reference":  # the meta device has no kernel
            width = backends.module("baseline").grud_saved_width(int(dense_variables), int(size))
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
        kernel = getattr(backends.module(backend), f"{self.name}_forward")
        if not kernel(buffers, *self.settings(buffers), integer_clock):
            self.name_bad_value(buffers)
            raise ValueError("times spans more than its dtype can subtract; use a coarser unit")

    def backward(self, buffers: Buffers, wanted: Sequence[str], backend: str) -> Buffers:
        if buffers["grad_output"] is not None and not buffers["grad_output"].numel():
            buffers["grad_output"] = None
        gradients = {}
        for name in {*_PARAMETERS, *wanted}:  # the kernel writes every parameter's gradient
            if buffers[name] is not None:
                gradients[name] = buffers["grad_" + name] = torch.empty_like(buffers[name])
        if backend == "cuda":
            _cuda().backward(buffers)
        else:
            kernel = getattr(backends.module(backend), f"{self.name}_backward")
            kernel(buffers, *self.settings(buffers))
        return gradients

    def settings(self, buffers: Buffers) -> tuple[int, ...]:
        """What the CPU kernels take after the buffers."""
        batch, steps, _ = buffers["x"].shape
        sizes = batch, steps, buffers["weight_ih"].shape[1], buffers["weight_hh"].shape[1]
        return *sizes, buffers["forward_fill"], buffers["bfloat16"], torch.get_num_threads()

    def name_bad_value(self, buffers: Buffers) -> None:
        """Raises the error for the value that the kernel refused."""
        check_values(Inputs._make(map(buffers.get, Inputs._fields)))


class _SparseGRUD(_GRUD):
    name = "grud_sparse"
    arguments = "".join(f"Tensor? {name}, " for name in Inputs._fields + SparseValues._fields)
    arguments += _FLAGS
    extras = ("saved", "passed")  # the time before each real step
    kept = ("output", *extras)
    differentiable = ("values", "hidden", "last", *_PARAMETERS)

    def reference(self, *arguments: Any) -> tuple[Tensor, ...]:
        count = len(Inputs._fields)
        values, columns, offsets, *flags = arguments[count:]
        inputs = _densified(Inputs(*arguments[:count]), SparseValues(values, columns, offsets))
        return super().reference(*inputs, *flags)

    def allocate(self, buffers: Buffers) -> tuple[Tensor, ...]:
        passed = buffers["x"].new_empty(buffers["offsets"].shape[0] - 1)
        return *super().allocate(buffers), passed

    def settings(self, buffers: Buffers) -> tuple[int, ...]:
        return len(buffers["values"]), len(buffers["passed"]), *super().settings(buffers)

    def name_bad_value(self, buffers: Buffers) -> None:
        inputs = Inputs._make(map(buffers.get, Inputs._fields))
        sparse = SparseValues._make(map(buffers.get, SparseValues._fields))
        sparse.check(buffers["lengths"], inputs.x.shape[1], inputs.weight_ih.shape[1])
        check_values(inputs)


def _cuda() -> ModuleType:
    return importlib.import_module("pytsm.ops.grud_cuda")


_grud, _sparse_grud = _GRUD(), _SparseGRUD()
