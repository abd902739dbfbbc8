"""Exact search among packed binary codes by Hamming distance.

Hits are ordered by distance, then by row, on every backend.
"""

import operator
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from pytsm.ops import backends, hamming_cuda
from pytsm.ops.fused import in_plain_memory
from pytsm.ops.hamming_filters import NO_FILTERS, Filters
from pytsm.ops.ragged import can_read

# The k nearest codes, or all within a radius. Code that serves both calls that number the reach.
SearchKind = Literal["topk", "within"]

MAX_BITS = 32768
MAX_HITS = 2**31  # queries times k in one call
_SPARE_HITS = 1024  # k may always pass the number of codes by this much
_MAX_PADDING = 2**24  # and by more, while all the queries together get no more padding than this
_REFERENCE_CELLS = 1 << 24  # the largest piece of the distance matrix that the reference holds


def _unpack(packed: Tensor) -> Tensor:
    shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
    return ((packed[..., None] >> shifts) & 1).flatten(-2)


def _distance_rows(queries: Tensor, codes: Tensor, filters: Filters) -> Iterator[Tensor]:
    """The int32 [Q,N] distance matrix, a few queries at a time; bits + 1 where filtered out."""
    count, width = codes.shape
    ones = _unpack(torch.arange(256, device=codes.device).to(torch.uint8)[:, None]).sum(1).int()
    everyone = torch.arange(len(queries), device=codes.device)
    for part in everyone.split(max(1, _REFERENCE_CELLS // max(count, 1))):
        distances = codes.new_zeros((len(part), count), dtype=torch.int32)
        for byte in range(width):
            distances += ones[(queries[part, byte, None] ^ codes[:, byte]).int()]
        admitted = torch.ones_like(distances, dtype=torch.bool)
        if filters.live is not None:
            admitted &= _unpack(filters.live)[:count].bool()
        if filters.times is not None and filters.before is not None:
            admitted &= filters.times < filters.before[part, None]
        if filters.groups is not None and filters.exclude_group is not None:
            admitted &= filters.groups != filters.exclude_group[part, None]
        yield distances.masked_fill(~admitted, 8 * width + 1)


def topk_reference(
    queries: Tensor, codes: Tensor, k: int, filters: Filters = NO_FILTERS
) -> tuple[Tensor, Tensor]:
    """int32 distances and int64 rows, both [Q,k], padded with distance bits + 1 and row -1."""
    beyond = 8 * codes.shape[1] + 1
    distances, rows = [], []
    for matrix in _distance_rows(queries, codes, filters):
        padded = torch.nn.functional.pad(matrix, (0, max(0, k - len(codes))), value=beyond)
        ordered, order = padded.sort(dim=1, stable=True)
        distances.append(ordered[:, :k].clone())
        rows.append(order[:, :k].masked_fill(ordered[:, :k] == beyond, -1))
    return torch.cat(distances), torch.cat(rows)


def within_reference(
    queries: Tensor, codes: Tensor, radius: int, filters: Filters = NO_FILTERS
) -> tuple[Tensor, Tensor, Tensor]:
    """int64 offsets [Q+1], int32 distances and int64 rows of all hits at ``radius`` or nearer."""
    counts, distances, rows = [codes.new_zeros(1, dtype=torch.int64)], [], []
    for matrix in _distance_rows(queries, codes, filters):
        ordered, order = matrix.sort(dim=1, stable=True)
        near = ordered <= min(radius, 8 * codes.shape[1])
        counts.append(near.sum(1))
        distances.append(ordered[near])
        rows.append(order[near])
    return torch.cat(counts).cumsum(0), torch.cat(distances), torch.cat(rows)


def whole_number(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def checked_k(k: int, queries: int, codes: int) -> int:
    """``k`` as an int, unless the result would be too large, or huge and nearly all padding."""
    k = whole_number("k", k, 1)
    if k * max(queries, 1) > MAX_HITS:
        raise ValueError(f"queries times k must be at most {MAX_HITS:,}; ask for fewer at once")
    if k - codes > _SPARE_HITS and (k - codes) * queries > _MAX_PADDING:
        raise ValueError(f"k is {k:,}, but there are only {codes:,} codes; give a smaller k")
    return k


def _check(queries: Tensor, codes: Tensor, filters: Filters) -> None:
    for name, tensor in (("queries", queries), ("codes", codes)):
        if not isinstance(tensor, Tensor) or tensor.dtype != torch.uint8 or tensor.ndim != 2:
            raise TypeError(f"{name} must be a uint8 tensor [rows, bits / 8] of packed bits")
    count, width = codes.shape
    if queries.shape[1] != width or not 0 < width <= MAX_BITS // 8:
        raise ValueError(
            f"queries and codes must have one width of 1 to {MAX_BITS // 8} bytes, "
            f"not {queries.shape[1]} and {width}"
        )
    if queries.device != codes.device:
        raise ValueError(f"queries are on {queries.device} but codes are on {codes.device}")
    sizes = ((count + 7) // 8, count, queries.shape[0], count, queries.shape[0])
    for name, part, size in zip(Filters._fields, filters, sizes, strict=True):
        dtype = torch.uint8 if name == "live" else torch.int64
        if part is not None and (
            part.dtype != dtype or part.shape != (size,) or part.device != codes.device
        ):
            raise ValueError(f"filters.{name} must be {dtype} [{size}] on {codes.device}")
    if (filters.times is None) != (filters.before is None):
        raise ValueError("filters.times and filters.before must be given together")
    if (filters.groups is None) != (filters.exclude_group is None):
        raise ValueError("filters.groups and filters.exclude_group must be given together")


def _run(
    kind: SearchKind, queries: Tensor, codes: Tensor, reach: int, *parts: Tensor | None
) -> Any:
    backend = backends.choose(codes.device.type)
    queries, codes = queries.contiguous(), codes.contiguous()
    filters = Filters(*(part if part is None else part.contiguous() for part in parts))
    readable = in_plain_memory([queries, codes, *filters])
    if backend == "reference" or not readable or not len(queries) or not len(codes):
        reference = topk_reference if kind == "topk" else within_reference
        return reference(queries, codes, reach, filters)
    if backend == "cuda":
        search = hamming_cuda.topk if kind == "topk" else hamming_cuda.within
        return search(queries, codes, reach, filters)
    buffers = {"count": len(codes), "codes": codes, "queries": queries, **filters._asdict()}
    found = search_segments(backend, kind, (buffers,), buffers, reach)
    return tuple(map(torch.from_numpy, found))


def search_segments(
    backend: str,
    kind: SearchKind,
    segments: tuple[dict[str, Any], ...],
    question: dict[str, Any],
    reach: int,
    force_tables: bool = False,
) -> tuple[np.ndarray, ...]:
    """The CPU kernel, on the buffers that csrc/cpu/hamming.h names. Rows span the segments."""
    native = backends.module(backend)
    search = native.hamming_topk if kind == "topk" else native.hamming_within
    count, width = question["queries"].shape
    return search(segments, question, count, width, reach, torch.get_num_threads(), force_tables)


def _register(kind: SearchKind, results: str) -> None:
    def shapes(queries: Tensor, codes: Tensor, reach: int, *_: Tensor | None) -> tuple[Tensor, ...]:
        count = queries.shape[0]
        size = (count, reach) if kind == "topk" else (torch.library.get_ctx().new_dynamic_size(),)
        hits = [codes.new_empty(size, dtype=dtype) for dtype in (torch.int32, torch.int64)]
        offsets = [] if kind == "topk" else [codes.new_empty(count + 1, dtype=torch.int64)]
        return *offsets, *hits

    name = f"pytsm::hamming_{kind}"
    filters = ", ".join(f"Tensor? {field}" for field in Filters._fields)
    torch.library.define(name, f"(Tensor queries, Tensor codes, int reach, {filters}) -> {results}")
    torch.library.impl(name, "default", lambda *arguments: _run(kind, *arguments))
    torch.library.register_fake(name, shapes)


_register("topk", "(Tensor, Tensor)")
_register("within", "(Tensor, Tensor, Tensor)")


def _call(kind: SearchKind, *arguments: Any) -> Any:
    """Skips the dispatcher, which takes longer than a small scan, unless the call is traced."""
    if can_read(arguments[0]) and can_read(arguments[1]):
        return _run(kind, *arguments)
    return getattr(torch.ops.pytsm, f"hamming_{kind}")(*arguments)


def hamming_topk(
    queries: Tensor, codes: Tensor, k: int, filters: Filters = NO_FILTERS
) -> tuple[Tensor, Tensor]:
    """Finds the ``k`` nearest codes to each query by Hamming distance, without an index.

    Args:
        queries: uint8 [Q, bits/8] of packed bits.
        codes: uint8 [N, bits/8], on the same device.
        k: The number of hits for each query.
        filters: Which rows each query may return.

    Returns:
        int32 distances and int64 rows, both [Q, k], padded with ``bits + 1`` and -1.

    Example:
        >>> distances, rows = pytsm.ops.hamming_topk(codes[:3], codes, k=5)
    """
    _check(queries, codes, filters)
    return _call("topk", queries, codes, checked_k(k, queries.shape[0], codes.shape[0]), *filters)


def hamming_within(
    queries: Tensor, codes: Tensor, radius: int, filters: Filters = NO_FILTERS
) -> tuple[Tensor, Tensor, Tensor]:
    """Finds every code within a Hamming distance of each query, without an index.

    Args:
        queries: uint8 [Q, bits/8] of packed bits.
        codes: uint8 [N, bits/8], on the same device.
        radius: The greatest distance of a hit.
        filters: Which rows each query may return.

    Returns:
        ``(offsets, distances, rows)``. Query i's hits stand at ``offsets[i]:offsets[i + 1]``.

    Example:
        >>> offsets, distances, rows = pytsm.ops.hamming_within(codes[:3], codes, radius=8)
    """
    _check(queries, codes, filters)
    radius = min(whole_number("radius", radius, 0), 8 * codes.shape[1])
    return _call("within", queries, codes, radius, *filters)
