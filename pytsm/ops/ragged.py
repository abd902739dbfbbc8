"""Ragged batches: sequence b is rows ``offsets[b]:offsets[b + 1]`` of one matrix, unpadded."""

import torch
from torch import Tensor

from pytsm.ops.fused import transformed


def locate(offsets: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each row's sequence and its step in that sequence."""
    row = torch.arange(rows, device=offsets.device)
    owners = torch.searchsorted(offsets[1:].contiguous(), row, right=True)
    owners = owners.clamp(max=offsets.shape[0] - 2)
    return owners, row - offsets.index_select(0, owners)


def can_read(tensor: Tensor) -> bool:
    """Whether looking at values neither waits for a device nor breaks a trace."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or transformed():
        return False
    return tensor.is_cpu and type(tensor) is Tensor


def check_offsets(offsets: Tensor, matrix: Tensor) -> None:
    """Checks what holds for every ragged op. Values are checked only where they can be read."""
    if offsets.dim() != 1 or offsets.shape[0] == 0 or offsets.dtype is not torch.int64:
        raise ValueError(
            f"offsets must be int64 [sequences + 1], not {offsets.dtype} {list(offsets.shape)}"
        )
    if can_read(offsets):
        values, rows = offsets.tolist(), matrix.shape[0]
        if values[0] != 0 or values[-1] != rows or values != sorted(values):
            raise ValueError(f"offsets must rise from 0 to the number of rows, {rows}")


def check_like(device: torch.device, **expected: tuple[Tensor, tuple[int, ...]]) -> None:
    """Checks ``name=(tensor, shape)`` pairs."""
    for name, (tensor, shape) in expected.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor of shape {list(shape)}, not {tensor!r:.40}")
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device} but should be on {device}; move it")


def subtract_times(later: Tensor, earlier: Tensor, dtype: torch.dtype) -> Tensor:
    """The difference in ``dtype``, taken before any digit of the clock is dropped."""
    if later.is_complex() or later.dtype is torch.bool:
        raise TypeError(f"times must be real numbers, not {later.dtype}")
    wide = torch.promote_types(later.dtype, dtype) if later.is_floating_point() else torch.int64
    return (later.to(wide) - earlier.to(wide)).to(dtype)
