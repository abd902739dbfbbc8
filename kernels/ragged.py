"""Addressing for ragged batches: sequence b is rows ``offsets[b]:offsets[b + 1]`` of a matrix.

Row numbers are 64-bit; steps within a sequence are 32-bit. Bounds are clamped to the matrix, so no
value in ``offsets`` leads to an access outside it.
"""

from typing import Any

import torch
import triton
import triton.language as tl

# Sizes that vary from batch to batch. Triton would otherwise compile again for 1 and for 16 n.
jit_for_any_batch = triton.jit(
    do_not_specialize=["rows", "sequences"], do_not_specialize_on_alignment=["offsets"]
)


def launch(
    kernel: triton.JITFunction, grid: tuple[int, ...], buffers: dict[str, Any], **settings: Any
) -> None:
    """Runs a kernel on those ``buffers`` that it names, on their device's current stream."""
    named = {name: buffers[name] for name in kernel.arg_names if name in buffers}
    offsets = buffers["offsets"]
    with torch.cuda.device_of(offsets):
        kernel[grid](**named, sequences=len(offsets) - 1, enable_fp_fusion=True, **settings)


def padded(size: int) -> int:
    """The block width that holds ``size`` columns: a power of two that ``tl.dot`` accepts."""
    return max(16, 1 << (size - 1).bit_length())


def tile_count(rows: int, sequences: int, block: int) -> int:
    """How many programs :func:`find_tile` needs: at most one idle one for each sequence."""
    return rows // block + sequences


@triton.jit
def find_sequence(
    offsets: tl.tensor, sequence: tl.tensor, rows: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A sequence's first row and its length."""
    start = tl.minimum(tl.maximum(tl.load(offsets + sequence), 0), rows)
    stop = tl.minimum(tl.maximum(tl.load(offsets + sequence + 1), start), rows)
    return start, (stop - start).to(tl.int32)


@triton.jit
def find_tile(
    offsets: tl.tensor, tile: tl.tensor, rows: tl.tensor, sequences: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first row and length of the sequence that owns a tile, and the tile's first step.

    Sequence b owns the tiles from ``offsets[b] // BLOCK + b`` on. The grid therefore follows from
    shapes alone, and one long sequence among short ones launches no programs for padding.
    """
    low, high = sequences * 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(offsets + middle) // BLOCK + middle <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    start, length = find_sequence(offsets, low, rows)
    first = tl.minimum(tl.maximum((tile - start // BLOCK - low) * BLOCK, 0), length)
    return start, length, first.to(tl.int32)


@triton.jit
def load_vector(
    pointer: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, STRIDE: tl.constexpr = 1
) -> tl.tensor:
    """``count`` numbers, then zeros: [BLOCK]."""
    index = tl.arange(0, BLOCK)
    return tl.load(pointer + index * STRIDE, index < count, other=0.0)


@triton.jit
def store_vector(
    pointer: tl.tensor, count: tl.tensor, values: tl.tensor, STRIDE: tl.constexpr = 1
) -> None:
    index = tl.arange(0, values.shape[0])
    tl.store(pointer + index * STRIDE, values.to(pointer.dtype.element_ty), index < count)


@triton.jit
def _cells(
    pointer: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return pointer + (row * stride + column), (row < count) & (column < width)


@triton.jit
def load_block(
    pointer: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """``count`` rows of ``width`` numbers, padded with zeros: [ROWS, COLUMNS]."""
    cells, inside = _cells(pointer, count, width, stride, ROWS, COLUMNS)
    return tl.load(cells, inside, other=0.0)


@triton.jit
def store_block(
    pointer: tl.tensor, count: tl.tensor, width: tl.tensor, stride: tl.tensor, values: tl.tensor
) -> None:
    cells, inside = _cells(pointer, count, width, stride, values.shape[0], values.shape[1])
    tl.store(cells, values.to(pointer.dtype.element_ty), inside)
