"""Ragged batches: sequence b is rows ``offsets[b]:offsets[b + 1]`` of one matrix, unpadded."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pytsm.ops.fused import transformed


class Steps(NamedTuple):
    """Where the N real steps of a padded [B,T] batch stand, and how old they are."""

    offsets: Tensor  # [B+1]
    owners: Tensor  # [N] each step's sequence
    places: Tensor  # [N] its place in the flattened padded batch
    ages: Tensor  # [N] the time from it to its sequence's last step
    faults: Tensor  # [B] NaN for a sequence with a bad length or time, else 0
    longest: int  # T

    def pack(self, padded: Tensor) -> Tensor:
        """[B,T,...] to [N,...]."""
        return padded.flatten(0, 1).index_select(0, self.places)

    def pad(self, packed: Tensor) -> Tensor:
        """[N,...] to [B,T,...], with zeros for the padding."""
        batch, rest = self.faults.shape[0], packed.shape[1:]
        flat = packed.new_zeros(batch * self.longest, *rest).index_copy(0, self.places, packed)
        return flat.view(batch, self.longest, *rest)


def locate(offsets: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each row's sequence and its step in that sequence."""
    row = torch.arange(rows, device=offsets.device)
    owners = torch.searchsorted(offsets[1:].contiguous(), row, right=True)
    owners = owners.clamp(max=offsets.shape[0] - 2)
    return owners, row - offsets.index_select(0, owners)


def can_read(tensor: Tensor) -> bool:
    """Whether looking at values neither waits for a device nor breaks a trace."""
    return tensor.is_cpu and not (torch.compiler.is_compiling() or transformed())


def check_offsets(offsets: Tensor, matrix: Tensor) -> None:
    """Checks what holds for every ragged op. Values are checked only where they can be read."""
    if offsets.dim() != 1 or offsets.shape[0] == 0 or offsets.dtype is not torch.int64:
        raise ValueError(
            f"offsets must be int64 [sequences + 1], not {offsets.dtype} {list(offsets.shape)}"
        )
    if can_read(offsets):
        values, rows = offsets.numpy(), matrix.shape[0]
        if values[0] != 0 or values[-1] != rows or (values[1:] < values[:-1]).any():
            raise ValueError(f"offsets must rise from 0 to the number of rows, {rows}")


def check_like(device: torch.device, **expected: tuple[Tensor, tuple[int, ...]]) -> None:
    """Checks ``name=(tensor, shape)`` pairs."""
    for name, (tensor, shape) in expected.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor of shape {list(shape)}, not {tensor!r:.40}")
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device} but should be on {device}; move it")


def subtract_times(later: Tensor, earlier: Tensor, dtype: torch.dtype) -> Tensor:
    """The difference in ``dtype``, taken before any digit of the clock is dropped."""
    if later.is_complex() or later.dtype is torch.bool:
        raise TypeError(f"times must be real numbers, not {later.dtype}")
    wide = torch.promote_types(later.dtype, dtype) if later.is_floating_point() else torch.int64
    return (later.to(wide) - earlier.to(wide)).to(dtype)


def real_steps(
    times: Tensor, lengths: Tensor | None, dtype: torch.dtype, count: int | None = None
) -> Steps:
    """The real steps of ``times`` [B,T], with ages in ``dtype``.

    Their ``count``, unless given, is read from ``lengths``; keep those on the CPU and a GPU is not
    waited for. Bad values raise where they can be read, and show in ``faults`` elsewhere.
    """
    (batch, longest), device = times.shape, times.device
    if lengths is None:
        lengths = torch.full((batch,), longest, device=device)
        count = batch * longest if count is None else count
    lengths = torch.as_tensor(lengths)
    if lengths.is_floating_point() or lengths.dtype is torch.bool:
        raise TypeError(f"lengths must be integers, not {lengths.dtype}")
    check_like(lengths.device, lengths=(lengths, (batch,)))
    fitting = lengths.long().clamp(0, longest)
    bad = fitting != lengths
    if can_read(lengths):
        if bad.any():
            row = int(bad.nonzero()[0])
            raise ValueError(f"lengths must lie in 0..{longest}; row {row} has {int(lengths[row])}")
        if count not in (None, int(fitting.sum())):
            raise ValueError(
                f"lengths add up to {int(fitting.sum())} visits, but {count} are given"
            )
    if count is None:
        count = batch * longest if lengths.is_meta else fitting.sum().item()  # type: ignore[assignment]
    assert count is not None

    fitting = fitting.to(device, non_blocking=fitting.is_cpu)
    bad = bad.to(device, non_blocking=bad.is_cpu)
    offsets = functional.pad(fitting.cumsum(0), (1, 0))
    owners, steps = locate(offsets, count)
    firsts = owners * longest
    places = firsts + steps.clamp(max=longest - 1)
    lasts = firsts + (fitting.index_select(0, owners) - 1).clamp(min=0)
    now, before, last = (
        times.take(at) for at in (places, torch.maximum(places - 1, firsts), lasts)
    )
    ages = subtract_times(last, now, dtype)
    sound = (now >= before) & ages.isfinite()
    if can_read(times) and not (sound & (ages >= 0)).all():
        _refuse_times(now, before, owners, steps)
    bad = (bad | (offsets[-1] != count)).int().index_add(0, owners, (~sound).int())
    faults = torch.zeros_like(bad, dtype=dtype).masked_fill(bad > 0, torch.nan)
    return Steps(offsets, owners, places, ages, faults, longest)


def _refuse_times(now: Tensor, before: Tensor, owners: Tensor, steps: Tensor) -> None:
    wrong = ~(now.isfinite() & (now >= before))
    if not wrong.any():
        raise ValueError("times spans more than its dtype can subtract; use a coarser unit")
    at = int(wrong.nonzero()[0])
    raise ValueError(
        f"times must be finite and never decrease, but row {int(owners[at])} has {now[at].item()} "
        f"at step {int(steps[at])}; sort each row by time, and pass lengths if it is padded"
    )
