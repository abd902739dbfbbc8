"""The Medical Event Data Standard (MEDS): its events, labels and splits, and predictions for it."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import ArrayLike

from pytsm.data import arrays, names
from pytsm.data.occurrences import OCCURRED
from pytsm.data.panel import Panel
from pytsm.data.reading import text
from pytsm.data.reading.cursor import Cursor
from pytsm.data.reading.frames import read_labels
from pytsm.data.reading.options import Spelling
from pytsm.data.reading.readers import assemble
from pytsm.data.reading.repeats import Repeats
from pytsm.data.reading.rows import RowReader
from pytsm.data.reading.sources import Source, first_table
from pytsm.data.reading.static import MAX_CATEGORIES
from pytsm.data.reading.units import Units
from pytsm.files import replacing

LABEL_COLUMNS = "boolean_value", "integer_value", "float_value", "categorical_value"


def read_meds(
    source: Source,
    split: str | None = None,
    *,
    ids: Iterable[object] | None = None,
    origin: pd.Series | None = None,
    columns: Sequence[str] | None = None,
    value: str | None = None,
    repeats: Repeats | None = None,
    units: Units | None = None,
    **spelling: Any,
) -> Panel:
    """Reads MEDS events.

    A code's numbers are a variable. A code without a number is an occurrence: a variable that is
    1, and is named ``CODE:occurred`` if the code has numbers too. Rows without a time are static
    features: a number, or ``CODE=text`` or ``CODE`` as 1 or 0. Texts of timed rows are not read.

    Args:
        source: The data set's folder, which holds ``data``, or any of its shards.
        split: Reads only the subjects of this split, such as "train".
        value: The column of numbers; by default ``numeric_value``, or else ``value``.
        ids: As for :func:`read_panel`, like ``origin``, ``columns``, ``repeats``, ``units``
            and ``spelling``.

    Returns:
        A Panel with a row for each subject.

    Example:
        >>> train = pytsm.read_meds("mimic_meds", split="train")
    """
    if split is not None:
        if ids is not None:
            raise ValueError("split= and ids= both choose the subjects; give one of them")
        splits = read_meds_splits(source)
        ids = splits.index[splits == split].tolist()
        if not ids:
            raise ValueError(
                f"split must be one of {names.preview(splits.unique())}, not {split!r}"
            )
    source = meds_shards(source)
    header = first_table(source, ["subject_id", "code"], Spelling(**spelling)).header
    value = value or next((name for name in ("numeric_value", "value") if name in header), None)
    reader = _EventReader(source, value, columns, ids=ids, origin=origin, units=units, **spelling)
    return assemble(Panel, reader, repeats)


def read_meds_labels(source: Source) -> pd.Series | pd.DataFrame:
    """Reads a MEDS label table.

    Args:
        source: A Parquet file, or a folder of them.

    Returns:
        The labels, indexed by ``id`` and prediction ``time``. A table if there are several
        columns of labels, or none.

    Example:
        >>> y = pytsm.read_meds_labels("labels/mortality")
        >>> cases = panel.at(y.index.get_level_values("id"), y.index.get_level_values("time"))
    """
    header = first_table(source, ["subject_id", "prediction_time"], Spelling()).header
    present = [name for name in LABEL_COLUMNS if name in header]
    words = [name for name in present if name == "categorical_value"]
    labels = read_labels(source, "subject_id", present, time="prediction_time", text=words)
    table = pd.DataFrame(labels).dropna(axis=1, how="all")  # some tools write the unused ones
    return table.iloc[:, 0] if table.shape[1] == 1 else table


def read_meds_splits(source: Source) -> pd.Series:
    """Reads each subject's split, such as "train", "tuning" or "held_out".

    Args:
        source: The data set's folder, or its file ``metadata/subject_splits.parquet``.

    Returns:
        The splits, indexed by id.

    Example:
        >>> splits = pytsm.read_meds_splits("mimic_meds")
    """
    if isinstance(source, list | tuple) and len(source) == 1:
        source = source[0]
    if isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir():
        source = Path(source) / "metadata" / "subject_splits.parquet"
    return read_labels(source, "subject_id", "split", text=["split"])


def write_meds_predictions(
    path: str | os.PathLike[str],
    labels: pd.Series,
    probabilities: ArrayLike,
    threshold: float = 0.5,
) -> None:
    """Writes a binary task's predictions as the Parquet file that ``meds-evaluation`` reads.

    Args:
        path: The file to write.
        labels: The true labels, indexed by id and time, as :func:`read_meds_labels` gives them.
        probabilities: For each label in order, the probability of True, or both classes' as
            ``predict_proba`` gives them.
        threshold: The probability from which the predicted value is True.

    Returns:
        Nothing. A file that is already at ``path`` is replaced.

    Example:
        >>> pytsm.write_meds_predictions("predictions.parquet", y, model.predict_proba(cases))
    """
    if not isinstance(labels, pd.Series) or labels.index.nlevels != 2:
        raise TypeError("labels must be a Series indexed by id and time, as read_meds_labels gives")
    if not labels.isin([0, 1]).all():
        raise ValueError("MEDS has a schema only for predictions of true or false labels")
    risks = arrays.to_numpy(probabilities).astype(np.float32)
    if risks.shape not in ((len(labels),), (len(labels), 2)) or not np.isfinite(risks).all():
        raise ValueError(
            f"probabilities must be finite, of shape ({len(labels)},) or ({len(labels)}, 2), "
            f"and have shape {risks.shape}"
        )
    risks = risks if risks.ndim == 1 else risks[:, 1]
    ids, times = (labels.index.get_level_values(level) for level in (0, 1))
    if not isinstance(times, pd.DatetimeIndex) or ids.dtype.kind not in "iu":
        raise ValueError("MEDS needs whole numbers for ids and datetimes for prediction times")
    table = {
        "subject_id": pa.array(ids, pa.int64()),
        "prediction_time": pa.array(times).cast(pa.timestamp("us")),
        "boolean_value": labels.to_numpy(bool),
        "predicted_boolean_value": risks >= threshold,
        "predicted_boolean_probability": risks,
    }
    with replacing(Path(path)) as temporary:
        pq.write_table(pa.table(table), temporary)


def meds_shards(source: Source) -> Source:
    """The folder ``data`` if ``source`` is a data set's folder, and else ``source`` itself."""
    if isinstance(source, list | tuple):
        return list(map(meds_shards, source))
    if isinstance(source, str | os.PathLike) and any(
        Path(source).expanduser().glob("data/**/*.parquet")
    ):
        return Path(source) / "data"
    return source


