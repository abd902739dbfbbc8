"""The one rule by which labels, weights and groups are matched to rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pytsm.data import arrays, clock, moments, names
from pytsm.data.aliases import PerRow, SeriesData
from pytsm.data.ids import find_ids, spelled
from pytsm.data.panel import as_panel
from pytsm.data.sequences import Sequences

_ID_NAMES = ("id", "subject_id")  # the second of each pair is the MEDS standard's
_TIME_NAMES = ("time", "prediction_time")


def match_labels(data: SeriesData, y: PerRow, argument: str = "y") -> np.ndarray:
    """The labels of ``data``'s rows, [N] or [N, labels], all of which must be known."""
    labels = label_table(data, y, argument)
    refuse_unknown(data, labels.isna().to_numpy().any(axis=1), argument)
    return label_values(labels)


def label_values(labels: pd.DataFrame) -> np.ndarray:
    """A table of known labels as [N], or as [N, labels] if it has several columns."""
    values = (labels.iloc[:, 0] if labels.shape[1] == 1 else labels).to_numpy()
    return np.array(values.tolist()) if values.dtype == object else values


def refuse_unknown(data: SeriesData, unknown: np.ndarray, argument: str) -> None:
    if unknown.any():
        ids = data.ids if isinstance(data, Sequences) else np.arange(len(unknown))
        raise ValueError(
            f"{argument} is missing for the id {names.preview(pd.unique(ids[unknown]))}; "
            "give those values, or leave the rows out"
        )


def label_table(data: SeriesData, y: PerRow, argument: str = "y") -> pd.DataFrame:
    """``y`` as a table with a line for each row of ``data``. Unnamed columns are numbered.

    A list or an array is taken in order. A pandas object is matched by id, and rows of one series
    share its label; if it also has times, it is matched by id and prediction time. The ids and
    times are its index, or columns of a table. An array of series has no ids, so beside one a
    pandas object is taken in order too, as scikit-learn's splitters leave it.
    """
    if hasattr(y, "to_pandas"):  # Polars and Arrow: a lone column has no ids, so it is plain
        y = y.to_pandas()
        y = y.to_numpy() if y.ndim == 1 else y
    if isinstance(y, Mapping):
        y = pd.Series(y).rename_axis("id")
    if not isinstance(y, pd.Series | pd.DataFrame):
        values = arrays.to_numpy(y)
        if values.ndim not in (1, 2) or len(values) != len(data) or 0 in values.shape[1:]:
            raise ValueError(
                f"{argument} must have a label for each of the {len(data)} rows, not shape "
                f"{values.shape}; a pandas Series indexed by id is matched by id"
            )
        return pd.DataFrame(values)
    table = y.to_frame() if isinstance(y, pd.Series) else y
    if not isinstance(data, Sequences):
        if len(table) == len(data) and not _named(table, _ID_NAMES):
            return _in_order(table, argument)
        data = as_panel(data)
    table = _keyed(table, data, argument)
    if not table.shape[1]:
        raise ValueError(f"{argument} has no column of values beside its ids")
    return _by_key(table, data, argument).reset_index(drop=True)


def _in_order(table: pd.DataFrame, argument: str) -> pd.DataFrame:
    rows = pd.RangeIndex(len(table))
    if rows.isin(table.index).all() and not table.index.equals(rows):
        raise ValueError(
            f"X is an array without ids, and {argument}'s index is a shuffle of its row numbers. "
            f"Pass {argument}.to_numpy() to take it in order, or Panel.from_array(X) to match "
            "by id."
        )
    return table.reset_index(drop=True)


def _named(table: pd.DataFrame, wanted: tuple[str, ...]) -> list[Any]:
    return [name for name in table.columns if names.fold(name) in wanted]


def _keyed(table: pd.DataFrame, data: Sequences, argument: str) -> pd.DataFrame:
    """The table with its ids, and its times if it has any, for its index."""
    if table.index.nlevels > 1 or table.shape[1] == 1:
        return table
    timed = data.prediction_times is not None
    ids = _named(table, _ID_NAMES)
    if not ids and table.index.name is None:
        wanted = spelled(pd.unique(data.ids))
        for name, column in table.items():
            found = wanted.isin(spelled(column.unique()))
            if (found.all() or (column.is_unique and found.any())) and not _is_flag(column):
                ids.append(name)
    if len(ids) > 1:
        raise ValueError(
            f"{argument}'s columns {names.preview(ids)} could each hold the ids; "
            f"pass {argument}.set_index(...)"
        )
    table = table.set_index(ids) if ids else table
    if table.shape[1] == 1:
        return table
    # Labels as of a time must not be taken for labels of the whole series, which holds the future.
    times = _named(table, _TIME_NAMES) if timed or ids else []
    if timed and not times:
        times = [name for name in table if _holds_the_times(table[name], data)]
    return table.set_index(times[:1], append=True) if times else table


