"""scikit-learn's ``set_output``, for a transformer that returns series as well as tables."""

import importlib
from collections.abc import Sequence
from typing import TypeAlias

import pandas as pd
import pyarrow as pa

from pytsm.data.aliases import SeriesData
from pytsm.missingness.table import TableView

# What can be filled: series, an array, or a table of pandas, Arrow or Polars.
Fillable: TypeAlias = SeriesData | pd.DataFrame | pa.Table

CONTAINERS = ("default", "pandas", "polars")


def in_container(table: Fillable, container: str, columns: Sequence[str]) -> Fillable:
    """An array or a data frame of any library, in this container and with these column names.

    ``"default"`` keeps the container that it has.
    """
    columns = list(columns)
    view = TableView(table)
    if container == "pandas" or (container == "default" and isinstance(table, pd.DataFrame)):
        return view.frame.set_axis(columns, axis=1)
    if container == "polars":
        arrow = view.arrow
        if arrow is None:
            arrow = pa.Table.from_pandas(view.frame, preserve_index=False)
        return importlib.import_module("polars").DataFrame(arrow.rename_columns(columns))
    return table
