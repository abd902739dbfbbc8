"""A Panel's measurements as their source has them, since a Panel keeps only float32."""

import numpy as np
import pandas as pd

from pytsm.data import clock
from pytsm.data.panel import Panel
from pytsm.data.reading.kinds import ColumnKind
from pytsm.data.reading.rows import RowReader


def exact_cells(reader: RowReader, panel: Panel) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Two tables with a row for each step: float64 numbers, and the texts that spelled them.

    ``reader`` must read the source of ``panel``. Gaps and merged repeats are missing. The
    static features follow the variables.
    """
    parts = []
    for cursor, rows, kept in reader.read():
        for place, name in enumerate(reader.value_columns):
            cells = ColumnKind(name, "text", as_text=False).read(cursor)
            own = cells.places[kept]
            part = {
                "series": rows.series,
                "time": clock.ticks(rows.times),
                "slot": place if rows.slots is None else rows.slots,
                "number": cells.numbers[own],
                "text": cells.texts.take(own).to_pandas(),
            }
            parts.append(pd.DataFrame(part).dropna(subset="number"))
    found = pd.concat(parts)
    variables, places = reader.variables()
    columns = pd.Index(panel.variables).get_indexer(variables)[places[found["slot"]]]
    series = np.repeat(pd.Index(reader.ids()).get_indexer(panel.ids), panel.lengths)
    keys = pd.MultiIndex.from_arrays([series, clock.ticks(panel.times)])
    shown, distinct = keys.factorize()  # windows may show a step several times
    steps = distinct.get_indexer(pd.MultiIndex.from_frame(found[["series", "time"]]))

    values = np.empty((len(distinct), len(panel.variables)), np.float32)
    values[shown] = panel.values
    same = (steps >= 0) & (columns >= 0)
    same &= values[steps, columns] == found["number"].to_numpy(np.float32)
    numbers, texts = np.full(values.shape, np.nan), np.full(values.shape, None)
    numbers[steps[same], columns[same]] = found["number"][same]
    texts[steps[same], columns[same]] = found["text"][same]
    exact = pd.DataFrame(numbers[shown], columns=panel.variables)
    spelled = pd.DataFrame(texts[shown], columns=panel.variables)
    static, static_names = reader.static_features()
    for name in panel.static_names:
        column = static[:, static_names.index(name)].astype(float)
        exact[name] = column[series]
        spelled[name] = np.array([str(x).removesuffix(".0") for x in column], object)[series]
    return exact, spelled
