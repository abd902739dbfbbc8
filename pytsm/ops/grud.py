"""The GRU-D op: one layer in one direction over whole sequences."""

import torch

from pytsm.ops import backends
from pytsm.ops.grud_autograd import fused
from pytsm.ops.grud_checks import CLOCK, check_weights, checked_data
from pytsm.ops.grud_reference import Inputs, Outputs, check_values, reference

__all__ = ["Inputs", "Outputs", "grud"]


def grud(inputs: Inputs, forward_fill: bool = False, sequence: bool = True) -> Outputs:
    """Runs the cell that ``grud_reference`` defines, on the fastest backend that is right.

    Without ``sequence`` only the state is wanted, and the output may be empty. Half-precision
    inputs are computed in float32; results have the weights' dtype, except the gaps and the time.
    """
    check_weights(inputs)
    return run_cell(inputs, forward_fill, sequence)


def run_cell(inputs: Inputs, forward_fill: bool, sequence: bool) -> Outputs:
    """:func:`grud` for a caller that made the weights itself, and so need not have them checked."""
    inputs = checked_data(inputs)
    dtype = inputs.weight_hh.dtype
    if dtype is torch.float16 or dtype is torch.bfloat16:
        wide = {
            n: t.float() for n, t in inputs._asdict().items() if t is not None and n not in CLOCK
        }
        output, hidden, last, gap, time = run_cell(inputs._replace(**wide), forward_fill, sequence)
        return Outputs(output.to(dtype), hidden.to(dtype), last.to(dtype), gap, time)

    device = "cpu" if inputs.x.is_cpu else inputs.x.device.type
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
