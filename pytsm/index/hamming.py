"""The index on one machine."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from pytsm.index import search, storage
from pytsm.index.contents import Contents
from pytsm.index.device import DeviceCopy
from pytsm.index.forking import new_lock
from pytsm.index.records import ArrayOrTensor, Batch, Integers, Times, as_bytes, as_integers
from pytsm.index.searchable import Searchable, empty_contents
from pytsm.ops.hamming import SearchKind

# Small adds wait in a list until the index is next read, which then joins at most 32 MB.
_WAITING_BYTES, _WAITING_ADDS = 1 << 17, 256


class HammingIndex(Searchable):
    """Finds the nearest binary codes by Hamming distance, exactly, in memory or in a saved folder.

    Any number of threads may search while others add, remove, optimize or save. The attribute
    ``notes`` is a dict of your own, which is saved as JSON with the rows.

    Args:
        bits: The length of a code, a multiple of 8. Codes are packed as uint8 [N, bits/8].
        encoder: A tag of the model that makes the codes. A call that names another is refused.

    Example:
        >>> index = pytsm.HammingIndex(64)
        >>> index.add(codes)
        >>> distances, ids = index.search(codes[:3], k=5)
    """

    # The contents, and small adds of bare codes that are not yet in them. One attribute holds
    # both, so that no thread or forked child sees a row in both or in neither.
    _state: tuple[Contents, list[np.ndarray]]

    def __init__(self, bits: int, *, encoder: str | None = None) -> None:
        super().__init__(empty_contents(bits), encoder, {})
        self._joining = new_lock()
        self._seen: storage.Seen = {}
        self._changing = new_lock()
        self._copy: DeviceCopy | None = None

    def __getstate__(self) -> dict[str, Any]:
        kept = {"_contents": self._contents, "_encoder": self._encoder}
        return kept | {"notes": dict(self.notes), "_seen": dict(self._seen)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        HammingIndex.__init__(self, state["_contents"].bits)
        for name, value in state.items():
            setattr(self, name, value)

    @property
    def _contents(self) -> Contents:
        contents, waiting = self._state
        if waiting:
            with self._joining:
                contents, waiting = self._state
                if waiting:
                    contents = contents.adding(Batch(np.concatenate(waiting)), copy=False)
                    self._state = contents, []
        return contents

    @_contents.setter
    def _contents(self, contents: Contents) -> None:
        self._state = contents, []

    def _find(
        self, contents: Contents, kind: SearchKind, asked: search.Question, reach: int
    ) -> Sequence[ArrayOrTensor]:
        if copy := self._copy:
            return copy.search(contents, kind, asked, reach)
        return search.on_cpu(contents, kind, asked, reach)

    def add(
        self,
        codes: ArrayLike,
        ids: Integers | None = None,
        times: Times | None = None,
        groups: Integers | None = None,
        payload: ArrayLike | None = None,
        *,
        encoder: str | None = None,
    ) -> None:
        """Appends copies of the codes. Bad input leaves the index as it was.

        Each of ``times``, ``groups`` and ``payload`` is given with every add or with none.

        Args:
            codes: uint8 [N, bits/8] of packed bits.
            ids: Unique integers from 0. By default they count on from the highest ever added.
            times: Integers or datetimes, for the filter ``before``.
            groups: Integers, for the filter ``exclude_group``.
            payload: uint8 [N, any width], which the index only hands back.
            encoder: The tag of what made the codes, which must be the index's own.

        Example:
            >>> index.add(codes, times=days, groups=patients)
        """
        self._check_encoder(encoder)
        with self._changing:
            contents, waiting = self._state
            is_bare = ids is None and times is None and groups is None and payload is None
            if is_bare and contents.takes_bare_codes:
                codes = as_bytes("codes", codes, contents.bits // 8)
                if codes.nbytes <= _WAITING_BYTES and len(waiting) < _WAITING_ADDS:
                    with self._joining:
                        self._state[1].append(codes.copy())
                    return
            self._contents = self._contents.adding(Batch(codes, ids, times, groups, payload))

    def remove(self, ids: Integers) -> int:
        """Removes those of the ids that are present, and returns how many were."""
        ids = as_integers("ids", ids)
        with self._changing:
            count = len(self)
            self._contents = self._contents.without(ids)
            return count - len(self)

    def update(self, batches: Iterable[Batch], remove: Integers = ()) -> None:
        """Removes some rows and adds others in one step: a search sees all of it or none.

        Args:
            batches: The rows to append, as :meth:`add` takes them.
            remove: The ids to remove first.

        Example:
            >>> index.update([Batch(corrected, ids=[3, 8])], remove=[3, 8])
        """
        ids = as_integers("remove", remove)
        with self._changing:
            self._contents = self._contents.updated(batches, ids)

    def optimize(self) -> Self:
        """Drops removed rows, and builds tables that spare most CPU searches the scan.

        Results stay the same. Rows added later are scanned, until the next call.
        """
        with self._changing:
            self._contents = self._contents.optimized()
        return self

    @property
    def device(self) -> torch.device:
        return self._device or torch.device("cpu")

    def to(self, device: str | torch.device) -> Self:
        """Searches on this device from now on. The host keeps its own copy of the rows."""
        target = torch.empty(0, device=device).device
        with self._changing:
            if target != self.device:
                copy = None if target.type == "cpu" else DeviceCopy(target)
                if copy and len(self):
                    copy.column(self._contents, "codes")
                self._copy, self._device = copy, target if copy else None
        return self

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Saves to a folder, writing only what it lacks. A failure leaves the last save whole.

        Args:
            path: A new folder, or one that this index was loaded from or saved to.
            overwrite: Replaces whatever index is there. Without it, another index raises
                FileExistsError, and another writer's save to this one's folder RuntimeError.

        Example:
            >>> index.save("history")
        """
        folder = storage.folder_of(path)
        with self._changing, storage.writing(folder, self._seen, overwrite) as writer:
            contents = self._contents.compacted(all_unsaved=True)
            self._contents = writer.commit(storage.Saved(contents, self._encoder, self.notes))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Opens the index that was saved at ``path``. Its large files are mapped, not read."""
        saved, seen = storage.load(storage.folder_of(path))
        index = cls(saved.contents.bits, encoder=saved.encoder)
        index._contents, index.notes, index._seen = saved.contents, saved.notes, seen
        return index
