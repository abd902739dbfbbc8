"""The GRU-D op: one layer in one direction over whole sequences."""

import torch
from torch import Tensor

from pytsm.ops import backends
from pytsm.ops.grud_autograd import fused
from pytsm.ops.grud_reference import NO_TIME, Inputs, Outputs, check_values, reference

__all__ = ["Inputs", "Outputs", "grud"]

_CLOCK = ("times", "lengths", "time")


def grud(inputs: Inputs, forward_fill: bool = False, sequence: bool = True) -> Outputs:
    """Runs the cell that ``grud_reference`` defines, on the fastest backend that is right.

    Without ``sequence`` only the state is wanted, and the output may be empty. Half-precision
    inputs are computed in float32; results have the weights' dtype, except the gaps and the time.
    """
    if _check(inputs):
        inputs = _converted(inputs)
    dtype = inputs.weight_hh.dtype
    if dtype in (torch.float16, torch.bfloat16):
        wide = {
            n: t.float() for n, t in inputs._asdict().items() if t is not None and n not in _CLOCK
        }
        output, hidden, last, gap, time = grud(inputs._replace(**wide), forward_fill, sequence)
        return Outputs(output.to(dtype), hidden.to(dtype), last.to(dtype), gap, time)

    device = inputs.x.device.type
    backend = backends.choose(device) if dtype is torch.float32 else "reference"
    if backend != "reference" and not _needs_reference(inputs):
        return fused(inputs, forward_fill, sequence, backend)
    if device == "meta":
        return reference(inputs, forward_fill)
    if device == "cpu" and not (torch.compiler.is_compiling() or _transformed()):
        check_values(inputs)
    with torch.autocast(device, enabled=False):
        return reference(inputs, forward_fill)


def _transformed() -> bool:
    """Whether ``torch.func`` or forward-mode differentiation is at work."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def _needs_reference(inputs: Inputs) -> bool:
    """Whether a derivative or an export is wanted that the kernels do not give."""
    if torch.compiler.is_compiling():
        if torch.onnx.is_in_onnx_export():
            return True
    elif _transformed():
        return True
    if torch.is_grad_enabled():
        for constant in (inputs.times, inputs.keep, inputs.gap, inputs.time, inputs.mean):
            if constant is not None and constant.requires_grad:
                return True
    return False


def _check(inputs: Inputs) -> bool:
    """Checks shapes and devices. Returns whether some dtype is not yet what the cell takes."""
    x, weight_hh = inputs.x, inputs.weight_hh
    size, variables = weight_hh.shape[-1], inputs.weight_ih.shape[-1]
    if x.dim() != 3 or x.shape[2] != variables:
        raise ValueError(f"x must have shape [batch, steps, {variables}], not {list(x.shape)}")
    if (inputs.decay_x_weight is None) != (inputs.decay_x_bias is None) or (
        inputs.decay_h_weight is None
    ) != (inputs.decay_h_bias is None):
        raise ValueError("a decay needs both its weight and its bias")
    batch, steps, _ = x.shape
    paths = 1 + (inputs.weight_mh is not None) + (inputs.weight_dh is not None)
    real, clock = weight_hh.dtype, torch.float64
    if inputs.times is not None and inputs.times.dtype is torch.int64:
        clock = torch.int64
    row, gates, variable = (
        ((batch, variables), real),
        ((3 * size, variables), real),
        ((variables,), real),
    )
    expected = (
        ((batch, steps, variables), real),  # x
        ((batch, steps), clock),  # times
        ((batch,), torch.int64),  # lengths
        ((batch, paths * variables + size), real),  # keep
        ((batch, size), real),  # hidden
        row,  # last
        row,  # gap
        ((batch,), clock),  # time
        gates,  # weight_ih
        ((3 * size, size), real),  # weight_hh
        ((3 * size,), real),  # bias
        variable,  # mean
        gates,  # weight_mh
        gates,  # weight_dh
        variable,  # decay_x_weight
        variable,  # decay_x_bias
        ((size, variables), real),  # decay_h_weight
        ((size,), real),  # decay_h_bias
    )
    device, convert = weight_hh.device, False
    for name, tensor, (shape, dtype) in zip(Inputs._fields, inputs, expected, strict=True):
        if tensor is None:
            continue
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device} but the weights are on {device}")
        if tensor.dtype is not dtype:
            convert = True
    return convert


def _converted(inputs: Inputs) -> Inputs:
    """Widens what can be widened without loss, and refuses other dtypes."""
    dtype, device = inputs.weight_hh.dtype, inputs.x.device.type
    autocast = device != "meta" and torch.is_autocast_enabled(device)
    changed: dict[str, Tensor] = {}
    for name, tensor in inputs._asdict().items():
        if tensor is None or name in _CLOCK or tensor.dtype is dtype:
            continue
        if name == "gap" or (
            autocast
            and dtype.itemsize <= 4
            and tensor.dtype.itemsize <= 4
            and tensor.is_floating_point()
        ):
            changed[name] = tensor.to(torch.promote_types(dtype, torch.float32))
        else:
            raise TypeError(f"{name} is {tensor.dtype} but the weights are {dtype}; cast one")

    if inputs.lengths is not None:
        if inputs.lengths.is_floating_point() or inputs.lengths.dtype is torch.bool:
            raise TypeError(f"lengths must be integers, not {inputs.lengths.dtype}")
        changed["lengths"] = inputs.lengths.long()
    times, time = inputs.times, inputs.time
    if times is not None and (times.is_complex() or times.dtype is torch.bool):
        raise TypeError(f"times must be real numbers, not {times.dtype}")
    if times is not None and not any(
        t is not None and t.is_floating_point() for t in (times, time)
    ):
        changed["times"] = times.long()
        if time is not None:
            changed["time"] = time.long()
    else:
        if times is not None:
            changed["times"] = times.double()
        if time is not None:
            unset = time.isnan() if time.is_floating_point() else time == NO_TIME
            changed["time"] = torch.where(unset, torch.nan, time.double())
    return inputs._replace(**changed)
