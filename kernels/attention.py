"""Ragged self-attention with an online softmax. :mod:`pytsm.ops.attention` gives the formula.

A program owns one tile of OWN steps of one head, and walks over the rest of its sequence WALK steps
at a time. The backward pass is two such walks, one for queries and one for keys and values, so it
needs no atomics and repeats bit for bit. Scores are float32 and in base 2. A "source" says where a
block lies: it is a tuple of the block's address, its number of real rows, and their stride.

    qkv [N,3,H,D]   out [N,H,D]   times [N]   decay [H]   log_total, delta [H,N]
"""

from typing import Any, NamedTuple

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
CHUNK = tl.constexpr(32)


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
def _load(
    source: tl.tuple, DIM: tl.constexpr, ROWS: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    return load_block(source[0], source[1], DIM, source[2], ROWS, PADDED)


@triton.jit
def _products(
    own: tl.tensor,
    walked: tl.tensor,
    own_source: tl.tuple,
    walked_source: tl.tuple,
    DIM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """``own`` times the transpose of ``walked``, [OWN,WALK].

    A float32 factor is split in two, and a wide one would then spill from the registers. So wide
    float32 blocks are read again from their sources, CHUNK columns at a time.
    """
    if own.dtype == tl.float32 and DIM > 2 * CHUNK:
        products = tl.zeros([own.shape[0], walked.shape[0]], tl.float32)
        for column in range(0, DIM, CHUNK):
            left = load_block(
                own_source[0] + column,
                own_source[1],
                DIM - column,
                own_source[2],
                own.shape[0],
                CHUNK,
            )
            right = load_block(
                walked_source[0] + column,
                walked_source[1],
                DIM - column,
                walked_source[2],
                walked.shape[0],
                CHUNK,
            )
            products = tl.dot(left, tl.trans(right), products, input_precision=PRECISION)
    else:
        products = tl.dot(own, tl.trans(walked), input_precision=PRECISION)
    return products


@triton.jit
def _sources(
    qkv: tl.tensor, row: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tuple, ...]:
    """Where one head's queries, keys and values lie, from ``row`` on. ``qkv`` points at it."""
    block = qkv + row * (3 * WIDTH)
    return (
        (block, count, 3 * WIDTH),
        (block + WIDTH, count, 3 * WIDTH),
        (block + 2 * WIDTH, count, 3 * WIDTH),
    )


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

    q_source = _sources(qkv, row, count, WIDTH)[0]
    q = _load(q_source, DIM, OWN, PADDED)
    top = tl.full([OWN], float("-inf"), tl.float32)
    total = tl.zeros([OWN], tl.float32)
    mixed = tl.zeros([OWN, PADDED], tl.float32)
    for step in range(0, tl.minimum(first + OWN, length) if CAUSAL else length, WALK):
        k_source, v_source = _sources(qkv, start + step, length - step, WIDTH)[1:]
        k, v = _load(k_source, DIM, WALK, PADDED), _load(v_source, DIM, WALK, PADDED)
        products = _products(q, k, q_source, k_source, DIM, PRECISION)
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

    q_source = _sources(qkv, row, count, WIDTH)[0]
    q = _load(q_source, DIM, OWN, PADDED)
    mixed = load_block(out + row * WIDTH + head * DIM, count, DIM, WIDTH, OWN, PADDED)
    grad_source = grad_out + row * WIDTH + head * DIM, count, WIDTH
    grad_mixed = _load(grad_source, DIM, OWN, PADDED)
    own_log_total = load_vector(log_total + head * rows + row, count, OWN)
    own_delta = tl.sum(mixed.to(tl.float32) * grad_mixed.to(tl.float32), 1)
    store_vector(delta + head * rows + row, count, own_delta)

    grad_q = tl.zeros([OWN, PADDED], tl.float32)
    grad_rate = tl.zeros([OWN], tl.float32)
    for step in range(0, tl.minimum(first + OWN, length) if CAUSAL else length, WALK):
        k_source, v_source = _sources(qkv, start + step, length - step, WIDTH)[1:]
        k, v = _load(k_source, DIM, WALK, PADDED), _load(v_source, DIM, WALK, PADDED)
        products = _products(q, k, q_source, k_source, DIM, PRECISION)
        walked = step + tl.arange(0, WALK)
        scores, gaps = _scores(products, times, decay, own, walked, length, DIM, -CAUSAL)
        grad_p = _products(grad_mixed, v, grad_source, v_source, DIM, PRECISION)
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

    k_source, v_source = _sources(qkv, row, count, WIDTH)[1:]
    k, v = _load(k_source, DIM, OWN, PADDED), _load(v_source, DIM, OWN, PADDED)
    grad_k = tl.zeros([OWN, PADDED], tl.float32)
    grad_v = tl.zeros([OWN, PADDED], tl.float32)
    for step in range(first if CAUSAL else 0, length, WALK):
        at, left = start + step, length - step
        q_source = _sources(qkv, at, left, WIDTH)[0]
        grad_source = grad_out + at * WIDTH + head * DIM, left, WIDTH
        q, grad_mixed = _load(q_source, DIM, WALK, PADDED), _load(grad_source, DIM, WALK, PADDED)
        products = _products(k, q, k_source, q_source, DIM, PRECISION)
        walked = step + tl.arange(0, WALK)
        scores, _ = _scores(products, times, decay, own, walked, length, DIM, CAUSAL)
        p = tl.exp2(scores - load_vector(log_total + head * rows + at, left, WALK)[None, :])
        grad_v = tl.dot(p.to(q.dtype), grad_mixed, grad_v, input_precision=PRECISION)
        grad_p = _products(v, grad_mixed, v_source, grad_source, DIM, PRECISION)
        grad_scores = p * (grad_p - load_vector(delta + head * rows + at, left, WALK)[None, :])
        grad_k = tl.dot(grad_scores.to(q.dtype), q, grad_k, input_precision=PRECISION)

    grad_qkv += row * (3 * WIDTH) + head * DIM
    store_block(grad_qkv + WIDTH, count, DIM, 3 * WIDTH, grad_k * DIM**-0.5)
    store_block(grad_qkv + 2 * WIDTH, count, DIM, 3 * WIDTH, grad_v)


class Tiles(NamedTuple):
    own: int  # the steps that a program owns
    walk: int  # the steps that it reads at a time
    warps: int


def choose_tiles(mean_length: float, dim: int, dtype: torch.dtype) -> Tiles:
    """Tiles that short sequences fill, and that fit the registers and sm_86's shared memory."""
    largest = 16 if mean_length <= 32 else 32 if mean_length <= 64 else 64
    row_bytes = padded(dim) * dtype.itemsize
    walked_bytes = 2048 if dtype == torch.float32 else 8192  # a float32 factor is split in two
    own = max(16, min(largest, 16384 // row_bytes))
    walk = max(16, min(largest, walked_bytes // row_bytes))
    if own <= 32 and own * row_bytes <= 4096:
        # Two warps suit a small tile, and avoid known faults of Triton 3.6's assembler on Hopper.
        return Tiles(own, walk, warps=2)
    return Tiles(own, walk, warps=4 if row_bytes <= 512 else 8)


def _launch(kernel: triton.JITFunction, buffers: dict[str, Any]) -> None:
    qkv, sequences = buffers["qkv"], len(buffers["offsets"]) - 1
    rows, _, heads, dim = qkv.shape
    own, walk, warps = choose_tiles(rows / max(sequences, 1), dim, qkv.dtype)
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
        num_warps=warps,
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
