"""Self-attention within each sequence of a ragged batch, optionally fading with time."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pytsm.ops import backends, ragged
from pytsm.ops.fused import Buffers, FusedOp

MAX_TRITON_HEAD = 256  # a wider head does not fit a GPU's shared memory, and takes the reference


def ragged_attention(
    qkv: Tensor,
    offsets: Tensor,
    times: Tensor | None = None,
    decay: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """Self-attention within each of several unpadded sequences, optionally fading with time.

    For head h, and steps i and j of one sequence::

        score[i, j] = q[i] . k[j] / sqrt(D) - decay[h] * |times[i] - times[j]|
        out[i]      = sum_j softmax_j(score[i, j]) v[j]          j <= i if causal

    The kernels never store the scores, so memory is linear in N. A gradient for ``times`` takes
    the reference, which does store them.

    Args:
        qkv: The queries, keys and values, [N,3,H,D].
        offsets: [B+1]. Sequence b is rows ``offsets[b]:offsets[b + 1]``.
        times: [N]. Give it together with ``decay``, or give neither.
        decay: [H], how fast each head's attention falls with time.
        causal: A step sees no later one. Not even a NaN or an infinity reaches an earlier step.

    Returns:
        ``out``, [N,H,D].

    Example:
        >>> out = ragged_attention(torch.randn(12, 3, 4, 16), torch.tensor([0, 5, 12]))
    """
    if qkv.dim() != 4 or qkv.shape[1] != 3 or 0 in qkv.shape[2:] or not qkv.is_floating_point():
        raise ValueError(
            f"qkv must be floats [rows, 3, heads, width], not {qkv.dtype} {list(qkv.shape)}"
        )
    if (times is None) != (decay is None):
        raise ValueError("times and decay make the time bias together; give both or neither")
    rows, _, heads, dim = qkv.shape
    ragged.check_offsets(offsets, qkv)
    ragged.check_like(qkv.device, offsets=(offsets, offsets.shape))
    exact = torch.promote_types(qkv.dtype, torch.float32)
    if times is not None and decay is not None:
        ragged.check_like(qkv.device, times=(times, (rows,)), decay=(decay, (heads,)))
        if times.dtype is not exact:
            _, steps = ragged.locate(offsets, rows)
            firsts = (torch.arange(rows, device=qkv.device) - steps).clamp(0, rows - 1)
            times = ragged.subtract_times(times, times.index_select(0, firsts), exact)
        decay = decay.to(exact)

    backend = backends.choose(qkv.device.type, gpu="triton")
    if exact is torch.float64 or (backend == "triton" and dim > MAX_TRITON_HEAD):
        backend = "reference"
    working = qkv if backend == "triton" else qkv.to(exact)
    return _attention(working, offsets, times, decay, causal, backend=backend)[0].to(qkv.dtype)


def reference(
    qkv: Tensor, offsets: Tensor, times: Tensor | None, decay: Tensor | None, causal: bool
) -> Tensor:
    """The op in plain torch, on sequences padded to the longest."""
    rows, _, heads, dim = qkv.shape
    padding = ragged.Padding(offsets, rows)
    step, exact = padding.steps, torch.promote_types(qkv.dtype, torch.float32)
    q, k, v = padding.pad(qkv.to(exact)).permute(2, 0, 3, 1, 4)
    scores = q @ k.transpose(2, 3) / dim**0.5  # [B,H,T,T]
    if times is not None and decay is not None:
        clock = padding.pad(times)[:, None]
        scores = scores - decay[:, None, None] * (clock[..., None] - clock[..., None, :]).abs()
    hidden = step >= padding.lengths.clamp(min=1)[:, None, None, None]
    if causal:
        hidden = hidden | (step > step[:, None])
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    mixed = ragged.causal_product(weights, v) if causal else weights @ v
    return padding.unpad(mixed.transpose(1, 2)).view(rows, heads, dim).to(qkv.dtype)


class _Attention(FusedOp):
    name = "attention"
    arguments = "Tensor qkv, Tensor offsets, Tensor? times, Tensor? decay, bool causal"
    results = ("out",)
    extras = ("log_total",)
    kept = ("out", "log_total")
    differentiable = ("qkv", "decay")

    def reference(self, *arguments: Any) -> tuple[Tensor, ...]:
        return (reference(*arguments),)

    def allocate(self, buffers: Buffers) -> tuple[Tensor, ...]:
        qkv = buffers["qkv"]
        rows, _, heads, dim = qkv.shape
        return qkv.new_empty(rows, heads, dim), qkv.new_empty(heads, rows, dtype=torch.float32)

    def forward(self, buffers: Buffers, backend: str) -> None:
        _run("forward", buffers, backend)

    def backward(self, buffers: Buffers, wanted: Sequence[str], backend: str) -> Buffers:
        grad_qkv = buffers["grad_qkv"] = torch.empty_like(buffers["qkv"])
        parts = buffers["grad_decay"] = torch.empty_like(buffers["log_total"])
        _run("backward", buffers, backend)
        return {"qkv": grad_qkv, "decay": parts.sum(1) if "decay" in wanted else None}


def _run(direction: str, buffers: Buffers, backend: str) -> None:
    rows, _, heads, dim = buffers["qkv"].shape
    if rows == 0:
        return
    if backend == "triton":
        getattr(importlib.import_module("pytsm.kernels.attention"), direction)(buffers)
    else:
        sizes = rows, len(buffers["offsets"]) - 1, heads, dim
        backends.module(backend).attention(
            buffers, *sizes, buffers["causal"], torch.get_num_threads()
        )


_attention = _Attention()
