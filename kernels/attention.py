"""Ragged self-attention with an online softmax. :mod:`pytsm.ops.attention` gives the formula.

A program owns one tile of OWN steps of one head, and walks over the rest of its sequence WALK steps
at a time. The backward pass is two such walks, one for queries and one for keys and values, so it
needs no atomics and repeats bit for bit. Scores are float32 and in base 2.

    qkv [N,3,H,D]   out [N,H,D]   times [N]   decay [H]   log_total, delta [H,N]
"""

from typing import Any

import torch
import triton
import triton.language as tl

from pytsm.kernels.ragged import (
    find_tile,
    jit_for_any_batch,
    launch,
    load_block,
    load_vector,
    padded,
    store_block,
    store_vector,
    tile_count,
)

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _scores(
    products: tl.tensor,
    times: tl.tensor | None,
    decay: tl.tensor | None,
    own: tl.tensor,
    walked: tl.tensor,
    length: tl.tensor,
    DIM: tl.constexpr,
    DIRECTION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Scores [OWN,WALK] between the steps ``own`` and ``walked``, and the time between them.

    DIRECTION is -1 to see no later step, 1 to see no earlier one, 0 to see all.
    """
    scores = products * (LOG2_E * DIM**-0.5)
    gaps = 0.0
    if times is not None:
        own_times = tl.load(times + own, own < length, other=0.0)
        walked_times = tl.load(times + walked, walked < length, other=0.0)
        gaps = tl.abs(own_times[:, None] - walked_times[None, :])
        scores -= (tl.load(decay + tl.program_id(1)) * LOG2_E) * gaps
    visible = walked[None, :] < length
    if DIRECTION != 0:
        visible = visible & (DIRECTION * (walked[None, :] - own[:, None]) >= 0)
    return tl.where(visible, scores, float("-inf")), gaps


@triton.jit
def _keys_and_values(
    qkv: tl.tensor,
    row: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Of ``count`` rows from ``row`` on, for the head that ``qkv`` points at."""
    block = qkv + row * (3 * WIDTH)
    k = load_block(block + WIDTH, count, DIM, 3 * WIDTH, ROWS, PADDED)
    return k, load_block(block + 2 * WIDTH, count, DIM, 3 * WIDTH, ROWS, PADDED)


@jit_for_any_batch
def forward_kernel(
    qkv: tl.tensor,
    offsets: tl.tensor,
    times: tl.tensor | None,
    decay: tl.tensor | None,
    out: tl.tensor,
    log_total: tl.tensor,
    rows: tl.int64,
    sequences: tl.int64,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    OWN: tl.constexpr,
    WALK: tl.constexpr,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * DIM
    head = tl.program_id(1)
    start, length, first = find_tile(offsets, tl.program_id(0), rows, sequences, OWN)
    if first >= length:
        return
    if times is not None:
        times += start
    qkv += head * DIM
    row, count, own = start + first, length - first, first + tl.arange(0, OWN)

    q = load_block(qkv + row * (3 * WIDTH), count, DIM, 3 * WIDTH, OWN, PADDED)
    top = tl.full([OWN], float("-inf"), tl.float32)
    total = tl.zeros([OWN], tl.float32)
    mixed = tl.zeros([OWN, PADDED], tl.float32)
    for step in range(0, tl.minimum(first + OWN, length) if CAUSAL else length, WALK):
        k, v = _keys_and_values(qkv, start + step, length - step, DIM, WIDTH, WALK, PADDED)
        products = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        walked = step + tl.arange(0, WALK)
        if CAUSAL:
            # Zero times infinity is NaN, so a value that is not finite would reach earlier steps.
            # Its step gets NaN scores instead, which those steps mask.
            finite = tl.abs(v.to(tl.float32)) < float("inf")
            products += tl.sum(tl.where(finite, 0.0, float("nan")), 1)[None, :]
            v = tl.where(finite, v, tl.zeros_like(v))
        scores, _ = _scores(products, times, decay, own, walked, length, DIM, -CAUSAL)
        new_top = tl.maximum(top, tl.max(scores, 1))
        shrink, p = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
        total = total * shrink + tl.sum(p, 1)
        mixed = tl.dot(p.to(v.dtype), v, mixed * shrink[:, None], input_precision=PRECISION)
        top = new_top

    store_block(out + row * WIDTH + head * DIM, count, DIM, WIDTH, mixed / total[:, None])
    store_vector(log_total + head * rows + row, count, top + tl.log2(total))


@jit_for_any_batch
def query_backward_kernel(
    qkv: tl.tensor,
    offsets: tl.tensor,
    times: tl.tensor | None,
    decay: tl.tensor | None,
    out: tl.tensor,
    log_total: tl.tensor,
    grad_out: tl.tensor,
    delta: tl.tensor,
    grad_qkv: tl.tensor,
    grad_decay: tl.tensor,
    rows: tl.int64,
    sequences: tl.int64,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    OWN: tl.constexpr,
    WALK: tl.constexpr,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Writes the queries' gradient, each query's part of the decay's [H,N], and ``delta``."""
    WIDTH: tl.constexpr = HEADS * DIM
    head = tl.program_id(1)
    start, length, first = find_tile(offsets, tl.program_id(0), rows, sequences, OWN)
    if first >= length:
        return
    if times is not None:
        times += start
    qkv += head * DIM
    row, count, own = start + first, length - first, first + tl.arange(0, OWN)

    q = load_block(qkv + row * (3 * WIDTH), count, DIM, 3 * WIDTH, OWN, PADDED)
    mixed = load_block(out + row * WIDTH + head * DIM, count, DIM, WIDTH, OWN, PADDED)
    grad_mixed = load_block(grad_out + row * WIDTH + head * DIM, count, DIM, WIDTH, OWN, PADDED)
    own_log_total = load_vector(log_total + head * rows + row, count, OWN)
    own_delta = tl.sum(mixed.to(tl.float32) * grad_mixed.to(tl.float32), 1)
    store_vector(delta + head * rows + row, count, own_delta)

    grad_q = tl.zeros([OWN, PADDED], tl.float32)
    grad_rate = tl.zeros([OWN], tl.float32)
    for step in range(0, tl.minimum(first + OWN, length) if CAUSAL else length, WALK):
        k, v = _keys_and_values(qkv, start + step, length - step, DIM, WIDTH, WALK, PADDED)
        products = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        walked = step + tl.arange(0, WALK)
        scores, gaps = _scores(products, times, decay, own, walked, length, DIM, -CAUSAL)
        grad_p = tl.dot(grad_mixed, tl.trans(v), input_precision=PRECISION)
        grad_scores = tl.exp2(scores - own_log_total[:, None]) * (grad_p - own_delta[:, None])
        grad_q = tl.dot(grad_scores.to(k.dtype), k, grad_q, input_precision=PRECISION)
        if times is not None:
            grad_rate -= tl.sum(grad_scores * gaps, 1)

    grad_qkv += row * (3 * WIDTH) + head * DIM
    store_block(grad_qkv, count, DIM, 3 * WIDTH, grad_q * DIM**-0.5)
    if times is not None:
        store_vector(grad_decay + head * rows + row, count, grad_rate)


@jit_for_any_batch
def key_backward_kernel(
    qkv: tl.tensor,
    offsets: tl.tensor,
    times: tl.tensor | None,
    decay: tl.tensor | None,
    log_total: tl.tensor,
    grad_out: tl.tensor,
    delta: tl.tensor,
    grad_qkv: tl.tensor,
    rows: tl.int64,
    sequences: tl.int64,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    OWN: tl.constexpr,
    WALK: tl.constexpr,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Writes the keys' and values' gradients. Scores are transposed here: keys by queries."""
    WIDTH: tl.constexpr = HEADS * DIM
    head = tl.program_id(1)
    start, length, first = find_tile(offsets, tl.program_id(0), rows, sequences, OWN)
    if first >= length:
        return
    if times is not None:
        times += start
    qkv += head * DIM
    row, count, own = start + first, length - first, first + tl.arange(0, OWN)

    k, v = _keys_and_values(qkv, row, count, DIM, WIDTH, OWN, PADDED)
    grad_k = tl.zeros([OWN, PADDED], tl.float32)
    grad_v = tl.zeros([OWN, PADDED], tl.float32)
    for step in range(first if CAUSAL else 0, length, WALK):
        at, left = start + step, length - step
        q = load_block(qkv + at * (3 * WIDTH), left, DIM, 3 * WIDTH, WALK, PADDED)
        grad_mixed = load_block(grad_out + at * WIDTH + head * DIM, left, DIM, WIDTH, WALK, PADDED)
        products = tl.dot(k, tl.trans(q), input_precision=PRECISION)
        walked = step + tl.arange(0, WALK)
        scores, _ = _scores(products, times, decay, own, walked, length, DIM, CAUSAL)
        p = tl.exp2(scores - load_vector(log_total + head * rows + at, left, WALK)[None, :])
        grad_v = tl.dot(p.to(q.dtype), grad_mixed, grad_v, input_precision=PRECISION)
        grad_p = tl.dot(v, tl.trans(grad_mixed), input_precision=PRECISION)
        grad_scores = p * (grad_p - load_vector(delta + head * rows + at, left, WALK)[None, :])
        grad_k = tl.dot(grad_scores.to(q.dtype), q, grad_k, input_precision=PRECISION)

    grad_qkv += row * (3 * WIDTH) + head * DIM
    store_block(grad_qkv + WIDTH, count, DIM, 3 * WIDTH, grad_k * DIM**-0.5)
    store_block(grad_qkv + 2 * WIDTH, count, DIM, 3 * WIDTH, grad_v)


def _launch(kernel: Any, buffers: dict[str, Any]) -> None:
    qkv, sequences = buffers["qkv"], len(buffers["offsets"]) - 1
    rows, _, heads, dim = qkv.shape
    # Tiles depend on the width of a head alone, and fit the 99 KB of shared memory of sm_86.
    row_bytes = padded(dim) * qkv.element_size()
    own = 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16
    walk = 64 if row_bytes <= 128 else 32 if row_bytes <= 256 else 16
    if qkv.dtype == torch.float32:  # its split operands would spill from the registers
        walk = max(16, walk // 2)
    # Three TF32 products come close to float32; one is used only if torch's matmul may too.
    exact = qkv.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    launch(
        kernel,
        (tile_count(rows, sequences, own), heads),
        buffers,
        rows=rows,
        HEADS=heads,
        DIM=dim,
        PADDED=padded(dim),
        OWN=own,
        WALK=walk,
        CAUSAL=int(buffers["causal"]),
        PRECISION="tf32x3" if exact else "tf32",
        num_warps=4,
        num_stages=2,
    )


def forward(buffers: dict[str, Any]) -> None:
    """Fills ``out`` and ``log_total``. Buffers are contiguous and named as in the kernels."""
    _launch(forward_kernel, buffers)


def backward(buffers: dict[str, Any]) -> None:
    """Fills ``grad_qkv`` and ``grad_decay``."""
    buffers = {**buffers, "delta": torch.empty_like(buffers["log_total"])}
    _launch(query_backward_kernel, buffers)
    _launch(key_backward_kernel, buffers)
