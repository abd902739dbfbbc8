"""HiTANet's pooling at every step, over that step and the earlier ones, in linear time."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pytsm.ops import backends, ragged
from pytsm.ops.fused import Buffers, FusedOp

MAX_TRITON_WIDTH = 4096  # a wider vector does not fit a program's registers


def running_pooling(
    hidden: Tensor, offsets: Tensor, scores: Tensor, fades: Tensor, shares: Tensor
) -> Tensor:
    """For step t of a sequence, over its steps j <= t::

        local[t]  = softmax_j(scores[j])
        global[t] = softmax_j(-(fades[j + 1] + ... + fades[t]))
        pooled[t] = sum_j (shares[t] local[t, j] + (1 - shares[t]) global[t, j]) hidden[j]

    Each softmax gives a mean that one step updates, so the kernels' time is linear in N.

    Args:
        hidden: [N,E]. Sequence b is rows ``offsets[b]:offsets[b + 1]``.
        scores: [N], how much a step stands out.
        fades: [N], zero or more: how much a step fades all those before it.
        shares: [N], from 0 to 1.

    Returns:
        ``pooled``, [N,E].
    """
    if hidden.dim() != 2 or hidden.shape[1] == 0 or not hidden.is_floating_point():
        raise ValueError(
            f"hidden must be floats [rows, width], not {hidden.dtype} {list(hidden.shape)}"
        )
    ragged.check_offsets(offsets, hidden)
    rows, width = hidden.shape
    ragged.check_like(
        hidden.device,
        offsets=(offsets, offsets.shape),
        scores=(scores, (rows,)),
        fades=(fades, (rows,)),
        shares=(shares, (rows,)),
    )
    exact = torch.promote_types(hidden.dtype, torch.float32)
    backend = backends.choose(hidden.device.type, gpu="triton")
    if exact is torch.float64 or (backend == "triton" and width > MAX_TRITON_WIDTH):
        backend = "reference"
    working = hidden if backend == "triton" else hidden.to(exact)
    controls = (control.to(exact) for control in (scores, fades, shares))
    return _running_pooling(working, offsets, *controls, backend=backend)[0].to(hidden.dtype)


def reference(
    hidden: Tensor, offsets: Tensor, scores: Tensor, fades: Tensor, shares: Tensor
) -> Tensor:
    """The op in plain torch, with the weights of each sequence as a T x T matrix."""
    padding = ragged.Padding(offsets, hidden.shape[0])
    step = padding.steps
    later, earlier = step > step[:, None], step < step[:, None]  # [t, j]
    local = padding.pad(scores)[:, None, :].where(~later, -torch.inf).softmax(2)
    faded = padding.pad(fades)[:, :, None].where(earlier, 0).cumsum(1)
    by_age = (-faded).where(~later, -torch.inf).softmax(2)
    share = padding.pad(shares)[:, :, None]
    weights = share * local + (1 - share) * by_age
    pooled = ragged.causal_product(weights, padding.pad(hidden.to(scores.dtype)))
    return padding.unpad(pooled).to(hidden.dtype)


class _RunningPooling(FusedOp):
    name = "running_pooling"
    arguments = "Tensor hidden, Tensor offsets, Tensor scores, Tensor fades, Tensor shares"
    results = ("pooled",)
    extras = ("rates",)  # [N,2] the local and global weight that each step gives itself
    kept = ("rates",)
    differentiable = ("hidden", "scores", "fades", "shares")

    def reference(self, *arguments: Any) -> tuple[Tensor, ...]:
        return (reference(*arguments),)

    def allocate(self, buffers: Buffers) -> tuple[Tensor, ...]:
        hidden = buffers["hidden"]
        return hidden.new_empty(hidden.shape), buffers["scores"].new_empty(hidden.shape[0], 2)

    def forward(self, buffers: Buffers, backend: str) -> None:
        _run("forward", buffers, backend)

    def backward(self, buffers: Buffers, wanted: Sequence[str], backend: str) -> Buffers:
        gradients = {name: torch.empty_like(buffers[name]) for name in self.differentiable}
        buffers.update((f"grad_{name}", gradient) for name, gradient in gradients.items())
        _run("backward", buffers, backend)
        return gradients


def _run(direction: str, buffers: Buffers, backend: str) -> None:
    rows, width = buffers["hidden"].shape
    if rows == 0:
        return
    if backend == "triton":
        getattr(importlib.import_module("pytsm.kernels.running_pooling"), direction)(buffers)
    else:
        sizes = len(buffers["offsets"]) - 1, rows, width
        backends.module(backend).running_pooling(buffers, *sizes, torch.get_num_threads())


_running_pooling = _RunningPooling()
