"""Calls the CUDA Hamming kernels, whose method csrc/cuda/hamming.h describes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pytsm.ops.hamming_filters import Filters
from pytsm.ops.launch_cuda import launch

_LEAST_TILE_SHIFT = 3  # a thread scans 8 rows
_MOST_TILES_SHIFT = 18  # one block chooses among a query's tiles
_RANGE_HITS = 1000  # what a range search sizes its tiles for
_SORT_WARPS = 8192  # enough to fill any current GPU
_SORT_CELLS = 1 << 20  # wide codes have more distances to count, and get fewer warps
_WORKSPACE_BYTES = 1 << 28  # more queries than fit take turns
_MOST_QUERIES = 1 << 20  # keeps the grid's second axis within its limit


class _Search:
    """Some queries whose hits have been counted. ``k = 0`` asks for all within ``radius``."""

    def __init__(
        self, queries: Tensor, codes: Tensor, k: int, radius: int, filters: Filters, shift: int
    ) -> None:
        (rows, width), count = codes.shape, len(queries)
        tiles = ((rows - 1) >> shift) + 1
        capacity = min(k or tiles, tiles)
        warps = min(_SORT_WARPS, _SORT_CELLS // (radius + 1))
        segments = max(1, min(warps // count, (capacity << shift) // 256))
        self.sizes = rows, count, width, k, radius, shift, segments
        self.buffers = {
            name: None if tensor is None else tensor.contiguous()
            for name, tensor in dict(filters._asdict(), queries=queries, codes=codes).items()
        }
        counts = codes.new_empty(count * (radius + 1) * segments, dtype=torch.int64)
        self.buffers["counts"] = counts
        self.buffers["chosen"] = codes.new_empty((count, 2 + capacity), dtype=torch.int32)
        minima = codes.new_empty((count, tiles), dtype=torch.int32)
        launch("hamming_pass", dict(self.buffers, minima=minima), *self.sizes, 0)
        self.ends = counts.cumsum(0)

    def emit(self, *shape: int) -> tuple[Tensor, Tensor]:
        distances = self.ends.new_empty(shape, dtype=torch.int32)
        rows = self.ends.new_empty(shape)
        buffers = dict(self.buffers, ends=self.ends, distances=distances, rows=rows)
        launch("hamming_pass", buffers, *self.sizes, rows.numel())
        return distances, rows


def _searches(
    queries: Tensor, codes: Tensor, k: int, radius: int, filters: Filters
) -> Iterator[tuple[int, _Search]]:
    """Each turn's number of queries and its search."""
    # Tiles of sqrt(N/k) rows balance choosing among the tiles against reading k of them again.
    rows = len(codes)
    balanced = (rows // (k or _RANGE_HITS)).bit_length() // 2
    shift = max(balanced, _LEAST_TILE_SHIFT, (rows - 1).bit_length() - _MOST_TILES_SHIFT)
    bytes_per_query = 8 * (rows >> shift) + 16 * (radius + 1)
    turn = min(_MOST_QUERIES, max(1, _WORKSPACE_BYTES // bytes_per_query))
    if len(queries) <= turn:
        yield len(queries), _Search(queries, codes, k, radius, filters, shift)
        return
    for start in range(0, len(queries), turn):
        part = slice(start, start + turn)
        own = filters._replace(
            before=None if filters.before is None else filters.before[part],
            exclude_group=None if filters.exclude_group is None else filters.exclude_group[part],
        )
        yield len(queries[part]), _Search(queries[part], codes, k, radius, own, shift)


def _joined(parts: list[tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    return parts[0] if len(parts) == 1 else tuple(map(torch.cat, zip(*parts, strict=True)))


def topk(queries: Tensor, codes: Tensor, k: int, filters: Filters) -> tuple[Tensor, Tensor]:
    """What ``hamming.topk_reference`` returns, without waiting for the GPU."""
    searches = _searches(queries, codes, k, 8 * codes.shape[1], filters)
    distances, rows = _joined([search.emit(count, k) for count, search in searches])
    return distances, rows


def within(
    queries: Tensor, codes: Tensor, radius: int, filters: Filters
) -> tuple[Tensor, Tensor, Tensor]:
    """What ``hamming.within_reference`` returns. Waits to learn the size of the result."""
    parts: list[tuple[Tensor, ...]] = []
    total = 0
    for count, search in _searches(queries, codes, 0, min(radius, 8 * codes.shape[1]), filters):
        ends = search.ends.view(count, -1)[:, -1]
        hits = int(ends[-1])
        parts.append((ends + total, *search.emit(hits)))
        total += hits
    ends, distances, rows = _joined(parts)
    return torch.nn.functional.pad(ends, (1, 0)), distances, rows
