"""MEDS, cohorts and workbooks, beside pandas."""

import numpy as np
import pandas as pd

import pytsm
from benchmarks.tables import pivoted, write
from benchmarks.wide.job import Job


class Events(Job):
    title, axes = "readers", "rows of a file; a hundredth of that for a workbook"
    tiny, usual, tenfold = (600,), (120_000,), (1_200_000,)

    @classmethod
    def name_of(cls, method):
        return method.replace("_with_", " with ").replace("_from_", " from ")

    def prepare(self, rows):
        self.path = write(self.folder, "clinical", False, ".parquet", rows)
        self.table = pd.read_parquet(self.path)

    def read_meds(self):
        series = pd.factorize(self.table["id"])[0]
        events = self.table.assign(id=series, value=self.table["value"].where(series % 2 == 0))
        events.columns = ["subject_id", "time", "code", "numeric_value"]
        events.to_parquet(path := self.folder / "events.parquet")

        def with_pandas():
            table = pd.read_parquet(path, read_dictionary=["code"])
            table = table.assign(bare=table["numeric_value"].isna()).fillna({"numeric_value": 1})
            keys = {"index": ["subject_id", "time"], "columns": ["code", "bare"]}
            return table.pivot(**keys, values="numeric_value")

        assert pytsm.read_meds(path).lengths.sum() == len(with_pandas())
        return {"pytsm": lambda: pytsm.read_meds(path), "pandas": with_pandas}

    def read_panel_with_origin(self):
        origin = self.table.groupby("id")["time"].min()[::2]

        def with_pandas():
            table = pd.read_parquet(self.path).merge(origin.rename("origin"), on="id")
            return pivoted(table.assign(time=table["time"] - table["origin"]))

        def with_pytsm():
            return pytsm.read_panel(self.path, ids=origin.index, origin=origin)

        np.testing.assert_array_equal(with_pytsm().times, with_pandas().index.get_level_values(1))
        return {"pytsm": with_pytsm, "pandas": with_pandas}

    def read_panel_from_xlsx(self):
        self.table[: len(self.table) // 100].to_excel(path := self.folder / "a.xlsx", index=False)
        return {
            "pytsm": lambda: pytsm.read_panel(path),
            "pandas": lambda: pivoted(pd.read_excel(path, engine="calamine")),
        }


JOBS = (Events,)