class _EventReader(RowReader):
    """Keeps the rows without a time as static features."""

    def __init__(
        self, source: Source, value: str | None, columns: Sequence[str] | None, **options: Any
    ) -> None:
        super().__init__(
            source, "subject_id", "time", "code", value, columns, occurrences=True, **options
        )
        self._timeless: list[pd.DataFrame] = []
        self._texts = ["text_value"] if all("text_value" in t.header for t in self.tables) else []

    @property
    def keys(self) -> list[str]:
        return [*super().keys, *self._texts]

    def take_timeless(
        self, cursor: Cursor, series: np.ndarray, rows: np.ndarray, has_data: np.ndarray
    ) -> None:
        cells = {"series": series[rows], "number": np.nan, "text_value": None}
        for name in ["code", *self._texts]:
            cells[name] = text.as_text(cursor[name].filter(rows)).to_numpy(zero_copy_only=False)
        if self.value is not None:
            cells["number"] = cursor.numbers([self.value], ~rows)[rows, 0]
        self._timeless.append(pd.DataFrame(cells).dropna(subset="code"))

    def static_features(self) -> tuple[np.ndarray, tuple[str, ...]]:
        ids = self.ids()
        if not self._timeless:
            return np.empty((len(ids), 0), np.float32), ()
        rows = (
            pd.concat(self._timeless, ignore_index=True)
            .drop_duplicates()
            .astype({"code": object, "text_value": object})
        )
        is_number = rows["number"].notna()
        codes, texts = rows["code"], rows["text_value"]
        without_number = codes.mask(codes.isin(codes[is_number]), codes + OCCURRED)
        without_number = without_number.mask(texts.notna(), codes + "=" + texts.fillna(""))
        rows["feature"] = codes.where(is_number, without_number)
        ours = rows["series"] >= 0  # the others only name features, so each split has them all
        if len(twice := rows[ours & is_number & rows.duplicated(["series", "feature"])]):
            raise ValueError(
                f"the subject {ids[twice['series'].iloc[0]]} has two values of the static code "
                f"{twice['code'].iloc[0]!r}; keep one, or give them times"
            )
        places, features = pd.factorize(rows["feature"], sort=True)
        if len(features) > MAX_CATEGORIES:
            raise ValueError(
                f"the rows without a time make {len(features):,} static features, such as "
                f"{names.preview(features[:3])}; the limit is {MAX_CATEGORIES:,}"
            )
        values = np.zeros((len(ids), len(features)), np.float32)
        values[:, np.unique(places[is_number])] = np.nan
        values[rows["series"][ours], places[ours]] = rows["number"][ours].fillna(1)
        return values, tuple(features)
