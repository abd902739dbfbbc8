"""The readers beside pandas, and the commands."""

import os
import subprocess
import sys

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


class Commands(Job):
    """Each runs in a new process on a long CSV, and returns that process's peak memory."""

    title, axes = "pytsm", "simulated stays"
    tiny, usual, tenfold = (30,), (1000,), (10_000,)
    unsized = "imports_alone", "help", "info", "options", "demo", "bench"
    # A child's peak memory starts at that of its parent, so a small launcher stands between.
    _LAUNCHER = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )

    def prepare(self, count):
        panel, died = pytsm.datasets.simulate_icu(count, seed=7)
        panel = panel.select_static([])
        panel.to_frame(long=True).to_csv(self.folder / "stays.csv", index=False)
        died.to_csv(self.folder / "died.csv")
        few = {"max_epochs": 1}
        pytsm.GRUDClassifier(**few).fit(panel[:300], died).save(self.folder / "grud")
        pytsm.Retriever(**few).fit(panel[:300], died).save(self.folder / "retriever")
        camelot = pytsm.CAMELOTClassifier(n_clusters=3, **few)
        camelot.fit(panel[:300], died).save(self.folder / "camelot")
        pytsm.GAINImputer(steps_per_epoch=2, **few).fit(panel[:300]).save(self.folder / "gain")

    def _python(self, *arguments):
        def run():
            launched = [sys.executable, "-c", self._LAUNCHER, sys.executable, *arguments]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            printed = subprocess.check_output(launched, cwd=self.folder, env=environment)
            return int(printed.split()[-1])

        return {"pytsm": run}

    def _command(self, line):
        return self._python("-m", "pytsm", *line.split())

    def imports_alone(self):
        """The baseline: what any script on these libraries pays before it starts."""
        return self._python("-c", "import torch, pandas, sklearn.base")

    def help(self):
        return self._command("--help")

    def info(self):
        return self._command("info")

    def options(self):
        return self._command("options grud")

    def demo(self):
        return self._command("demo -q")

    def bench(self):
        return self._command("bench grud --seconds 0.1 -q")

    def fit(self):
        return self._command("fit stays.csv --labels died.csv --set max_epochs=2 -o fitted -q")

    def predict(self):
        return self._command("predict grud stays.csv -o risks.csv")

    def evaluate(self):
        return self._command("evaluate grud stays.csv --labels died.csv -o scores.csv")

    def cluster(self):
        return self._command("cluster camelot stays.csv -o clusters.csv")

    def explain(self):
        return self._command("explain camelot stays.csv -o importance.csv")

    def impute(self):
        return self._command("impute stays.csv -m gain -o filled.csv -q")

    def index(self):
        return self._command("index retriever stays.csv --history history -q")

    def search(self):
        if not (self.folder / "history").exists():
            self.index()["pytsm"]()
        return self._command("search retriever stays.csv --history history -o hits.csv")


JOBS = Readers, Commands
