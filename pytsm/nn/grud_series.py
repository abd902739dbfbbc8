"""Brings the forms in which ``GRUD`` accepts series to the one that its op takes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from pytsm.ops.sparse import SparseValues

Values = Tensor | PackedSequence | SparseValues


class Series(NamedTuple):
    """A padded batch. With ``sparse``, ``x`` is [B,T,0] and there are always lengths."""

    x: Tensor  # [B,T,D]
    times: Tensor | None  # [B,T]
    lengths: Tensor | None  # [B]
    sparse: SparseValues | None = None

    def reversed(self, clock: torch.dtype) -> "Series":
        """Each row from its last real step back, on a clock of this dtype that runs backwards."""
        x, times, lengths, sparse = self
        if times is not None:
            times = -reversed_rows(times, lengths).to(clock)
        if sparse is not None and lengths is not None:
            return Series(x, times, lengths, sparse.reversed(lengths.long()))
        return Series(reversed_rows(x, lengths), times, lengths)


def as_series(
    x: Values,
    times: Tensor | PackedSequence | None,
    lengths: Tensor | Sequence[int] | None,
    mask: Tensor | PackedSequence | None,
) -> Series:
    """From the arguments of ``GRUD.forward``."""
    if isinstance(x, PackedSequence):
        if lengths is not None:
            raise ValueError("a PackedSequence carries its lengths; leave lengths out")
        x, lengths = pad_packed_sequence(x, batch_first=True)
        times, mask = (
            pad_packed_sequence(t, batch_first=True)[0] if isinstance(t, PackedSequence) else t
            for t in (times, mask)
        )
    if times is not None and not isinstance(times, Tensor):
        raise TypeError(f"times must be a tensor, not {type(times).__name__}")
    sparse = None
    if isinstance(x, SparseValues):
        if mask is not None:
            raise ValueError("SparseValues hold only what was measured; leave mask out")
        sparse = x
        x, lengths = _shape_and_lengths(sparse, times, lengths)
    _check_padded(x)
    if mask is not None:
        mask = torch.as_tensor(mask, device=x.device)
        if mask.shape != x.shape:
            raise ValueError(f"mask must have x's shape {list(x.shape)}, not {list(mask.shape)}")
        x = torch.where(mask.bool(), x, torch.nan)
    if times is not None and times.dim() == 1:
        times = times.expand(x.shape[0], -1)
    if lengths is not None:
        lengths = torch.as_tensor(lengths, device=x.device)
    return Series(x, times, lengths, sparse)


def _check_padded(x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, not {type(x).__name__}")
    if x.layout is not torch.strided:
        raise TypeError(
            f"x is {x.layout}, whose absent cells could be zeros or missing values; "
            "pass x.to_dense() for zeros, or pytsm.nn.SparseValues for missing values"
        )
    if x.dim() != 3:
        raise ValueError(f"x must have shape [batch, steps, variables], not {list(x.shape)}")


def _shape_and_lengths(
    sparse: SparseValues, times: Tensor | None, lengths: Tensor | Sequence[int] | None
) -> tuple[Tensor, Tensor]:
    """An empty [B,T,0], where T is that of ``times`` or else the longest length, and [B]."""
    if not all(isinstance(part, Tensor) for part in sparse):
        raise TypeError("the values, columns and offsets of SparseValues must be tensors")
    device = sparse.values.device
    if times is not None and times.dim() not in (1, 2):
        raise ValueError(f"times must have shape [batch, steps], not {list(times.shape)}")
    if lengths is None:
        if times is None or times.dim() != 2:
            raise ValueError("SparseValues need lengths, or times of shape [batch, steps]")
        lengths = torch.full(times.shape[:1], times.shape[1], device=device)
    lengths = torch.as_tensor(lengths, device=device)
    steps = int(max([0, *lengths.flatten().tolist()])) if times is None else times.shape[-1]
    return sparse.values.detach().new_empty(lengths.numel(), steps, 0), lengths


def reversed_rows(sequences: Tensor, lengths: Tensor | None) -> Tensor:
    """Turns each row of [B,T,...] round within its length, leaving its padding in place."""
    if lengths is None:
        return sequences.flip(1)
    batch, steps = sequences.shape[:2]
    step = torch.arange(steps, device=sequences.device)
    end = lengths.clamp(0, steps)[:, None]
    source = torch.where(step < end, end - 1 - step, step)
    source = source + steps * torch.arange(batch, device=sequences.device)[:, None]
    return sequences.flatten(0, 1).index_select(0, source.flatten()).view(sequences.shape)
