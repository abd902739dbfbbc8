"""An index's rows on a device, each column in one buffer, so that a search is a single op."""

import weakref
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from pytsm.index.contents import Contents
from pytsm.index.forking import new_lock
from pytsm.index.records import FILTER_COLUMNS, Question
from pytsm.ops import hamming
from pytsm.ops.hamming import SearchKind

_SENT_ROWS = 1 << 22  # at a time, which bounds the host's memory
_SPARE_SHARE = 8  # a buffer that must grow leaves an eighth free for later adds


def _joined_bitmap(contents: Contents, bitmaps: Iterable[np.ndarray | None]) -> np.ndarray:
    """The segments' bitmaps as one over all the rows. None admits a whole segment."""
    size = (contents.row_count + 7) // 8
    joined = np.zeros(size + 1, np.uint8)
    for segment, start, bitmap in zip(contents.segments, contents.starts, bitmaps, strict=False):
        own = np.full((len(segment) + 7) // 8, 255, np.uint8) if bitmap is None else bitmap.copy()
        own[-1] &= 255 >> -len(segment) % 8  # clears the bits past its last row
        byte, shift = divmod(int(start), 8)
        joined[byte : byte + len(own)] |= own << shift
        if shift:
            joined[byte + 1 : byte + 1 + len(own)] |= own >> 8 - shift
    return joined[:size]


class DeviceCopy:
    """Follows one index. Added rows are appended; dropping rows sends the columns again.

    No row in a buffer is ever overwritten, so searches that have begun need no lock.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._sending = new_lock()
        self._numbering = 0  # of the contents in the buffers
        self._buffers: dict[str, tuple[Tensor, int]] = {}  # and how many rows of each are filled
        self._live: weakref.WeakKeyDictionary[Contents, Tensor] = weakref.WeakKeyDictionary()

    def _tensor(self, values: np.ndarray | Tensor) -> Tensor:
        return values if isinstance(values, Tensor) else torch.tensor(values, device=self.device)

    def column(self, contents: Contents, name: str) -> Tensor:
        """All rows of a column, the removed ones included. Sends those that the device lacks."""
        count = contents.row_count
        with self._sending:
            if contents.numbering != self._numbering:
                self._buffers.clear()
                self._numbering = contents.numbering
            if name not in self._buffers:
                self._buffers[name] = self._tensor(contents.segments[0].arrays[name][:0]), 0
            buffer, filled = self._buffers[name]
            if count > len(buffer):
                spare = count // _SPARE_SHARE if filled else 0
                smaller, buffer = buffer, buffer.new_empty((count + spare, *buffer.shape[1:]))
                buffer[:filled] = smaller[:filled]
            if count > filled:
                for segment, start in zip(contents.segments, contents.starts, strict=False):
                    for first in range(max(filled - start, 0), len(segment), _SENT_ROWS):
                        rows = torch.tensor(segment.arrays[name][first : first + _SENT_ROWS])
                        buffer[start + first : start + first + len(rows)] = rows
                self._buffers[name] = buffer, count
        return buffer[:count]

    def _admitted(self, contents: Contents, allow: np.ndarray | None) -> Tensor | None:
        if allow is not None:
            bitmaps = (segment.bitmap(ids) for segment, ids in contents.shares(allow))
            return self._tensor(_joined_bitmap(contents, bitmaps))
        if contents not in self._live and len(contents) < contents.row_count:
            live = (segment.arrays.get("live") for segment in contents.segments)
            self._live[contents] = self._tensor(_joined_bitmap(contents, live))
        return self._live.get(contents)

    def search(
        self, contents: Contents, kind: SearchKind, asked: Question, reach: int
    ) -> Sequence[Tensor]:
        op = hamming.hamming_topk if kind == "topk" else hamming.hamming_within
        queries = self._tensor(asked["queries"])
        if not contents.segments:
            return op(queries, queries[:0], reach)
        filters = {"live": self._admitted(contents, asked.get("allow"))}
        for name, column in FILTER_COLUMNS.items():
            if name in asked:
                filters |= {name: self._tensor(asked[name]), column: self.column(contents, column)}
        return op(queries, self.column(contents, "codes"), reach, hamming.Filters(**filters))
