"""The readers beside pandas."""

import pandas as pd

import pytsm
from benchmarks.tables import pivoted, write
from benchmarks.wide.job import Job


class Readers(Job):
    title, axes = "readers", "rows of a file; a tenth of that for read_table and read_labels"
    tiny, usual, tenfold = (600,), (240_000,), (2_400_000,)

    @classmethod
    def name_of(cls, method):
        reader, *source = method.replace("csv", "CSV").replace("parquet", "Parquet").split("_from_")
        return " from ".join([reader, *(words.replace("_", " ") for words in source)])

    def prepare(self, rows):
        self.rows = rows

    def _panel(self, source):
        calls = {"pytsm": lambda: pytsm.read_panel(source), "pandas": lambda: pivoted(source)}
        assert calls["pytsm"]().lengths.sum() == len(calls["pandas"]())
        return calls

    def _file(self, shape, suffix):
        return write(self.folder, shape, False, suffix, self.rows)

    def read_panel_from_long_csv(self):
        return self._panel(self._file("clinical", ".csv"))

    def read_panel_from_wide_parquet(self):
        return self._panel(self._file("wide", ".parquet"))

    def read_panel_from_a_frame(self):
        return self._panel(pd.read_parquet(self._file("clinical", ".parquet")))

    def stream_panels(self):
        path = self._file("wide", ".parquet")
        return {
            "pytsm": lambda: sum(map(len, pytsm.stream_panels(path, size=25, stride=12))),
            "pandas": lambda: pivoted(path),
        }

    def read_visits(self):
        path = self._file("sparse", ".csv")

        def with_pandas():
            table = pd.read_csv(path, engine="pyarrow", usecols=["id", "time", "variable"])
            table = table.astype({"id": "category", "variable": "category"})
            return table.drop_duplicates().sort_values(["id", "time"])

        return {"pytsm": lambda: pytsm.read_visits(path, code="variable"), "pandas": with_pandas}

    def _beside_read_csv(self, read, table, finish):
        table.to_csv(path := self.folder / "table.csv", index=False)
        return {
            "pytsm": lambda: read(path),
            "pandas/c": lambda: finish(pd.read_csv(path)),
            "pandas/arrow": lambda: finish(pd.read_csv(path, engine="pyarrow")),
        }

    def read_table(self):
        table = pd.read_parquet(self._file("wide", ".parquet")).iloc[: self.rows // 10, 2:]
        return self._beside_read_csv(pytsm.read_table, table, lambda read: read)

    def read_labels(self):
        ids = pd.Series(range(self.rows // 10))
        table = pd.DataFrame({"id": "p" + ids.astype(str), "died": ids % 2})
        return self._beside_read_csv(
            pytsm.read_labels, table, lambda read: read.drop_duplicates().set_index("id")
        )


JOBS = (Readers,)
