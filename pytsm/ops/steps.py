"""Finds the real steps of a padded batch, and lays them out for HiTANet's transformer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pytsm.ops import backends
from pytsm.ops.ragged import can_read, check_like, locate, subtract_times


class Steps(NamedTuple):
    """The N real steps of a [B,T] batch, row after row, and then one summary step for each row."""

    offsets: Tensor  # [B+1] where each row's real steps begin
    owners: Tensor  # [N] a real step's row
    places: Tensor  # [N] its place in the flattened batch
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

    def pad(self, packed: Tensor) -> Tensor:
        """[N,C] to [B,T,C], with zeros for the padding."""
        batch, columns = self.offsets.shape[0] - 1, packed.shape[1]
        flat = packed.new_zeros(batch * self.longest, columns).index_copy(0, self.places, packed)
        return flat.view(batch, self.longest, columns)


def real_steps(
    times: Tensor, lengths: Tensor | None, dtype: torch.dtype, count: int | None = None
) -> Steps:
    """The steps of ``times`` [B,T], with ages in ``dtype``.

    N is ``count`` if given, and else read from ``lengths``; keep those on the CPU and a GPU is not
    waited for. Bad values raise where they can be read, and show in ``faults`` elsewhere.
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
    lengths = lengths.long()

    plain = can_read(times) and can_read(lengths) and not times.requires_grad
    kernels = backends.cpu_kernels() if plain and dtype is torch.float32 else None
    if kernels and times.dtype in (torch.float32, torch.float64, torch.int64):
        arrays = kernels.real_steps(times.numpy(), lengths.numpy())
        if arrays is not None and count in (None, len(arrays[1])):  # or the reference says why not
            return Steps._make((*map(torch.from_numpy, arrays), None, longest))
    return reference(times, lengths, dtype, count)


def reference(times: Tensor, lengths: Tensor, dtype: torch.dtype, count: Any) -> Steps:
    """The same in plain torch. Whatever the values, no index that it makes is out of range."""
    (batch, longest), device = times.shape, times.device
    fitting = lengths.clamp(0, longest)
    if can_read(lengths):
        _check_lengths(lengths, fitting, longest, count)
    if count is None:
        count = batch * longest if lengths.is_meta else fitting.sum().item()
    elif batch * longest == 0 and count > 0:
        raise ValueError(f"times has no steps, but {count} visits are given")
    given, fitting = torch.stack([lengths, fitting]).to(device, non_blocking=lengths.is_cpu)

    ends = fitting.cumsum(0)
    bad = (given != fitting) | (ends[-1:] != count)
    offsets = functional.pad(ends.clamp(max=count), (1, 0))
    owners, steps = locate(offsets, count)
    steps, firsts = steps.clamp(max=longest - 1), owners * longest
    places = firsts + steps
    lasts = firsts + (fitting.index_select(0, owners) - 1).clamp(min=0)
    now, before, last = times.take(torch.stack([places, torch.maximum(places - 1, firsts), lasts]))
    ages = subtract_times(last, now, dtype)
    sound = (now >= before) & ages.isfinite()
    if can_read(times) and not (sound & (ages >= 0)).all():
        _refuse_times(now, before, owners, steps)
    bad = bad.int().index_add(0, owners, (~sound).int()) > 0
    faults = torch.zeros_like(bad, dtype=dtype).masked_fill(bad, torch.nan)

    every = torch.arange(count + batch, device=device)
    bounds = offsets + torch.arange(batch + 1, device=device)
    inverse = torch.cat([torch.arange(count, device=device) + owners, bounds[1:] - 1])
    order = torch.zeros_like(every).index_copy(0, inverse, every)
    ages, positions = functional.pad(ages, (0, batch)), torch.cat([steps, fitting])
    return Steps(offsets, owners, places, ages, positions, order, inverse, bounds, faults, longest)


def _check_lengths(lengths: Tensor, fitting: Tensor, longest: int, count: int | None) -> None:
    if (bad := fitting != lengths).any():
        row = int(bad.nonzero()[0])
        raise ValueError(f"lengths must lie in 0..{longest}; row {row} has {int(lengths[row])}")
    if count not in (None, total := int(fitting.sum())):
        raise ValueError(f"lengths add up to {total} visits, but {count} are given")


def _refuse_times(now: Tensor, before: Tensor, owners: Tensor, steps: Tensor) -> None:
    wrong = ~(now.isfinite() & (now >= before))
    if not wrong.any():
        raise ValueError("times spans more than its dtype can subtract; use a coarser unit")
    at = int(wrong.nonzero()[0])
    raise ValueError(
        f"times must be finite and never decrease, but row {int(owners[at])} has {now[at].item()} "
        f"at step {int(steps[at])}; sort each row by time, and pass lengths if it is padded"
    )
