"""Compares the rows of one add with the history, and encodes only those that it lacks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pytsm.data.bounds import Time
from pytsm.data.sequences import Sequences
from pytsm.estimators.retriever.catalog import NEVER, Catalog, Clock, is_among
from pytsm.estimators.retriever.clashes import OTHER_VALUES, Comparison, clash_error
from pytsm.estimators.retriever.digests import digests
from pytsm.estimators.retriever.entries import SPAN, as_batch, as_table, starts_in
from pytsm.estimators.retriever.repeats import repeated_rows
from pytsm.index import Batch
from pytsm.index.orders import count_before
from pytsm.index.searchable import Searchable
from pytsm.progress import progress

_CHUNK_ROWS = 1 << 15  # embedded at a time
_SAMPLED_ROWS = 32  # by which a table without ids is recognised: its first, and as many others
_SURE_SIGN = 1e-3  # rounding cannot flip the bit of an embedding value that is this far from 0
_BOTH = ("", "_new")  # the suffixes of a stored row's columns and a new row's, side by side


@dataclass(frozen=True)
class AddRequest:
    """The model's part in an add, and the options that ``Retriever.add`` describes."""

    pieces: Callable[[object], Iterator[Sequences]]  # of whatever Retriever.add takes
    columns_read: Callable[[Sequences], Sequences]  # drops the columns that the model ignores
    embed: Callable[[Sequences], np.ndarray]
    keep_embeddings: bool
    replace: bool
    since: Time | None
    verbose: bool | None


def always_appends(data: Sequences) -> bool:
    """Arrays without ids do. A table without ids is recognised by its values."""
    return data.numbering is not None and data.numbering.from_arrays


