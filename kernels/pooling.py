"""HiTANet's pooling, one sequence to a program. :mod:`pytsm.ops.pooling` gives the formula.

Everything is computed in float32, whatever the type of ``hidden``. Time features and keys stay in
registers; the backward pass builds them again.

    hidden [N,E]   ages [N]   query [B,S]   gate [B,2]   local_weight [E]
    time_weight, time_bias [F]   key_weight [S,F]   key_bias [S]   pooled [B,E]   weights [N,3]
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytsm.kernels.ragged import (
    find_sequence,
    jit_for_any_batch,
    launch,
    load_block,
    load_vector,
    padded,
    store_block,
    store_vector,
)

STEPS = tl.constexpr(16)  # visits taken at a time
MAX_PROGRAMS = 1024  # of the backward pass: each keeps its own sums for the parameters


@triton.jit
def _keys(
    ages: tl.tensor,
    time_weight: tl.tensor,
    time_bias: tl.tensor,
    key_weight: tl.tensor,
    key_bias: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Phases [STEPS,F], time features 1 - tanh(phase^2) [STEPS,F] and keys [STEPS,S]."""
    phases = ages[:, None] * time_weight[None, :] + time_bias[None, :]
    fading = tl.exp(-2 * phases * phases)
    features = 2 * fading / (1 + fading)
    keys = tl.dot(features, tl.trans(key_weight), input_precision="ieee") + key_bias[None, :]
    return phases, features, tl.where(keys < 0, 0.0, keys)


