"""The calls that read an index, whether its rows are searched here or on a cluster."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pytsm.index.contents import Contents
from pytsm.index.records import ArrayOrTensor, Batch, Hits, Integers, Question, Times, as_integers
from pytsm.index.search import question
from pytsm.ops.hamming import MAX_BITS, SearchKind, checked_k, whole_number


def empty_contents(bits: int) -> Contents:
    if whole_number("bits", bits, 8) % 8 or bits > MAX_BITS:
        raise ValueError(f"bits must be a multiple of 8 up to {MAX_BITS}, not {bits}")
    return Contents(int(bits))


def _like(given: object, results: Sequence[ArrayOrTensor]) -> Any:
    """Tensors on the device of ``given`` if that is a tensor, and arrays otherwise."""
    if isinstance(given, Tensor):
        return tuple(torch.as_tensor(result, device=given.device) for result in results)
    return tuple(r.numpy(force=True) if isinstance(r, Tensor) else r for r in results)


class Searchable:
    """A subclass says in ``_find`` where the rows are searched."""

    _device: torch.device | None = None  # where queries are wanted, unless as arrays

    def __init__(self, contents: Contents, encoder: str | None, notes: dict[str, Any]) -> None:
        if not isinstance(encoder, str | None):
            raise TypeError(f"encoder must be text that names the encoder, not {encoder!r}")
        self._contents, self._encoder = contents, encoder
        self.notes = notes

    def _find(
        self, contents: Contents, kind: SearchKind, asked: Question, reach: int
    ) -> Sequence[ArrayOrTensor]:
        """What the op ``hamming_KIND`` returns, as arrays or tensors."""
        raise NotImplementedError

    @property
    def bits(self) -> int:
        return self._contents.bits

    @property
    def encoder(self) -> str | None:
        """The tag of whatever made the codes. Calls that name another encoder are refused."""
        return self._encoder

    def __len__(self) -> int:
        return len(self._contents)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self):,} codes of {self.bits} bits>"

    def _check_encoder(self, encoder: str | None) -> None:
        if encoder is not None and encoder != self._encoder:
            raise ValueError(
                f"these codes come from encoder {encoder!r}, but the index holds codes of "
                f"{self._encoder!r}; use the model that built the index, or build a new index"
            )

    def _search(
        self,
        kind: SearchKind,
        queries: ArrayLike,
        reach: int,
        filters: tuple[Times | None, Integers | None, Integers | None],
        encoder: str | None,
    ) -> tuple[Contents, Sequence[ArrayOrTensor]]:
        self._check_encoder(encoder)
        contents = self._contents
        asked = question(contents, queries, *filters, self._device)
        if kind == "topk":
            reach = checked_k(reach, len(asked["queries"]), contents.row_count)
        return contents, self._find(contents, kind, asked, reach)

    @staticmethod
    def _with_ids(queries: ArrayLike, contents: Contents, found: Sequence[ArrayOrTensor]) -> Any:
        """``found`` with ids in place of its rows, and of the same kind as the queries."""
        if not contents.ids_are_rows:
            found = (*found[:-1], contents.gather("ids", *_like(None, found[-1:])))
        return found if type(found[-1]) is type(queries) is np.ndarray else _like(queries, found)

    def search(
        self,
        queries: ArrayLike,
        k: int,
        before: Times | None = None,
        exclude_group: Integers | None = None,
        allow: Integers | None = None,
        *,
        encoder: str | None = None,
    ) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        """Finds the ``k`` nearest codes to each query, by distance and then by order of insertion.

        Args:
            queries: uint8 [Q, bits/8] of packed bits. Tensors give tensors, and arrays arrays.
            k: The number of hits for each query.
            before: Admits only rows with an earlier time. One value, or one for each query.
            exclude_group: Admits only rows of other groups. One value, or one for each query.
            allow: Admits only the rows with these ids.
            encoder: The tag of what made the queries, which must be the index's own.

        Returns:
            int32 distances and int64 ids, both [Q, k], padded with ``bits + 1`` and -1.

        Example:
            >>> distances, ids = index.search(codes[:3], k=5, exclude_group=patients[:3])
        """
        filters = before, exclude_group, allow
        contents, found = self._search("topk", queries, k, filters, encoder)
        return self._with_ids(queries, contents, found)

    def nearest(
        self,
        queries: ArrayLike,
        k: int,
        before: Times | None = None,
        exclude_group: Integers | None = None,
        allow: Integers | None = None,
        *,
        encoder: str | None = None,
    ) -> Hits:
        """Finds what :meth:`search` does, with each hit's time, group and payload.

        ``queries``, ``k``, ``before``, ``exclude_group``, ``allow`` and ``encoder`` are as there.

        Returns:
            The hits. In padding, the added columns hold zeros.

        Example:
            >>> index.nearest(codes[:3], k=5).groups
        """
        filters = before, exclude_group, allow
        contents, found = self._search("topk", queries, k, filters, encoder)
        (rows,) = _like(None, found[1:])
        names = ("ids", *contents.layout)
        distances, *columns = _like(queries, [found[0], *(contents.gather(n, rows) for n in names)])
        return Hits(distances, **dict(zip(names, columns, strict=True)))

    def range_search(
        self,
        queries: ArrayLike,
        radius: int,
        before: Times | None = None,
        exclude_group: Integers | None = None,
        allow: Integers | None = None,
        *,
        encoder: str | None = None,
    ) -> tuple[ArrayOrTensor, ArrayOrTensor, ArrayOrTensor]:
        """Finds every code at ``radius`` or nearer, in the order of :meth:`search`.

        ``queries``, ``before``, ``exclude_group``, ``allow`` and ``encoder`` are as there.

        Returns:
            ``(offsets, distances, ids)``. Query i's hits stand at ``offsets[i]:offsets[i + 1]``.

        Example:
            >>> offsets, distances, ids = index.range_search(codes[:3], radius=8)
        """
        radius = min(whole_number("radius", radius, 0), self.bits)
        filters = before, exclude_group, allow
        return self._with_ids(queries, *self._search("within", queries, radius, filters, encoder))

    def get(self, ids: Integers) -> Batch:
        """Returns the rows with these ``ids``. Raises KeyError if one is absent."""
        contents = self._contents
        rows = contents.take(contents.rows_of(as_integers("ids", ids)))
        return Batch(*(None if column is None else _like(ids, [column])[0] for column in rows))

    def batches(self) -> Iterator[Batch]:
        """Copies of all rows in order of insertion, up to about a million at a time."""
        return self._contents.batches()

    def ids_where(self, condition: Callable[[Batch], np.ndarray]) -> np.ndarray:
        """The ids of the rows that meet a condition, in order of insertion. It reads every row.

        Args:
            condition: Takes a read-only block of rows, and returns a boolean for each.

        Example:
            >>> index.remove(index.ids_where(lambda rows: rows.groups == 7))
        """
        return self._contents.ids_where(condition)

    def rows_through(self, groups: np.ndarray, firsts: np.ndarray, lasts: np.ndarray) -> Batch:
        """Looks up rows by group and time, in an order that is sorted once and then kept.

        Args:
            groups: int64 [G], distinct.
            firsts: int64 [G]: each group's earliest time that is wanted.
            lasts: int64 [G]: and its latest.

        Returns:
            Those rows in no order, and a few later ones, among which is each group's next.
        """
        contents = self._contents
        if contents.segments and not {"times", "groups"} <= contents.layout.keys():
            raise ValueError("rows_through needs times and groups, but the index lacks them")
        return contents.take(contents.rows_through(groups, firsts, lasts))

    def verify(self) -> None:
        """Reads all that was saved, and raises ValueError if a checksum is wrong."""
        for segment in self._contents.segments:
            segment.verify()
