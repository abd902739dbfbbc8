"""Visits: patients' histories of dated sets of codes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pytsm.data import arrays, clock, names
from pytsm.data.aliases import Array, RowChoice
from pytsm.data.cells import SparseCells, offsets_of
from pytsm.data.sequences import Sequences, new_numbering


class VisitBatch(NamedTuple):
    """Some rows' visits. ``codes`` and ``offsets`` are what ``torch.nn.EmbeddingBag`` takes."""

    codes: np.ndarray  # int64 [codes]: places in Visits.codes, visit after visit
    offsets: np.ndarray  # int64 [lengths.sum() + 1]: where each real visit's codes begin
    times: np.ndarray  # float64 [B, T] since each row's first visit; seconds for datetimes
    lengths: np.ndarray  # int64 [B]
    static: np.ndarray  # float32 [B, S]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Visits(Sequences):
    """Histories of visits, each of which has a time and a set of codes.

    Make one with :func:`pytsm.read_visits` or :meth:`from_lists`. Rows are chosen and cut as a
    Panel's are, and a step is a visit.

    Attributes:
        codes: Every code that occurs.

    Example:
        >>> visits = pytsm.read_visits("claims.csv", id="patient", time="date", code="diagnosis")
    """

    codes: tuple[str, ...]  # the vocabulary

    @classmethod
    def from_lists(
        cls,
        histories: Sequence[Sequence[Iterable[str]]],
        times: Any = None,
        ids: Array | None = None,
    ) -> Self:
        """Makes Visits from nested lists.

        Args:
            histories: ``histories[patient][visit]`` lists that visit's codes.
            times: ``times[patient][visit]`` is its time. By default visits are 1 apart.
            ids: One for each patient. By default the patients are numbered from 0.

        Returns:
            Visits with a row for each patient.

        Example:
            >>> visits = pytsm.Visits.from_lists([[["flu"], ["flu", "cough"]]], [[0, 14]])
        """
        lengths = np.array([len(history) for history in histories], np.int64)
        if any(isinstance(visit, str) for history in histories for visit in history):
            raise TypeError("each visit in histories must be a list of codes, not one text")
        sets = [sorted(set(map(str, visit))) for history in histories for visit in history]
        if times is None:
            times = [range(length) for length in lengths]
        if [len(row) for row in times] != lengths.tolist():
            raise ValueError("times must hold one time for each visit of each patient")
        flat = [time for row in times for time in row]
        times, zone = clock.as_times(pd.Series(flat, dtype=None if flat else np.int64))
        arrays.check_times(times, lengths)
        found = np.array([code for visit in sets for code in visit], object)
        columns, codes = pd.factorize(found, sort=True)
        offsets = offsets_of(np.array([len(visit) for visit in sets], np.int64))
        ones = np.ones(len(columns), np.float32)
        cells = SparseCells(offsets, columns.astype(np.int32), ones, len(codes))
        numbering = new_numbering(ids, len(lengths), from_arrays=True)
        ids = arrays.as_ids(ids, len(lengths))
        return cls.of_series(
            times, cells, ids, lengths, codes=tuple(codes), timezone=zone, numbering=numbering
        )

    def __repr__(self) -> str:
        return (
            f"Visits({len(self):,} rows, {self.lengths.sum():,} visits, {len(self.codes):,} codes)"
        )

    @property
    def column_names(self) -> tuple[str, ...]:
        return self.codes

    def batch(self, rows: RowChoice | None = None) -> VisitBatch:
        """The rows at these positions or in this slice (by default all)."""
        steps, padding, times, lengths = self.padded_steps(rows)
        real = steps[~padding]
        places, codes, _ = self._cells.observed(real)
        offsets = offsets_of(np.bincount(places, minlength=len(real)))
        groups = self.groups if rows is None else self.groups[rows].reshape(-1)
        static = self._static.take(groups, axis=0)
        return VisitBatch(codes.astype(np.int64), offsets, times, lengths, static)

    def code_counts(self) -> np.ndarray:
        """int64 [len(codes)]: in how many of these rows' visits each code stands."""
        _, codes, _ = self._cells.observed(self._covered_steps())
        return np.bincount(codes, minlength=len(self.codes))

    def code_text(self, separator: str = " ") -> np.ndarray:
        """Each visit's codes as one text, joined by ``separator``, in the order of ``times``."""
        steps = self.stored_steps()
        places, codes, _ = self._cells.observed(steps)
        offsets = offsets_of(np.bincount(places, minlength=len(steps)))
        lists = pa.LargeListArray.from_arrays(
            offsets, pa.array(self.codes, pa.string()).take(codes)
        )
        return pc.binary_join(lists, separator).to_numpy(zero_copy_only=False)

    def select(self, codes: Sequence[str], other: str | None = None) -> Self:
        """The same visits with ``codes`` for their vocabulary, matched exactly.

        Any other code is dropped, or counted as the code ``other``, which must be in ``codes``.
        A visit stays even if it loses all its codes.
        """
        codes = names.distinct(codes, "codes")
        if codes == self.codes:
            return self
        if other is not None and other not in codes:
            raise ValueError(f"other={other!r} must be one of codes")
        renamed = pd.Index(codes, dtype=object).get_indexer(pd.Index(self.codes, dtype=object))
        if other is not None:
            renamed[renamed < 0] = codes.index(other)
        visits = self.compact()
        steps = len(visits._times)
        places, columns, values = visits._cells.observed(np.arange(steps))
        columns = renamed[columns]
        kept = columns >= 0
        cells = SparseCells.of(places[kept], columns[kept], values[kept], steps, len(codes))
        return replace(visits, _cells=cells, codes=codes)

    def to_frame(self) -> pd.DataFrame:
        """A table of ``id``, ``time`` and ``code``, a code to a row."""
        steps = self.stored_steps()
        places, codes, _ = self._cells.observed(steps)
        return pd.DataFrame(
            {
                "id": np.repeat(self.ids, self.lengths)[places],
                "time": clock.with_zone(self._times[steps[places]], self.timezone),
                "code": np.array(self.codes, object)[codes],
            }
        )
