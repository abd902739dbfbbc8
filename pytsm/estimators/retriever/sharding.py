"""A history that is encoded and searched on a Dask cluster."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pytsm.data.bounds import Time
from pytsm.data.sequences import Sequences
from pytsm.estimators.retriever.archive import Archive
from pytsm.estimators.retriever.catalog import Catalog
from pytsm.estimators.retriever.clashes import AddCounts
from pytsm.estimators.retriever.intake import AddRequest, Intake, always_appends
from pytsm.estimators.retriever.repeats import repeated_rows
from pytsm.index import Batch, HammingIndex
from pytsm.index.forking import cached

if TYPE_CHECKING:
    from pytsm.index.sharded import ShardedIndex

Read = Callable[[Any], object]  # from a partition to what Retriever.add takes


@dataclass
class _PartitionEncoder:
    """Runs on the workers. Each opens the saved history once, to compare its partitions with."""

    folder: Path
    read: Read | None
    request: AddRequest

    @cached
    def _stored(self) -> HammingIndex:
        return HammingIndex.load(self.folder)

    def __call__(self, task: Callable[[], tuple[Any, Catalog]]) -> Iterator[Batch | dict[str, Any]]:
        """One partition's new rows, and then a report on them."""
        partition, draft = task()
        intake = Intake(self.request, self._stored, draft)
        yield from intake.new_rows(self.read(partition) if self.read else partition)
        yield {"notes": draft.notes(), "comparison": intake.comparison, "series": draft.entered()}


def _without_repeats(partitions: list[Sequences], intake: Intake, replace: bool) -> list[Sequences]:
    """Partitions that are in memory are numbered and checked here, where all are seen together."""
    partitions = [data for data in map(intake.admit, partitions) if len(data)]
    checked = [place for place, data in enumerate(partitions) if not always_appends(data)]
    tables = [intake.table(partitions[place]) for place in checked]
    for number, rows in repeated_rows(tables, intake.draft, replace).items():
        data = partitions[checked[number]]
        partitions[checked[number]] = data[np.delete(np.arange(len(data)), rows)]
        intake.comparison.skipped += len(rows)
    return [data.compact() for data in partitions]


def _refuse_split_series(series: list[np.ndarray], catalog: Catalog) -> None:
    """``series`` holds the keys of the series in each partition."""
    keys = pd.Index(np.concatenate([np.empty(0, np.int64), *series]))
    if keys.has_duplicates:
        first = catalog.ids(keys[keys.duplicated()].to_numpy()[:1])[0]
        raise ValueError(
            f"series {first} is in several partitions, so the windows across their boundary would "
            "be lost. Nothing was added. Make all the files of a series one partition, as a list "
            "of paths, or add them in separate calls"
        )


class ShardedArchive(Archive):
    """Every change is saved at once, together with the catalog."""

    index: "ShardedIndex"

    def _update(self, batches: Iterator[Batch], removed: np.ndarray) -> None:
        self.index.notes = self.catalog.notes()
        self.index.update(batches, removed)

    def remove(self, ids: ArrayLike | None, before: Time | None) -> int:
        count = super().remove(ids, before)
        self.save(self.index.folder, overwrite=False)  # without the ids of the removed series
        return count

    def add_partitions(
        self, partitions: list[Any], read: Read | None, request: AddRequest
    ) -> AddCounts:
        """Without ``read``, the partitions are Panels or Visits."""
        with self._changing, self._committing:
            intake = Intake(request, self.index, self.catalog.draft(request.keep_embeddings))
            if read is None:
                partitions = _without_repeats(partitions, intake, request.replace)
            # As callables, since Dask would take apart tuples and dataclasses among its arguments.
            tasks = [
                partial(tuple, (partition, intake.draft.for_partition(number)))
                for number, partition in enumerate(partitions)
            ]
            merged, counts = Catalog(self.catalog.notes()), AddCounts()

            def settle(reports: list[dict[str, Any]]) -> np.ndarray:
                nonlocal counts
                merged.merge(intake.draft)
                for report in reports:
                    merged.merge(Catalog(report["notes"]))
                    intake.comparison.include(report["comparison"])
                if read is not None:
                    _refuse_split_series([report["series"] for report in reports], merged)
                removed, counts = intake.comparison.settle(merged, request.replace)
                return removed

            encoder = _PartitionEncoder(self.index.folder, read, request)
            self.index.extend(tasks, encoder, remove=settle, notes=lambda _: merged.notes())
            self.catalog.merge(merged)
            self.last_add = counts
            return counts
