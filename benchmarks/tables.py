"""Tables to read, and pandas' way of reading them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

# Variables, and how many of them a step observes
SHAPES = {"full": (10, 10), "clinical": (37, 6), "sparse": (5000, 2), "wide": (10, None)}


def write(folder, shape, shuffled, suffix, rows):
    """Series of 100 steps at irregular minutes, with text ids."""
    width, observed = SHAPES[shape]
    random = np.random.default_rng(0)
    row = random.permutation(rows) if shuffled else np.arange(rows)
    step = row // (observed or 1)
    series = step // 100
    minutes = 30 * (step % 100) + step * 7919 % 29 + 60 * series
    ids = pa.array([f"p{number:06}" for number in range(series.max() + 1)])
    table = {"id": ids.take(series), "time": (1_700_000_000 + 60 * minutes).astype("M8[s]")}
    if observed:
        variables = pa.array([f"v{number}" for number in range(width)])
        table["variable"] = variables.take((step * 7919 + row % observed) % width)
    for name in ["value"] if observed else [f"v{number}" for number in range(width)]:
        table[name] = random.integers(0, 20_000, rows) / 100
    path = folder / f"{shape}{'-shuffled' * shuffled}{suffix}"
    if suffix == ".parquet":
        pq.write_table(pa.table(table), path)
    else:
        pyarrow.csv.write_csv(pa.table(table), path, pyarrow.csv.WriteOptions(quoting_style="none"))
    return path


def pivoted(source):
    """The fastest route found to the same table: Arrow's parser, categories, then a pivot."""
    if isinstance(source, pd.DataFrame):
        table = source
    elif source.suffix == ".csv":
        table = pd.read_csv(source, engine="pyarrow")
    else:
        table = pd.read_parquet(source)
    table = table.astype({name: "category" for name in ("id", "variable") if name in table})
    if "variable" not in table:
        return table.sort_values(["id", "time"])
    return table.pivot(index=["id", "time"], columns="variable", values="value")


def pivoted_by_polars(path):
    """The same table from Polars, on all cores."""
    import polars as pl

    if path.suffix == ".csv":
        names = pl.read_csv(path, n_rows=0).columns
        kinds = {"id": pl.Categorical, "variable": pl.Categorical, "time": pl.Datetime("us")}
        table = pl.read_csv(path, schema={name: kinds.get(name, pl.Float32) for name in names})
    else:
        table = pl.read_parquet(path)
    if "variable" in table.columns:
        table = table.pivot("variable", index=["id", "time"], values="value")
    return table.sort("id", "time")
