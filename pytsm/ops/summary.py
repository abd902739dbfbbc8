"""Statistics of each variable of each series, over the steps where it is observed."""

from typing import Any

import torch
from torch import Tensor

from pytsm.ops import backends
from pytsm.ops.filling import latest_steps
from pytsm.ops.fused import Buffers, FusedOp

STATISTICS = ("mean", "last", "minimum", "maximum", "variance", "roughness", "count")


def _check_shapes(x: Tensor, lengths: Tensor | None) -> None:
    if x.dim() != 3:
        raise ValueError(f"x must be [batch, steps, variables], not {list(x.shape)}")
    if lengths is not None and lengths.shape != x.shape[:1]:
        raise ValueError(f"lengths must be [{len(x)}], one a row, not {list(lengths.shape)}")


def observed_cells(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Which cells of ``x`` [B,T,D] are neither NaN nor past their row's length."""
    _check_shapes(x, lengths)
    if lengths is None:
        return ~x.isnan()
    real = torch.arange(x.shape[1], device=x.device) < lengths.to(x.device)[:, None]
    return ~x.isnan() & real[..., None]


def summary_reference(x: Tensor, lengths: Tensor | None = None, segments: int = 1) -> Tensor:
    """:func:`summary` in plain torch."""
    # A missing step in front stands for "nothing yet", and gives a row without steps a result.
    seen = torch.nn.functional.pad(observed_cells(x, lengths), (0, 0, 1, 0))
    x = torch.nn.functional.pad(x, (0, 0, 1, 0)).masked_fill(~seen, 0)
    count = seen.sum(1).to(x.dtype)
    mean = x.sum(1) / count.clamp(min=1)
    deviation = (x - mean[:, None]) * seen
    variance = deviation.square().sum(1) / count.clamp(min=1)
    steps = torch.arange(x.shape[1], device=x.device)
    latest = latest_steps(seen)
    filled = x.gather(1, latest)
    change = (filled.diff(dim=1).abs() * (latest[:, :-1] > 0)).sum(1)
    low = x.masked_fill(~seen, torch.inf).amin(1).masked_fill(count == 0, 0)
    high = x.masked_fill(~seen, -torch.inf).amax(1).masked_fill(count == 0, 0)
    roughness = change / (count - 1).clamp(min=1)
    statistics = torch.stack([mean, filled[:, -1], low, high, variance, roughness, count], 1)

    sizes = steps[-1:] if lengths is None else lengths.to(x.device).clamp(max=x.shape[1] - 1)
    segment = (steps - 1) * segments // sizes.clamp(min=1)[:, None]
    inside = (segment[:, None] == torch.arange(segments, device=x.device)[:, None]).to(x.dtype)
    shape = (inside @ deviation) / (inside @ seen.to(x.dtype)).clamp(min=1)
    return torch.cat([statistics, shape.to(x.dtype)], 1)


def summary(x: Tensor, lengths: Tensor | None = None, segments: int = 1) -> Tensor:
    """[B, 7 + segments, D]: the ``STATISTICS`` and the shape of ``x`` [B,T,D], skipping NaN.

    Roughness is the mean absolute change from one observation to the next. The shape is the mean
    of each of ``segments`` equal runs of a row's steps, less the row's mean. What has no
    observation is zero. The kernel serves float32 data that needs no gradient.
    """
    if segments < 1:
        raise ValueError(f"segments must be at least 1, not {segments}")
    _check_shapes(x, lengths)
    backend = backends.choose(x.device.type, gpu="reference")
    if x.dtype != torch.float32:
        backend = "reference"
    lengths = None if lengths is None else lengths.to(x.device, torch.int64)
    return _summary(x, lengths, segments, backend=backend)[0]


class _Summary(FusedOp):
    name = "summary"
    arguments = "Tensor x, Tensor? lengths, int segments"
    results = ("statistics",)
    differentiable = ()

    def reference(self, *arguments: Any) -> tuple[Tensor, ...]:
        return (summary_reference(*arguments),)

    def allocate(self, buffers: Buffers) -> tuple[Tensor, ...]:
        x = buffers["x"]
        return (x.new_empty(x.shape[0], len(STATISTICS) + buffers["segments"], x.shape[2]),)

    def forward(self, buffers: Buffers, backend: str) -> None:
        sizes = *buffers["x"].shape, buffers["segments"]
        backends.module(backend).summary(buffers, *sizes, torch.get_num_threads())


_summary = _Summary()
