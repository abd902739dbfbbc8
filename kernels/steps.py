"""Finds the real steps of a padded batch in one launch. :mod:`pytsm.ops.steps` names the arrays.

Each program takes a run of rows, and adds up all the lengths itself to learn where that run begins.
Whatever the lengths hold, every index is written and is in range: the last row takes up any
difference between their sum and ``rows``, the number of real steps.
"""

from typing import Any

import triton
import triton.language as tl

from pytsm.kernels.ragged import launch

BLOCK = tl.constexpr(256)  # lengths or steps taken at a time
MAX_PROGRAMS = 1024
# These are cut from two buffers at places that vary with the batch.
_UNALIGNED = [
    *("times", "lengths", "offsets", "bounds", "owners", "places", "positions"),
    *("order", "inverse", "gaps", "elapsed", "ages", "faults"),
]


@triton.jit
def _add_up(
    lengths: tl.tensor, sequences: tl.tensor, longest: tl.tensor, stop: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The number of steps in the rows before ``stop``, and in all rows."""
    before, total = tl.zeros([BLOCK], tl.int64), tl.zeros([BLOCK], tl.int64)
    for first in range(0, sequences, BLOCK):
        row = first + tl.arange(0, BLOCK)
        length = tl.load(lengths + row, row < sequences, other=0)
        length = tl.minimum(tl.maximum(length, 0), longest)
        before += tl.where(row < stop, length, 0)
        total += length
    return tl.sum(before, 0), tl.sum(total, 0)


@triton.jit(
    do_not_specialize=["rows", "sequences", "longest"], do_not_specialize_on_alignment=_UNALIGNED
)
def forward_kernel(
    times: tl.tensor,
    lengths: tl.tensor,
    offsets: tl.tensor,
    bounds: tl.tensor,
    owners: tl.tensor,
    places: tl.tensor,
    positions: tl.tensor,
    order: tl.tensor,
    inverse: tl.tensor,
    gaps: tl.tensor,
    elapsed: tl.tensor,
    ages: tl.tensor,
    faults: tl.tensor,
    rows: tl.int64,
    sequences: tl.int64,
    longest: tl.int64,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    first_row = program * sequences // tl.num_programs(0)
    stop_row = (program + 1) * sequences // tl.num_programs(0)
    start, total = _add_up(lengths, sequences, longest, first_row)
    start = tl.minimum(start, rows)
    if program == 0:
        tl.store(offsets, 0)
        tl.store(bounds, 0)

    for row in range(first_row, stop_row):
        given = tl.load(lengths + row)
        length = tl.minimum(tl.maximum(given, 0), longest)
        stop = tl.where(row == sequences - 1, rows, tl.minimum(start + length, rows))
        good_length = (given == length) & (total == rows)
        row_times = times + row * longest
        first_time, last_time = tl.load(row_times), tl.load(row_times + tl.maximum(length - 1, 0))

        bad_steps = tl.zeros([BLOCK], tl.int32)
        for first in range(start, stop, BLOCK):
            at = first + tl.arange(0, BLOCK)
            real, step = at < stop, tl.minimum(at - start, longest - 1)
            now, before = tl.load(row_times + step), tl.load(row_times + tl.maximum(step - 1, 0))
            passed = tl.where(good_length, (now - first_time).to(tl.float32), float("nan"))
            good = (now >= before) & (passed >= 0) & (passed < float("inf"))
            bad_steps |= tl.where(real & ~good, 1, 0)
            tl.store(gaps + at, tl.where(good, (now - before).to(tl.float32), float("nan")), real)
            tl.store(elapsed + at, tl.where(good, passed, 0.0), real)
            tl.store(ages + at, (last_time - now).to(tl.float32), real)
            tl.store(owners + at, row, real)
            tl.store(places + at, row * longest + step, real)
            tl.store(positions + at, step, real)
            tl.store(inverse + at, at + row, real)
            tl.store(order + at + row, at, real)

        summary = rows + row
        tl.store(ages + summary, 0.0)
        tl.store(positions + summary, length)
        tl.store(inverse + summary, stop + row)
        tl.store(order + stop + row, summary)
        tl.store(offsets + row + 1, stop)
        tl.store(bounds + row + 1, stop + row + 1)
        tl.store(
            faults + row, tl.where(good_length & (tl.max(bad_steps, 0) == 0), 0.0, float("nan"))
        )
        start = stop


def forward(buffers: dict[str, Any]) -> None:
    """Fills the arrays. ``times`` has at least one row and one step."""
    programs = min(len(buffers["lengths"]), MAX_PROGRAMS)
    launch(forward_kernel, (programs,), buffers, rows=len(buffers["owners"]), num_warps=4)
