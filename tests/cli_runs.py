"""Runs the command inside the test's process, on small files."""

import contextlib
import io
import shlex
from typing import NamedTuple

import pandas as pd

from pytsm.cli import execute
from tests.estimator_contract import small_cohort

QUICK = "--set max_epochs=6 --set learning_rate=0.03 --set batch_size=32 --set hidden_size=8"


class Run(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def table(self):
        return pd.read_csv(io.StringIO(self.out), dtype={"id": str, "query_id": str})


def attempt(command):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = execute(shlex.split(command))
    return Run(code, out.getvalue(), err.getvalue())


def run(command):
    done = attempt(command)
    assert done.code == 0, done.err
    return done


def refused(command, code, message):
    done = attempt(command)
    assert (done.code, done.out) == (code, "")
    *progress, last = done.err.splitlines()
    assert last.startswith("error: ") and message in last, last
    assert len(progress) <= 1


def write_cohort(folder):
    """wide.csv, long.csv and labels.csv, whose ids have leading zeros."""
    panel, y = small_cohort(80)
    wide = panel.to_frame().assign(id=lambda table: "0" + table["id"].astype(str))
    labels = pd.DataFrame({"id": [f"0{id}" for id in panel.ids], "sick": y})
    long = wide.melt(["id", "time"], ["a", "b", "c"], "name", "level").dropna()
    wide.to_csv(folder / "wide.csv", index=False)
    long.rename(columns={"id": "stay"}).to_csv(folder / "long.csv", index=False)
    labels[::-1].to_csv(folder / "labels.csv", index=False)
    return wide, labels
