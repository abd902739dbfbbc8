"""Statistics of each variable of each series, over the steps where it is observed."""

import torch
from torch import Tensor

from pytsm.ops import backends

STATISTICS = ("mean", "last", "minimum", "maximum", "variance", "roughness", "count")


def observed_cells(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Which cells of ``x`` [B,T,D] are neither NaN nor past their row's length."""
    if x.dim() != 3:
        raise ValueError(f"x must be [batch, steps, variables], not {list(x.shape)}")
    if lengths is None:
        return ~x.isnan()
    if lengths.shape != x.shape[:1]:
        raise ValueError(f"lengths must be [{len(x)}], one a row, not {list(lengths.shape)}")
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
    latest = (seen * steps[:, None]).cummax(1).values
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
    plain = x.dtype == torch.float32 and x.dim() == 3 and not x.requires_grad
    if not plain or torch.compiler.is_compiling():
        return summary_reference(x, lengths, segments)
    backend = backends.choose(x.device.type, gpu="reference")
    if backend not in backends.instruction_sets():
        return summary_reference(x, lengths, segments)
    statistics = x.new_empty(len(x), len(STATISTICS) + segments, x.shape[2])
    buffers = {
        "x": x.contiguous(),
        "lengths": None if lengths is None else lengths.long().contiguous(),
        "statistics": statistics,
    }
    backends.module(backend).summary(buffers, *x.shape, segments, torch.get_num_threads())
    return statistics
