"""Checks the shapes, devices and dtypes of GRU-D's inputs. Reads no values."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pytsm.ops.grud_reference import NO_TIME, Inputs
from pytsm.ops.sparse import SparseValues

CLOCK = ("times", "lengths", "time")  # the inputs that do not share the weights' dtype
_Expected = tuple[str, Tensor | None, tuple[int, ...], torch.dtype]


def _other_dtypes(expected: Iterable[_Expected], device: torch.device) -> list[str]:
    """Refuses a wrong shape or device, and names the tensors whose dtype differs."""
    names = []
    for name, tensor, shape, dtype in expected:
        if tensor is None:
            continue
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device} but the weights are on {device}")
        if tensor.dtype is not dtype:
            names.append(name)
    return names


def check_weights(inputs: Inputs) -> None:
    """Refuses weights that do not fit together."""
    size, variables = inputs.weight_hh.shape[-1], inputs.weight_ih.shape[-1]
    for decay in ("decay_x", "decay_h"):
        if (getattr(inputs, f"{decay}_weight") is None) != (
            getattr(inputs, f"{decay}_bias") is None
        ):
            raise ValueError(f"{decay}_weight and {decay}_bias go together")
    shapes = weight_shapes(variables, size)
    dtype = inputs.weight_hh.dtype
    expected = [(name, getattr(inputs, name), shape, dtype) for name, shape in shapes.items()]
    if names := _other_dtypes(expected, inputs.weight_hh.device):
        raise TypeError(f"{names[0]} must have weight_hh's dtype, {dtype}")


def weight_shapes(variables: int, size: int) -> dict[str, tuple[int, ...]]:
    """The shape of each weight, in the order of ``Inputs``."""
    return {
        "weight_ih": (3 * size, variables),
        "weight_hh": (3 * size, size),
        "bias": (3 * size,),
        "mean": (variables,),
        "weight_mh": (3 * size, variables),
        "weight_dh": (3 * size, variables),
        "decay_x_weight": (variables,),
        "decay_x_bias": (variables,),
        "decay_h_weight": (size, variables),
        "decay_h_bias": (size,),
    }


def checked_data(inputs: Inputs, sparse: bool) -> Inputs:
    """The inputs in the dtypes that the cell takes. Refuses data that does not fit the weights."""
    x, times, lengths, keep, hidden, last, gap, time, weight_ih, weight_hh = inputs[:10]
    size, variables = weight_hh.shape[1], weight_ih.shape[1]
    if x.dim() != 3:
        raise ValueError(f"x must have shape [batch, steps, {variables}], not {list(x.shape)}")
    batch, steps, _ = x.shape
    paths = 1 + (inputs.weight_mh is not None) + (inputs.weight_dh is not None)
    dtype = weight_hh.dtype
    clock = torch.int64 if times is not None and times.dtype is torch.int64 else torch.float64
    expected = (
        ("x", x, (batch, steps, 0 if sparse else variables), dtype),
        ("times", times, (batch, steps), clock),
        ("lengths", lengths, (batch,), torch.int64),
        ("keep", keep, (batch, paths * variables + size), dtype),
        ("hidden", hidden, (batch, size), dtype),
        ("last", last, (batch, variables), dtype),
        ("gap", gap, (batch, variables), dtype),
        ("time", time, (batch,), clock),
    )
    names = _other_dtypes(expected, weight_hh.device)
    if not names:
        return inputs
    changed = {
        name: _as_float(name, getattr(inputs, name), dtype) for name in names if name not in CLOCK
    }
    if lengths is not None and "lengths" in names:
        changed["lengths"] = _as_int64("lengths", lengths)
    times, time = _on_one_clock(times, time)
    return inputs._replace(times=times, time=time, **changed)


def checked_sparse(sparse: SparseValues, inputs: Inputs) -> SparseValues:
    """The same for measurements that stand in for ``inputs.x``."""
    values, columns, offsets = sparse
    dtype = inputs.weight_hh.dtype
    expected = (
        ("x.values", values, (values.numel(),), dtype),
        ("x.columns", columns, (values.numel(),), torch.int64),
        ("x.offsets", offsets, (offsets.numel(),), torch.int64),
    )
    if offsets.numel() < (2 if values.numel() else 1):
        raise ValueError("x.offsets must hold a leading 0, and then the end of each real step")
    if "x.values" in _other_dtypes(expected, inputs.weight_hh.device):
        values = _as_float("x.values", values, dtype)
    return SparseValues(values, _as_int64("x.columns", columns), _as_int64("x.offsets", offsets))


def _as_int64(name: str, tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() or tensor.dtype is torch.bool:
        raise TypeError(f"{name} must be integers, not {tensor.dtype}")
    return tensor.long()


def _as_float(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Gaps, which overflow float16, and autocast's mixed dtypes go to float32 or wider."""
    autocast = not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)
    narrow = tensor.is_floating_point() and max(dtype.itemsize, tensor.dtype.itemsize) <= 4
    if name == "gap" or (autocast and narrow):
        return tensor.to(torch.promote_types(dtype, torch.float32))
    raise TypeError(f"{name} is {tensor.dtype} but the weights are {dtype}; cast one of them")


def _on_one_clock(times: Tensor | None, time: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Both as int64 where both are integers, and otherwise as float64."""
    if times is not None:
        if times.is_complex() or times.dtype is torch.bool:
            raise TypeError(f"times must be real numbers, not {times.dtype}")
        if not times.is_floating_point() and (time is None or not time.is_floating_point()):
            return times.long(), None if time is None else time.long()
        times = times.double()
    if time is not None and not time.is_floating_point():
        time = torch.where(time == NO_TIME, torch.nan, time.double())
    return times, None if time is None else time.double()
