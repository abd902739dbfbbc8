"""Gets data to a GPU without making the host wait for it.

An ordinary copy stops the host until the GPU has finished all its earlier work, and the GPU then
idles while the host prepares the next step. A copy from pinned memory is only queued.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from pytsm.data.cells import SparseCells, offsets_of
from pytsm.ops.sparse import SparseValues

_ALIGNMENT = 64  # in bytes, of each array within a copy
_PREFETCH_BYTES = 1 << 20  # a larger copy takes long enough to be worth a stream of its own


def send(device: torch.device, *arrays: np.ndarray | Tensor) -> list[Tensor]:
    """Arrays on the host as tensors on ``device``. A GPU gets all of them in one queued copy."""
    if device.type != "cuda":
        return [torch.as_tensor(array, device=device) for array in arrays]
    tensors = [torch.as_tensor(array) for array in arrays]
    starts = offsets_of(-(-np.array([each.nbytes for each in tensors]) // _ALIGNMENT)) * _ALIGNMENT

    def views(packet: Tensor) -> list[Tensor]:
        return [
            packet[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for start, tensor in zip(starts.tolist(), tensors, strict=False)
        ]

    # torch keeps a pinned buffer from being used again until its copy has run.
    pinned = torch.empty(int(starts[-1]), dtype=torch.uint8, device="cpu", pin_memory=True)
    for view, tensor in zip(views(pinned), tensors, strict=True):
        view.copy_(tensor)
    if pinned.nbytes < _PREFETCH_BYTES:
        return views(pinned.to(device, non_blocking=True))
    return views(_prefetched(pinned, device))


def _prefetched(pinned: Tensor, device: torch.device) -> Tensor:
    """The host runs ahead of the GPU, so this copy goes on while earlier steps still compute."""
    computing = torch.cuda.current_stream(device)
    copying = _copy_stream(computing.device)
    with torch.cuda.stream(copying):
        packet = pinned.to(device, non_blocking=True)
    computing.wait_stream(copying)
    packet.record_stream(computing)  # or the next copy could overwrite it while it is being read
    return packet


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def fits_on(device: torch.device, nbytes: int) -> bool:
    """Whether ``device`` is a GPU on which so much data leaves half the free memory to training."""
    return device.type == "cuda" and nbytes <= torch.cuda.mem_get_info(device)[0] // 2


class DeviceTable:
    """A float32 table that many batches are gathered from. A GPU keeps it, if it fits there."""

    def __init__(self, table: np.ndarray, device: torch.device) -> None:
        self._device, self.is_on_gpu = device, fits_on(device, table.nbytes)
        self._table = torch.as_tensor(table)
        if self.is_on_gpu:
            shape = len(table) + 1, table.shape[1]
            self._table = torch.full(shape, torch.nan, dtype=torch.float32, device=device)
            self._table[:-1].copy_(torch.as_tensor(table))

    def take(self, lines: np.ndarray) -> Tensor:
        """[*lines.shape, columns] on the device. If ``is_on_gpu``, line -1 is one of NaN."""
        if self.is_on_gpu:
            return self._table[send(self._device, lines)[0]]
        return send(self._device, self._table.numpy().take(lines, axis=0))[0]


class DeviceMeasurements:
    """Sparse cells that a GPU keeps. The host only says where each step's measurements stand."""

    def __init__(self, cells: SparseCells, device: torch.device) -> None:
        self._offsets, self._device = cells.offsets, device
        self._values = torch.as_tensor(cells.values, device=device)
        self._columns = torch.as_tensor(cells.columns, device=device)

    def take(self, steps: np.ndarray) -> SparseValues:
        """The measurements of these stored steps."""
        firsts = self._offsets[steps]
        counts = self._offsets[steps + 1] - firsts
        offsets = offsets_of(counts)
        total = int(offsets[-1])
        shifts, repeats, new_offsets = send(self._device, firsts - offsets[:-1], counts, offsets)
        places = shifts.repeat_interleave(repeats, output_size=total)
        places += torch.arange(total, device=self._device)
        return SparseValues(self._values[places], self._columns[places].long(), new_offsets)
