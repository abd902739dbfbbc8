"""Ragged batches: sequence b is rows ``offsets[b]:offsets[b + 1]`` of one matrix, unpadded."""

from typing import Any

import torch
from torch import Tensor

from pytsm.ops.fused import in_plain_memory, transformed


def locate(offsets: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each row's sequence and its step in that sequence. ONNX has no ``searchsorted`` for this."""
    ends = offsets[1:].clamp(0, rows)
    marks = offsets.new_zeros(rows + 1).scatter_add(0, ends, torch.ones_like(ends))
    row = torch.arange(rows, device=offsets.device)
    owners = marks.cumsum(0).index_select(0, row).clamp(max=offsets.shape[0] - 2)
    return owners, row - offsets.index_select(0, owners)


def sum_by_owner(values: Tensor, owners: Tensor, sequences: int) -> Tensor:
    """[N,C] to [sequences,C]: the sum of each sequence's rows.

    ``index_add`` exports to ONNX's ScatterND, whose threads race in onnxruntime.
    """
    sums = values.new_zeros(sequences, values.shape[1])
    return sums.scatter_add(0, owners[:, None].expand_as(values), values)


class Padding:
    """Pads a ragged batch of ``rows`` rows to its longest sequence, for the references."""

    def __init__(self, offsets: Tensor, rows: int) -> None:
        self.lengths = offsets[1:] - offsets[:-1]
        longest: Any = torch.cat([self.lengths, self.lengths.new_zeros(1)]).max().item()
        torch._check(longest >= 0)
        # Two spare steps keep a traced size clear of 0 and 1, which torch treats apart.
        self.steps = torch.arange(longest + 2, device=offsets.device)
        self._places = locate(offsets, rows)

    def pad(self, values: Tensor) -> Tensor:
        """[N,...] to [B,T,...], with zeros in the padding."""
        blank = values.new_zeros(self.lengths.shape[0], self.steps.shape[0], *values.shape[1:])
        return blank.index_put(self._places, values)

    def unpad(self, values: Tensor) -> Tensor:
        """[B,T,...] to [N,...]."""
        return values[self._places]


def causal_product(weights: Tensor, values: Tensor) -> Tensor:
    """``weights`` [...,T,T], which are zero above the diagonal, times ``values`` [...,T,C].

    A value that is not finite gives NaN from its own step on. A plain product would spread it to
    the earlier steps too, since zero times infinity is NaN.
    """
    finite = values.isfinite()
    spoilt = (~finite).long().cumsum(-2) > 0
    return (weights @ values.where(finite, 0)).masked_fill(spoilt, torch.nan)


def is_eager(tensor: Tensor) -> bool:
    """Whether this is an ordinary tensor with data, and no compiler or transform is at work."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or transformed():
        return False
    return in_plain_memory([tensor])


def can_read(tensor: Tensor) -> bool:
    """Whether looking at values neither waits for a device nor breaks a trace."""
    return is_eager(tensor) and tensor.is_cpu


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
