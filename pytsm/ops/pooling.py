"""HiTANet's pooling: a local and a global attention over each sequence's visits, fused."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pytsm.ops import backends, ragged
from pytsm.ops.fused import Buffers, FusedOp

# Past these sizes the Triton kernels run out of registers and shared memory; the reference serves.
MAX_TRITON_WIDTH, MAX_TRITON_KEY = 2048, 128 * 64

_PARAMETERS = ("local_weight", "time_weight", "time_bias", "key_weight", "key_bias")


def time_features(ages: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """``1 - tanh((weight * age + bias) ** 2)``, [N,F]: each peaks at the age -bias / weight."""
    phases = torch.addcmul(bias, ages[:, None], weight)
    return 1 - torch.tanh(phases * phases)


def time_aware_pooling(
    hidden: Tensor,
    offsets: Tensor,
    ages: Tensor,
    query: Tensor,
    gate: Tensor,
    local_weight: Tensor,
    time_weight: Tensor,
    time_bias: Tensor,
    key_weight: Tensor,
    key_bias: Tensor,
) -> tuple[Tensor, Tensor]:
    """Pools each of several unpadded sequences with HiTANet's local and global attention.

    For each sequence, over its visits t::

        local  = softmax_t(local_weight . hidden[t])
        key[t] = relu(key_weight @ time_features(ages[t], time_weight, time_bias) + key_bias)
        global = softmax_t(query . key[t] / sqrt(S))
        fused  = softmax(gate) . (local, global)
        pooled = sum_t fused[t] hidden[t]

    Args:
        hidden: [N,E]. Sequence b is rows ``offsets[b]:offsets[b + 1]``.
        offsets: [B+1].
        ages: [N], the time from each visit to its sequence's last.
        query, gate: [B,S] and [B,2], for each sequence.
        local_weight: [E].
        time_weight, time_bias: [F].
        key_weight, key_bias: [S,F] and [S].

    Returns:
        ``pooled`` [B,E], which is zero for an empty sequence, and the local, global and fused
        weights [N,3] in float32 or wider.

    Example:
        >>> shapes = (2, 5), (2, 2), (8,), (6,), (6,), (5, 6), (5,)
        >>> hidden, offsets, ages = torch.randn(7, 8), torch.tensor([0, 3, 7]), torch.rand(7)
        >>> pooled, weights = time_aware_pooling(hidden, offsets, ages, *map(torch.randn, shapes))
    """
    if hidden.dim() != 2 or hidden.shape[1] == 0 or not hidden.is_floating_point():
        raise ValueError(
            f"hidden must be floats [rows, width], not {hidden.dtype} {list(hidden.shape)}"
        )
    if key_weight.dim() != 2 or not key_weight.numel():
        raise ValueError(f"key_weight must be [key size, features], not {list(key_weight.shape)}")
    ragged.check_offsets(offsets, hidden)
    (rows, width), (key_size, features) = hidden.shape, key_weight.shape
    batch = offsets.shape[0] - 1
    ragged.check_like(
        hidden.device,
        offsets=(offsets, (batch + 1,)),
        ages=(ages, (rows,)),
        query=(query, (batch, key_size)),
        gate=(gate, (batch, 2)),
        local_weight=(local_weight, (width,)),
        time_weight=(time_weight, (features,)),
        time_bias=(time_bias, (features,)),
        key_weight=(key_weight, (key_size, features)),
        key_bias=(key_bias, (key_size,)),
    )
    exact = torch.promote_types(hidden.dtype, torch.float32)
    rest = ages, query, gate, local_weight, time_weight, time_bias, key_weight, key_bias
    backend = backends.choose(hidden.device.type, gpu="triton")
    if exact is torch.float64 or (
        backend == "triton" and not _fits_triton(width, key_size, features)
    ):
        backend = "reference"
    working = hidden if backend == "triton" else hidden.to(exact)
    pooled, weights = _pooling(working, offsets, *(t.to(exact) for t in rest), backend=backend)
    return pooled.to(hidden.dtype), weights


def _fits_triton(width: int, key_size: int, features: int) -> bool:
    blocks = [max(16, 1 << (size - 1).bit_length()) for size in (key_size, features)]
    return width <= MAX_TRITON_WIDTH and blocks[0] * blocks[1] <= MAX_TRITON_KEY


def reference(
    hidden: Tensor,
    offsets: Tensor,
    ages: Tensor,
    query: Tensor,
    gate: Tensor,
    local_weight: Tensor,
    time_weight: Tensor,
    time_bias: Tensor,
    key_weight: Tensor,
    key_bias: Tensor,
) -> tuple[Tensor, Tensor]:
    """The op in plain torch."""
    owners, _ = ragged.locate(offsets, hidden.shape[0])
    h = hidden.to(ages.dtype)

    def sums(values: Tensor) -> Tensor:
        return ragged.sum_by_owner(values, owners, query.shape[0])

    keys = functional.linear(time_features(ages, time_weight, time_bias), key_weight, key_bias)
    matches = (query[owners] * keys.relu()).sum(1) / query.shape[1] ** 0.5
    scores = torch.stack([h @ local_weight, matches], 1)
    tops = torch.zeros_like(gate).scatter_reduce(
        0, owners[:, None].expand(-1, 2), scores.detach(), "amax", include_self=False
    )
    odds = (scores - tops[owners]).exp()
    both = odds / sums(odds)[owners]
    fused = (gate.softmax(1)[owners] * both).sum(1, keepdim=True)
    return sums(fused * h).to(hidden.dtype), torch.cat([both, fused], 1)


class _Pooling(FusedOp):
    name = "pooling"
    arguments = ", ".join(
        f"Tensor {name}" for name in ("hidden", "offsets", "ages", "query", "gate", *_PARAMETERS)
    )
    results = ("pooled", "weights")
    kept = ("weights",)
    differentiable = ("hidden", "query", "gate", *_PARAMETERS)

    def reference(self, *arguments: Any) -> tuple[Tensor, ...]:
        return reference(*arguments)

    def allocate(self, buffers: Buffers) -> tuple[Tensor, ...]:
        hidden, ages = buffers["hidden"], buffers["ages"]
        pooled = hidden.new_empty(buffers["query"].shape[0], hidden.shape[1])
        return pooled, ages.new_empty(ages.shape[0], 3)

    def forward(self, buffers: Buffers, backend: str) -> None:
        _run("forward", buffers, backend)

    def backward(self, buffers: Buffers, wanted: Sequence[str], backend: str) -> Buffers:
        gradients = {name: torch.empty_like(buffers[name]) for name in ("hidden", "query", "gate")}
        buffers.update((f"grad_{name}", gradient) for name, gradient in gradients.items())
        sizes = [buffers[name].numel() for name in _PARAMETERS]
        joined = buffers["grad_parameters"] = buffers["ages"].new_zeros(sum(sizes))
        _run("backward", buffers, backend)
        # Copied apart, because a registered op's results must not share memory.
        for name, part in zip(_PARAMETERS, joined.split(sizes), strict=True):
            gradients[name] = part.view_as(buffers[name]).clone()
        return gradients


def _run(direction: str, buffers: Buffers, backend: str) -> None:
    batch = len(buffers["query"])
    if batch == 0:
        return
    if backend == "triton":
        getattr(importlib.import_module("pytsm.kernels.pooling"), direction)(buffers)
    else:
        sizes = batch, *buffers["hidden"].shape, *buffers["key_weight"].shape
        backends.module(backend).pooling(buffers, *sizes, torch.get_num_threads())


_pooling = _Pooling()
