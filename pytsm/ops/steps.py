"""Finds the real steps of a padded batch, and lays them out for HiTANet's transformer."""

import importlib
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pytsm.ops import backends
from pytsm.ops.ragged import can_read, check_like, is_eager, locate, subtract_times

_KERNEL_TIMES = {torch.float32: "float32", torch.float64: "float64", torch.int64: "int64"}


class StepLayout(NamedTuple):
    """The N real steps of a [B,T] batch, row after row, and then one summary step for each row."""

    offsets: Tensor  # [B+1] where each row's real steps begin
    owners: Tensor  # [N] a real step's row
    places: Tensor  # [N] its place in the flattened batch
    gaps: Tensor  # [N] the time since the step before it; NaN if its time or its length is bad
    elapsed: Tensor  # [N] the time since its row's first step; 0 where the gap is NaN
    ages: Tensor  # [N+B] the time from a step to its row's last; 0 for a summary
    positions: Tensor  # [N+B] its number in its row; a summary comes last
    order: Tensor  # [N+B] the permutation that moves each summary behind its row's steps
    inverse: Tensor  # [N+B] the permutation that undoes it
    bounds: Tensor  # [B+1] where each row begins in that order
    faults: Tensor | None  # [B] NaN for a row with a bad length or time, else 0; None if none has
    longest: int  # T

    def pack(self, padded: Tensor) -> Tensor:
        """[B,T,C] to [N,C]."""
        return padded.flatten(0, 1).index_select(0, self.places)

    def pad(self, packed: Tensor, filler: float = 0.0) -> Tensor:
        """[N,C] to [B,T,C], with ``filler`` in the padding."""
        batch, columns = self.offsets.shape[0] - 1, packed.shape[1]
        flat = packed.new_full((batch * self.longest, columns), filler)
        return flat.index_copy(0, self.places, packed).view(batch, self.longest, columns)


def lay_out_steps(
    times: Tensor, lengths: Tensor | None, dtype: torch.dtype, count: int | None = None
) -> StepLayout:
    """Lays out the real steps of ``times`` [B,T], with differences of time in ``dtype``.

    N is ``count`` if given, and else the sum of ``lengths``. Only taking that sum on a GPU makes
    the call wait. Bad values raise where they can be read, and show in ``faults`` elsewhere.
    """
    if times.dim() != 2:
        raise ValueError(f"times must have shape [batch, steps], not {list(times.shape)}")
    batch, longest = times.shape
    if lengths is None:
        lengths = torch.full((batch,), longest, device=times.device)
        count = batch * longest if count is None else count
    lengths = torch.as_tensor(lengths)
    if lengths.is_floating_point() or lengths.dtype is torch.bool:
        raise TypeError(f"lengths must be integers, not {lengths.dtype}")
    check_like(lengths.device, lengths=(lengths, (batch,)))
    count = _count_steps(lengths, longest, count)
    if times.is_cuda and can_read(lengths):  # a copy from pinned memory leaves the host free
        lengths = lengths.long().pin_memory()
    lengths = lengths.to(times.device, torch.int64, non_blocking=lengths.is_cpu)

    backend = backends.choose(times.device.type, gpu="triton")
    if backend == "reference" or not _suits_kernel(times, lengths, dtype):
        return reference(times, lengths, dtype, count)
    layout = _allocate(times, count, with_faults=backend == "triton")
    buffers = layout._asdict() | {"times": times.contiguous(), "lengths": lengths.contiguous()}
    if backend == "triton":
        importlib.import_module("pytsm.kernels.steps").forward(buffers)
        return layout
    kernel = getattr(backends.module(backend), f"lay_out_steps_{_KERNEL_TIMES[times.dtype]}")
    if kernel(buffers, batch, longest, count):
        return layout
    return reference(times, lengths, dtype, count)  # it names the bad time