def _is_flag(column: pd.Series) -> bool:
    return bool(column.dropna().isin([0, 1]).all())


def _holds_the_times(column: pd.Series, data: Sequences) -> bool:
    assert data.prediction_times is not None
    try:
        times = moments.like(column, data.prediction_times, data.timezone)
    except ValueError:
        return False
    return not _is_flag(column) and bool(np.isin(data.prediction_times, times).all())


def _by_key(table: pd.DataFrame, data: Sequences, argument: str) -> pd.DataFrame:
    index = table.index
    if index.nlevels > 2:
        raise ValueError(f"{argument}'s index must hold ids, or ids and times, and no more")
    if index.nlevels == 2:
        return _by_id_and_time(table, data, argument)
    if np.array_equal(index, data.ids):  # so rows of one series can differ
        return table
    if _could_be_row_numbers(index, data):
        raise ValueError(
            f"{argument}'s index has no name and looks like pandas' row numbers, not like ids. "
            f"To match by id, use set_index(the column of ids), or {argument}.rename_axis('id') "
            f"if these are the ids; to match by position, pass {argument}.to_numpy()"
        )
    table = _without_repeats(table, argument)
    hint = f". To match by position, pass {argument}.to_numpy()"
    return table.iloc[find_ids(data.ids, table.index, argument, hint)]


def _could_be_row_numbers(index: pd.Index, data: Sequences) -> bool:
    """Whether an index is pandas' default one, perhaps sorted or filtered, and not the ids."""
    if index.name is not None or index.dtype.kind not in "iu" or not len(index):
        return False
    if not index.is_unique:  # tables that were stacked with pandas.concat
        return index.min() == 0 and not data.numbered_series
    if (index.min(), index.max()) == (0, len(index) - 1):
        return data.numbered_series != len(index)
    thinned = index.min() == 0 and index.max() < 2 * len(index)
    return thinned and not data.numbered_series and 0 not in data.ids


def _without_repeats(table: pd.DataFrame, argument: str) -> pd.DataFrame:
    if table.index.is_unique:
        return table
    keys = table.index.to_frame(index=False)
    lines = pd.concat([keys, table.reset_index(drop=True)], axis=1, ignore_index=True)
    table = table[~lines.duplicated().to_numpy()]
    clashing = table.index[table.index.duplicated()]
    if len(clashing):
        raise ValueError(
            f"{argument} gives the id {names.preview(clashing[:1])} different labels; keep one, or "
            "index it by id and time for rows from panel.at or panel.each_step"
        )
    return table


def _by_id_and_time(table: pd.DataFrame, data: Sequences, argument: str) -> pd.DataFrame:
    """Rows without a prediction time are matched by the time of their last step."""
    if names.fold(table.index.names[0]) in _TIME_NAMES:
        table = table.swaplevel()
    wanted = data.ends if data.prediction_times is None else data.prediction_times
    times = moments.like(table.index.get_level_values(1), wanted, data.timezone)
    series, ids = pd.factorize(table.index.get_level_values(0))
    own = find_ids(data.ids, pd.Index(ids), argument)
    if np.array_equal(own, series) and np.array_equal(wanted, times):
        return table
    table = _without_repeats(table, argument)
    series = pd.Index(ids).get_indexer(table.index.get_level_values(0))
    times = moments.like(table.index.get_level_values(1), wanted, data.timezone)
    common = np.result_type(clock.ticks(times), clock.ticks(wanted))
    have = pd.MultiIndex.from_arrays([series, clock.ticks(times).astype(common)])
    places = have.get_indexer(pd.MultiIndex.from_arrays([own, clock.ticks(wanted).astype(common)]))
    if (places < 0).any():
        row = int(places.argmin())
        time = pd.Index(clock.with_zone(wanted[row : row + 1], data.timezone))[0]
        raise ValueError(
            f"{argument} has nothing for the id {names.preview(data.ids[[row]])} at the time "
            f"{time}; make the rows from its own ids and times, with panel.at(ids, times)"
        )
    return table.iloc[places]