class Intake:
    """One add, up to the point where the history would change. ``draft`` learns its series."""

    def __init__(self, request: AddRequest, index: Searchable, draft: Catalog) -> None:
        self.draft, self.comparison = draft, Comparison()
        self._request, self._index = request, index

    @property
    def _clock(self) -> Clock:
        assert self.draft.clock is not None
        return self.draft.clock

    def new_rows(self, X: object) -> list[Batch]:
        """The rows of ``X`` that are to be stored. Fills in ``comparison``."""
        batches: list[Batch] = []
        checked: list[int] = []  # the places of the batches that must not repeat a row
        total = getattr(X, "total_rows", getattr(X, "shape", [None])[0])
        with progress("Encoding", total, self._request.verbose) as report:

            def show_progress() -> None:
                done = self.comparison.added + self.comparison.skipped
                report(getattr(X, "rows_read", done), f"{done:,} rows")

            for piece in self._request.pieces(X):
                for batch in self._encoded(self.admit(piece)):
                    if not always_appends(piece):
                        checked.append(len(batches))
                    batches.append(batch)
                    show_progress()
                show_progress()

        tables = [as_table(batches[place], self.draft.embedded) for place in checked]
        for number, rows in repeated_rows(tables, self.draft, self._request.replace).items():
            batch = batches[checked[number]]
            kept = (None if column is None else np.delete(column, rows, 0) for column in batch)
            batches[checked[number]] = Batch(*kept)
            self.comparison.added -= len(rows)
            self.comparison.skipped += len(rows)
        return batches

    def admit(self, data: Sequences) -> Sequences:
        """The rows that are late enough. Fixes the kind of time, and numbers series without ids."""
        if not len(data):
            return data
        self.draft.clock = self.draft.clock or Clock.of(data)
        if self._request.since is not None:
            starts = self._clock.ticks(data, data.starts)
            earliest = self._clock.bound(self._request.since, "since", is_lower=True)
            data = data[(starts >= earliest) & (starts != NEVER)]
        if len(data) and self.draft.lacks_numbers(data):
            self.draft.give_numbers(data, None if always_appends(data) else self._recognised(data))
        return data

    def table(self, data: Sequences, groups: np.ndarray | None = None) -> pd.DataFrame:
        """Each admitted row's position as ``row``, its SPAN and its ``digest``."""
        groups = self.draft.enter(data) if groups is None else groups
        starts, ends = (self._clock.ticks(data, times) for times in (data.starts, data.ends))
        columns = {"row": np.arange(len(data)), "group": groups, "start": starts, "end": ends}
        return pd.DataFrame(columns | {"digest": self._digests(data)}, copy=False)

    def _digests(self, data: Sequences) -> np.ndarray:
        return digests(self._request.columns_read(data), self._clock)

    def _stored_table(self, batch: Batch) -> pd.DataFrame:
        return as_table(batch, self.draft.embedded).assign(id=batch.ids)

    def _encoded(self, data: Sequences) -> Iterator[Batch]:
        if not len(data):
            return
        rows = self.table(data)
        if len(self._index) and not always_appends(data):
            rows = self._compared(data, rows)
        for first in range(0, len(rows), _CHUNK_ROWS):
            chunk = rows.iloc[first : first + _CHUNK_ROWS]
            embeddings = self._request.embed(data[chunk["row"].to_numpy()])
            self.comparison.added += len(chunk)
            yield as_batch(chunk, embeddings, self.draft.embedded)

    def _compared(self, data: Sequences, rows: pd.DataFrame) -> pd.DataFrame:
        """The ``rows`` that the history lacks. Notes what they mean for those that it has."""
        starts, ends = rows["start"].to_numpy(), rows["end"].to_numpy()
        series, groups = pd.factorize(rows["group"].to_numpy())
        firsts, lasts = np.full(len(groups), NEVER), np.full(len(groups), -NEVER)
        np.minimum.at(firsts, series, starts)
        np.maximum.at(lasts, series, ends)
        nearby = self._index.rows_through(groups, firsts, lasts)
        if not len(nearby.codes):
            return rows
        if not data.whole and not is_among(starts_in(nearby.payload), starts).any():
            return rows  # as in most small adds, for which the joins below would be the main cost
        stored = self._stored_table(nearby)
        rows = self._unstored(data, rows, stored)
        self._challenge(data, rows, stored)
        return rows

    def _unstored(self, data: Sequences, rows: pd.DataFrame, stored: pd.DataFrame) -> pd.DataFrame:
        """``rows`` without those that are stored, which they confirm."""
        pairs = stored.merge(rows, on=SPAN, suffixes=_BOTH)
        same = (pairs["digest"] == pairs["digest_new"]).to_numpy(copy=True)
        if not self._request.replace:  # with it, a row without a digest is replaced, and gains one
            unknown = (pairs["digest"] == 0).to_numpy()
            same[unknown] = self._same_codes(data[pairs["row"][unknown]], pairs[unknown])
        is_stored = np.zeros(len(rows), bool)
        is_stored[pairs["row"][same]] = True
        unchanged = is_stored[pairs["row"]]
        if not unchanged.all() and not self._request.replace:
            raise clash_error(pairs[~unchanged], self.draft, OTHER_VALUES)
        self.comparison.skipped += int(is_stored.sum())
        self.comparison.confirmed.append(pairs["id"][unchanged].to_numpy())
        return rows[~is_stored]

    def _challenge(self, data: Sequences, rows: pd.DataFrame, stored: pd.DataFrame) -> None:
        """Notes the stored rows whose place the new ``rows`` would take, and which have grown.

        A window challenges the stored rows with its start. A whole series challenges all of its
        stored rows that it overlaps, and one that had no steps yet.
        """
        unconfirmed = stored[~stored["id"].isin(self.comparison.confirmed[-1])]
        if not len(rows) or not len(unconfirmed):
            return
        if data.whole:
            pairs = unconfirmed.merge(rows, on="group", suffixes=_BOTH)
            overlap = (pairs["start"] <= pairs["end_new"]) & (pairs["start_new"] <= pairs["end"])
            pairs = pairs[overlap | (pairs["start"] == NEVER)]
            longer = (pairs["start_new"] < pairs["start"]) | (pairs["end"] < pairs["end_new"])
            grown = (longer & ~pairs["row"].duplicated(keep=False)).to_numpy(copy=True)
        else:
            pairs = unconfirmed.merge(_longest(rows), on=["group", "start"], suffixes=_BOTH)
            grown = _may_be_stubs(pairs, stored)
        grown[grown] = self._contained(pairs[grown], data)
        self.comparison.challenged.append(pairs[["id", *SPAN]].assign(grown=grown))

    def _contained(self, pairs: pd.DataFrame, data: Sequences) -> np.ndarray:
        """Whether each stored row equals the part in its span of the ``row`` of ``data`` by it."""
        rows, count = data[pairs["row"].to_numpy()], len(pairs)
        owners = np.repeat(np.arange(count), rows.lengths)
        ticks = self._clock.ordered(rows.storage.ticks[rows.stored_steps()])
        skips = np.bincount(owners[ticks < pairs["start"].to_numpy()[owners]], minlength=count)
        stops = np.bincount(owners[ticks <= pairs["end"].to_numpy()[owners]], minlength=count)
        parts = rows.cut(np.arange(count), skips, stops - skips)
        same = self._digests(parts) == pairs["digest"].to_numpy()
        unknown = (pairs["digest"] == 0).to_numpy()
        same[unknown] = self._same_codes(parts[unknown], pairs[unknown])
        return same

    def _same_codes(self, data: Sequences, stored: pd.DataFrame) -> np.ndarray:
        """Whether rows get the codes of stored ones. Without a digest, nothing else can tell."""
        same = np.empty(len(data), bool)
        for first in range(0, len(data), _CHUNK_ROWS):
            chunk = slice(first, first + _CHUNK_ROWS)
            codes = self._index.get(stored["id"].to_numpy()[chunk]).codes
            signs = 2.0 * np.unpackbits(codes, axis=1, bitorder="little") - 1
            same[chunk] = (signs * self._request.embed(data[chunk]) > -_SURE_SIGN).all(axis=1)
        return same

    def _recognised(self, data: Sequences) -> int | None:
        """The stored series that a table without ids continues, if there is one.

        That is the series with which most of a sample of rows agree, where they share a start.
        """
        spread = np.linspace(0, len(data) - 1, _SAMPLED_ROWS, dtype=np.int64)
        sample = data[np.union1d(np.arange(min(len(data), _SAMPLED_ROWS)), spread)]
        rows = _longest(self.table(sample, groups=np.zeros(len(sample), np.int64)))
        starts = rows["start"].to_numpy()
        ids = self._index.ids_where(
            lambda batch: is_among(starts_in(batch.payload), starts) & (batch.groups >= 0)
        )
        if not len(ids):
            return None
        pairs = self._stored_table(self._index.get(ids)).merge(rows, on="start", suffixes=_BOTH)
        shares = pairs.assign(same=self._contained(pairs, sample)).groupby("group")["same"].mean()
        return int(shares.idxmax()) if shares.max() > 0.5 else None


def _longest(rows: pd.DataFrame) -> pd.DataFrame:
    """The longest row of each series and start."""
    return rows.sort_values("end", kind="stable").drop_duplicates(["group", "start"], keep="last")


def _may_be_stubs(pairs: pd.DataFrame, stored: pd.DataFrame) -> np.ndarray:
    """Which stored windows of ``pairs`` may have been cut short by the end of the data.

    The new window must be longer, and no stored row may start or end in the part that it gains.
    That tells a stub from a whole window of a smaller size.
    """
    edges = np.concatenate([stored["start"], stored["end"]])
    columns = np.tile(stored["group"], 2), edges
    order, groups = np.lexsort((edges, columns[0])), pairs["group"].to_numpy()
    old_ends, new_ends = pairs["end"].to_numpy(), pairs["end_new"].to_numpy()
    until_old = count_before(order, columns, (groups, old_ends), inclusive=True)
    until_new = count_before(order, columns, (groups, new_ends), inclusive=True)
    return (old_ends < new_ends) & (until_old == until_new)