def _count_steps(lengths: Tensor, longest: int, count: int | None) -> int:
    """N, after checking the lengths if they can be read."""
    if can_read(lengths):
        values = lengths.tolist()
        for row, length in enumerate(values):
            if not 0 <= length <= longest:
                raise ValueError(f"lengths must lie in 0..{longest}; row {row} has {length}")
        if count not in (None, total := sum(values)):
            raise ValueError(f"lengths add up to {total} visits, but {count} are given")
        return total
    room = lengths.shape[0] * longest
    if count is not None:
        if room == 0 and count > 0:
            raise ValueError(f"times has no steps, but {count} visits are given")
        return count
    if lengths.is_meta:
        return room
    return lengths.long().clamp(0, longest).sum().item()  # type: ignore[return-value]


def _suits_kernel(times: Tensor, lengths: Tensor, dtype: torch.dtype) -> bool:
    if not (is_eager(times) and is_eager(lengths)) or times.requires_grad:
        return False
    return dtype is torch.float32 and times.dtype in _KERNEL_TIMES and times.numel() > 0


def _allocate(times: Tensor, count: int, with_faults: bool) -> StepLayout:
    batch, longest = times.shape
    total = count + batch
    sizes = [batch + 1, batch + 1, count, count, total, total, total]
    indices = times.new_empty(sum(sizes), dtype=torch.int64).split_with_sizes(sizes)
    offsets, bounds, owners, places, positions, order, inverse = indices
    sizes = [count, count, total, batch]
    floats = times.new_empty(sum(sizes), dtype=torch.float32).split_with_sizes(sizes)
    gaps, elapsed, ages = floats[:3]
    faults = floats[3] if with_faults else None
    return StepLayout(
        offsets,
        owners,
        places,
        gaps,
        elapsed,
        ages,
        positions,
        order,
        inverse,
        bounds,
        faults,
        longest,
    )


def reference(times: Tensor, lengths: Tensor, dtype: torch.dtype, count: int) -> StepLayout:
    """The same in plain torch. Whatever the values, no index that it makes is out of range."""
    (batch, longest), device = times.shape, times.device
    fitting = lengths.clamp(0, longest)
    ends = fitting.cumsum(0)
    bad_length = (lengths != fitting) | (ends[-1:] != count)
    offsets = functional.pad(ends.clamp(max=count), (1, 0))
    owners, steps = locate(offsets, count)
    steps, firsts = steps.clamp(max=longest - 1), owners * longest
    places = firsts + steps
    lasts = firsts + (fitting.index_select(0, owners) - 1).clamp(min=0)
    wanted = torch.stack([places, torch.maximum(places - 1, firsts), firsts, lasts])
    now, before, first, last = times.flatten()[wanted]

    elapsed = subtract_times(now, first, dtype)
    good_time = (now >= before) & (elapsed >= 0) & elapsed.isfinite()
    if can_read(times) and not good_time.all():
        _refuse_times(now, before, owners, steps)
    good = good_time & ~bad_length.index_select(0, owners)
    gaps = subtract_times(now, before, dtype).where(good, torch.nan)
    elapsed = elapsed.where(good, 0)
    ages = functional.pad(subtract_times(last, now, dtype), (0, batch))
    bad_row = bad_length.long().scatter_add(0, owners, (~good_time).long()) > 0
    faults = torch.zeros_like(bad_row, dtype=dtype).masked_fill(bad_row, torch.nan)

    every = torch.arange(count + batch, device=device)
    bounds = offsets + torch.arange(batch + 1, device=device)
    inverse = torch.cat([torch.arange(count, device=device) + owners, bounds[1:] - 1])
    order = torch.zeros_like(every).scatter(0, inverse, every)
    positions = torch.cat([steps, fitting])
    return StepLayout(
        offsets,
        owners,
        places,
        gaps,
        elapsed,
        ages,
        positions,
        order,
        inverse,
        bounds,
        faults,
        longest,
    )


def _refuse_times(now: Tensor, before: Tensor, owners: Tensor, steps: Tensor) -> None:
    wrong = ~(now.isfinite() & (now >= before))
    if not wrong.any():
        raise ValueError("times spans more than its dtype can subtract; use a coarser unit")
    at = int(wrong.nonzero()[0])
    raise ValueError(
        f"times must be finite and never decrease, but row {int(owners[at])} has {now[at].item()} "
        f"at step {int(steps[at])}; sort each row by time, and pass lengths if it is padded"
    )