@triton.jit
def _shares(gate: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The softmax of two numbers."""
    lead = tl.load(gate) - tl.load(gate + 1)
    return tl.sigmoid(lead), tl.sigmoid(-lead)


@triton.jit
def _absorb(
    top: tl.tensor, total: tl.tensor, scores: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """One step of an online softmax: the largest score so far, and the total of e^(score - it)."""
    scores = tl.where(tl.arange(0, STEPS) < count, scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 0))
    return new_top, total * tl.exp(top - new_top) + tl.sum(tl.exp(scores - new_top), 0)


@triton.jit
def _softmax(scores: tl.tensor, count: tl.tensor, top: tl.tensor, total: tl.tensor) -> tl.tensor:
    visit = tl.arange(0, STEPS)
    return tl.exp(tl.load(scores + visit, visit < count, other=float("-inf")) - top) / total


@jit_for_any_batch
def forward_kernel(
    hidden: tl.tensor,
    offsets: tl.tensor,
    ages: tl.tensor,
    query: tl.tensor,
    gate: tl.tensor,
    local_weight: tl.tensor,
    time_weight: tl.tensor,
    time_bias: tl.tensor,
    key_weight: tl.tensor,
    key_bias: tl.tensor,
    scores: tl.tensor,
    pooled: tl.tensor,
    weights: tl.tensor,
    rows: tl.int64,
    sequences: tl.int64,
    E: tl.constexpr,
    F: tl.constexpr,
    S: tl.constexpr,
    PADDED_E: tl.constexpr,
    PADDED_F: tl.constexpr,
    PADDED_S: tl.constexpr,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    start, length = find_sequence(offsets, sequence, rows)
    w_local = load_vector(local_weight, E, PADDED_E)
    w_time, b_time = load_vector(time_weight, F, PADDED_F), load_vector(time_bias, F, PADDED_F)
    w_key = load_block(key_weight, S, F, F, PADDED_S, PADDED_F)
    b_key = load_vector(key_bias, S, PADDED_S)
    q = load_vector(query + sequence * S, S, PADDED_S) * S**-0.5

    local_top, global_top = float("-inf"), float("-inf")
    local_total, global_total = 0.0, 0.0
    for step in range(0, length, STEPS):
        row, count = start + step, length - step
        h = load_block(hidden + row * E, count, E, E, STEPS, PADDED_E).to(tl.float32)
        _, _, keys = _keys(load_vector(ages + row, count, STEPS), w_time, b_time, w_key, b_key)
        local_scores, global_scores = tl.sum(h * w_local[None, :], 1), tl.sum(keys * q[None, :], 1)
        store_vector(scores + row, count, local_scores)
        store_vector(scores + rows + row, count, global_scores)
        local_top, local_total = _absorb(local_top, local_total, local_scores, count)
        global_top, global_total = _absorb(global_top, global_total, global_scores, count)

    tl.debug_barrier()  # a thread may now read scores that another one wrote
    local_share, global_share = _shares(gate + 2 * sequence)
    mix = tl.zeros([PADDED_E], tl.float32)
    for step in range(0, length, STEPS):
        row, count = start + step, length - step
        alpha = _softmax(scores + row, count, local_top, local_total)
        beta = _softmax(scores + rows + row, count, global_top, global_total)
        fused = local_share * alpha + global_share * beta
        store_vector(weights + 3 * row, count, alpha, 3)
        store_vector(weights + 3 * row + 1, count, beta, 3)
        store_vector(weights + 3 * row + 2, count, fused, 3)
        h = load_block(hidden + row * E, count, E, E, STEPS, PADDED_E).to(tl.float32)
        mix += tl.sum(fused[:, None] * h, 0)
    store_vector(pooled + sequence * E, E, mix)


@triton.jit
def _upstream(
    weights: tl.tensor,
    grad_weights: tl.tensor,
    row: tl.tensor,
    count: tl.tensor,
    h: tl.tensor,
    grad_mix: tl.tensor,
    local_share: tl.tensor,
    global_share: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """alpha and beta of a block, and the gradients of alpha, beta and the fused weight."""
    weights, grad_weights = weights + 3 * row, grad_weights + 3 * row
    alpha, beta = load_vector(weights, count, STEPS, 3), load_vector(weights + 1, count, STEPS, 3)
    grad_fused = tl.sum(h * grad_mix[None, :], 1) + load_vector(grad_weights + 2, count, STEPS, 3)
    grad_alpha = local_share * grad_fused + load_vector(grad_weights, count, STEPS, 3)
    grad_beta = global_share * grad_fused + load_vector(grad_weights + 1, count, STEPS, 3)
    return alpha, beta, grad_alpha, grad_beta, grad_fused


@jit_for_any_batch
def backward_kernel(
    hidden: tl.tensor,
    offsets: tl.tensor,
    ages: tl.tensor,
    query: tl.tensor,
    gate: tl.tensor,
    local_weight: tl.tensor,
    time_weight: tl.tensor,
    time_bias: tl.tensor,
    key_weight: tl.tensor,
    key_bias: tl.tensor,
    weights: tl.tensor,
    grad_pooled: tl.tensor,
    grad_weights: tl.tensor,
    grad_hidden: tl.tensor,
    grad_query: tl.tensor,
    grad_gate: tl.tensor,
    grad_parameters: tl.tensor,
    rows: tl.int64,
    sequences: tl.int64,
    E: tl.constexpr,
    F: tl.constexpr,
    S: tl.constexpr,
    PADDED_E: tl.constexpr,
    PADDED_F: tl.constexpr,
    PADDED_S: tl.constexpr,
) -> None:
    """Each program's row of ``grad_parameters`` holds its sums for the five parameters in turn."""
    w_local = load_vector(local_weight, E, PADDED_E)
    w_time, b_time = load_vector(time_weight, F, PADDED_F), load_vector(time_bias, F, PADDED_F)
    w_key = load_block(key_weight, S, F, F, PADDED_S, PADDED_F)
    b_key = load_vector(key_bias, S, PADDED_S)
    grad_w_local = tl.zeros([PADDED_E], tl.float32)
    grad_w_time, grad_b_time = tl.zeros([PADDED_F], tl.float32), tl.zeros([PADDED_F], tl.float32)
    grad_w_key = tl.zeros([PADDED_S, PADDED_F], tl.float32)
    grad_b_key = tl.zeros([PADDED_S], tl.float32)

    program = tl.program_id(0).to(tl.int64)
    for sequence in range(program, sequences, tl.num_programs(0)):
        start, length = find_sequence(offsets, sequence, rows)
        q = load_vector(query + sequence * S, S, PADDED_S) * S**-0.5
        grad_mix = load_vector(grad_pooled + sequence * E, E, PADDED_E).to(tl.float32)
        local_share, global_share = _shares(gate + 2 * sequence)

        # Each softmax's backward pass starts from the mean of its incoming gradient.
        local_mean, global_mean, grad_lead = 0.0, 0.0, 0.0
        for step in range(0, length, STEPS):
            row, count = start + step, length - step
            h = load_block(hidden + row * E, count, E, E, STEPS, PADDED_E).to(tl.float32)
            alpha, beta, grad_alpha, grad_beta, grad_fused = _upstream(
                weights, grad_weights, row, count, h, grad_mix, local_share, global_share
            )
            local_mean += tl.sum(alpha * grad_alpha, 0)
            global_mean += tl.sum(beta * grad_beta, 0)
            grad_lead += tl.sum((alpha - beta) * grad_fused, 0) * local_share * global_share
        tl.store(grad_gate + 2 * sequence, grad_lead)
        tl.store(grad_gate + 2 * sequence + 1, -grad_lead)

        grad_q = tl.zeros([PADDED_S], tl.float32)
        for step in range(0, length, STEPS):
            row, count = start + step, length - step
            h = load_block(hidden + row * E, count, E, E, STEPS, PADDED_E).to(tl.float32)
            alpha, beta, grad_alpha, grad_beta, _ = _upstream(
                weights, grad_weights, row, count, h, grad_mix, local_share, global_share
            )
            grad_local = (alpha * (grad_alpha - local_mean))[:, None]
            grad_global = (beta * (grad_beta - global_mean))[:, None]
            fused = (local_share * alpha + global_share * beta)[:, None]
            grad_h = fused * grad_mix[None, :] + grad_local * w_local[None, :]
            store_block(grad_hidden + row * E, count, E, E, grad_h)
            grad_w_local += tl.sum(grad_local * h, 0)

            age = load_vector(ages + row, count, STEPS)
            phases, features, keys = _keys(age, w_time, b_time, w_key, b_key)
            grad_q += tl.sum(grad_global * keys, 0)
            grad_keys = tl.where(keys > 0, grad_global * q[None, :], 0.0)
            grad_b_key += tl.sum(grad_keys, 0)
            grad_w_key = tl.dot(tl.trans(grad_keys), features, grad_w_key, input_precision="ieee")
            grad_features = tl.dot(grad_keys, w_key, input_precision="ieee")
            grad_phases = grad_features * features * (features - 2) * 2 * phases
            grad_w_time += tl.sum(grad_phases * age[:, None], 0)
            grad_b_time += tl.sum(grad_phases, 0)
        store_vector(grad_query + sequence * S, S, grad_q * S**-0.5)

    sums = grad_parameters + program * (E + 2 * F + S * F + S)
    store_vector(sums, E, grad_w_local)
    store_vector(sums + E, F, grad_w_time)
    store_vector(sums + E + F, F, grad_b_time)
    store_block(sums + E + 2 * F, S, F, F, grad_w_key)
    store_vector(sums + E + 2 * F + S * F, S, grad_b_key)


def _launch(kernel: triton.JITFunction, programs: int, buffers: dict[str, Tensor]) -> None:
    rows, width = buffers["hidden"].shape
    key_size, features = buffers["key_weight"].shape
    launch(
        kernel,
        (programs,),
        buffers,
        rows=rows,
        E=width,
        F=features,
        S=key_size,
        PADDED_E=padded(width),
        PADDED_F=padded(features),
        PADDED_S=padded(key_size),
        num_warps=8,
        num_stages=1,
    )


def forward(buffers: dict[str, Tensor]) -> None:
    """Fills ``pooled`` and ``weights``. Buffers are contiguous and named as in the kernels."""
    scores = buffers["ages"].new_empty(2, len(buffers["ages"]))
    _launch(forward_kernel, len(buffers["query"]), {**buffers, "scores": scores})


def backward(buffers: dict[str, Tensor]) -> None:
    """Fills the gradients; ``grad_parameters`` is the five parameters', flattened and joined."""
    programs, total = min(len(buffers["query"]), MAX_PROGRAMS), buffers["grad_parameters"]
    sums = total.new_empty(programs, len(total))
    _launch(backward_kernel, programs, {**buffers, "grad_parameters": sums})
    torch.sum(sums, 0, out=total)
