"""Exact search among packed binary codes by Hamming distance.

Hits are ordered by distance, then by row, on every backend.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_REFERENCE_CELLS = 1 << 24  # the largest piece of the distance matrix that the reference holds


class Filters(NamedTuple):
    """Which of N rows each of Q queries may return. ``times`` and ``groups`` need their partner."""

    live: Tensor | None = None  # uint8 [ceil(N/8)]: bit i % 8 of byte i // 8 admits row i
    times: Tensor | None = None  # int64 [N]
    before: Tensor | None = None  # int64 [Q]: admits rows with times < before
    groups: Tensor | None = None  # int64 [N]
    exclude_group: Tensor | None = None  # int64 [Q]: admits rows with groups != exclude_group


NO_FILTERS = Filters()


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
