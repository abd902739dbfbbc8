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
from pytsm.index.records import Batch, as_bytes, as_integers
from pytsm.index.searchable import Searchable, empty_contents

_WAITING_BYTES, _WAITING_ADDS = 1 << 17, 256  # so the next reader joins at most 32 MB


class HammingIndex(Searchable):
    """Exact search by Hamming distance among codes of ``bits`` bits, packed as uint8 [N, bits/8].

    Arrays give arrays and tensors give tensors. Any number of threads may search while others
    add, remove, optimize or save. ``notes`` is a dict of your own, saved as JSON with the rows.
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
        self, contents: Contents, kind: str, asked: search.Question, reach: int
    ) -> Sequence[Any]:
        if copy := self._copy:
            return copy.search(contents, kind, asked, reach)
        return search.on_cpu(contents, kind, asked, reach)

    def add(
        self,
        codes: Any,
        ids: Any = None,
        times: Any = None,
        groups: Any = None,
        payload: Any = None,
        *,
        encoder: str | None = None,
    ) -> None:
        """Appends copies of the codes. Bad input leaves the index as it was.

        ``ids`` are unique and not negative; by default they count on from the highest ever added.
        ``times`` (integers or datetimes), ``groups`` (integers) and ``payload`` (uint8 [N, bytes])
        are given with every add or with none.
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

    def remove(self, ids: Any) -> int:
        """Removes those of the ids that are present, and returns how many were."""
        ids = as_integers("ids", ids)
        with self._changing:
            count = len(self)
            self._contents = self._contents.without(ids)
            return count - len(self)

    def update(self, batches: Iterable[Batch], remove: ArrayLike = ()) -> None:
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
        """Maps a saved index into memory, without reading its rows."""
        saved, seen = storage.load(storage.folder_of(path))
        index = cls(saved.contents.bits, encoder=saved.encoder)
        index._contents, index.notes, index._seen = saved.contents, saved.notes, seen
        return index
