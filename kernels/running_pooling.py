"""HiTANet's pooling at every step. :mod:`pytsm.ops.running_pooling` gives the formula.

A program walks one sequence a step at a time, in float32, with both running means in registers.
csrc/cpu/running_pooling.cpp takes the same walk and explains its backward pass.

    hidden, pooled [N,E]   scores, fades, shares [N]   rates [N,2]
"""

import triton
import triton.language as tl
from torch import Tensor

from pytsm.kernels.ragged import (
    find_sequence,
    jit_for_any_batch,
    launch,
    load_vector,
    padded,
    store_vector,
)


@jit_for_any_batch
def forward_kernel(
    hidden: tl.tensor,
    offsets: tl.tensor,
    scores: tl.tensor,
    fades: tl.tensor,
    shares: tl.tensor,
    pooled: tl.tensor,
    rates: tl.tensor,
    rows: tl.int64,
    sequences: tl.int64,
    E: tl.constexpr,
    PADDED_E: tl.constexpr,
) -> None:
    start, length = find_sequence(offsets, tl.program_id(0).to(tl.int64), rows)
    local_mean, global_mean = tl.zeros([PADDED_E], tl.float32), tl.zeros([PADDED_E], tl.float32)
    top, local_total, global_total = float("-inf"), 0.0, 0.0
    for step in range(length):
        row = start + step
        h = load_vector(hidden + row * E, E, PADDED_E).to(tl.float32)
        score, share = tl.load(scores + row), tl.load(shares + row)
        new_top = tl.maximum(top, score)
        odds = tl.exp(score - new_top)
        local_total = local_total * tl.exp(top - new_top) + odds
        global_total = global_total * tl.exp(-tl.load(fades + row)) + 1
        top, local_rate, global_rate = new_top, odds / local_total, 1 / global_total
        local_mean += local_rate * (h - local_mean)
        global_mean += global_rate * (h - global_mean)
        tl.store(rates + 2 * row, local_rate)
        tl.store(rates + 2 * row + 1, global_rate)
        store_vector(pooled + row * E, E, share * local_mean + (1 - share) * global_mean)


@jit_for_any_batch
def backward_kernel(
    hidden: tl.tensor,
    offsets: tl.tensor,
    shares: tl.tensor,
    rates: tl.tensor,
    grad_pooled: tl.tensor,
    matches: tl.tensor,
    grad_hidden: tl.tensor,
    grad_scores: tl.tensor,
    grad_fades: tl.tensor,
    grad_shares: tl.tensor,
    rows: tl.int64,
    sequences: tl.int64,
    E: tl.constexpr,
    PADDED_E: tl.constexpr,
) -> None:
    """``matches`` [N,2] is scratch, for each mean's product with the incoming gradient."""
    start, length = find_sequence(offsets, tl.program_id(0).to(tl.int64), rows)
    local_mean, global_mean = tl.zeros([PADDED_E], tl.float32), tl.zeros([PADDED_E], tl.float32)
    for step in range(length):
        row = start + step
        h = load_vector(hidden + row * E, E, PADDED_E).to(tl.float32)
        incoming = load_vector(grad_pooled + row * E, E, PADDED_E).to(tl.float32)
        local_mean += tl.load(rates + 2 * row) * (h - local_mean)
        global_mean += tl.load(rates + 2 * row + 1) * (h - global_mean)
        tl.store(matches + 2 * row, tl.sum(incoming * local_mean, 0))
        tl.store(matches + 2 * row + 1, tl.sum(incoming * global_mean, 0))

    tl.debug_barrier()  # a thread may now read matches that another one wrote
    grad_local, grad_global = tl.zeros([PADDED_E], tl.float32), tl.zeros([PADDED_E], tl.float32)
    local_baseline, global_baseline, grad_fade = 0.0, 0.0, 0.0
    for step in range(length):
        row = start + length - 1 - step
        h = load_vector(hidden + row * E, E, PADDED_E).to(tl.float32)
        incoming = load_vector(grad_pooled + row * E, E, PADDED_E).to(tl.float32)
        local_rate, global_rate = tl.load(rates + 2 * row), tl.load(rates + 2 * row + 1)
        local_match, global_match = tl.load(matches + 2 * row), tl.load(matches + 2 * row + 1)
        share = tl.load(shares + row)
        grad_local += share * incoming
        grad_global += (1 - share) * incoming
        local_baseline += share * local_match
        global_baseline += (1 - share) * global_match
        grad_fade += global_rate * (tl.sum(grad_global * h, 0) - global_baseline)
        store_vector(grad_hidden + row * E, E, local_rate * grad_local + global_rate * grad_global)
        tl.store(grad_scores + row, local_rate * (tl.sum(grad_local * h, 0) - local_baseline))
        tl.store(grad_fades + row, grad_fade)
        tl.store(grad_shares + row, local_match - global_match)
        grad_local -= local_rate * grad_local
        grad_global -= global_rate * grad_global
        local_baseline -= local_rate * local_baseline
        global_baseline -= global_rate * global_baseline


def _launch(kernel: triton.JITFunction, buffers: dict[str, Tensor]) -> None:
    rows, width = buffers["hidden"].shape
    warps = max(1, padded(width) // 512)  # one warp sums without a barrier
    programs = len(buffers["offsets"]) - 1
    launch(
        kernel, (programs,), buffers, rows=rows, E=width, PADDED_E=padded(width), num_warps=warps
    )


def forward(buffers: dict[str, Tensor]) -> None:
    """Fills ``pooled`` and ``rates``. Buffers are contiguous and named as in the kernels."""
    _launch(forward_kernel, buffers)


def backward(buffers: dict[str, Tensor]) -> None:
    """Fills the gradients of ``hidden``, ``scores``, ``fades`` and ``shares``."""
    rates = buffers["rates"]
    _launch(backward_kernel, {**buffers, "matches": rates.new_empty(rates.shape)})
