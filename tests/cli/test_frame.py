"""Help, errors, exit codes and outputs."""

import csv
import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer.main

import pytsm
from pytsm.cli import app, models
from pytsm.cli.output import Output, OutputFormat, aligned
from pytsm.ops import backends
from tests.cli_runs import attempt, refused, run, write_cohort

FIT = "fit wide.csv --labels labels.csv --set max_epochs=1 --set n_members=1 -q"


@pytest.fixture(autouse=True)
def cohort(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_cohort(tmp_path)


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "pytsm", "fit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0 and "--labels" in done.stdout
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded and loaded.isdisjoint({"torch", "numpy", "pandas", "sklearn"})


def test_the_process_exits_with_the_code():
    command = [sys.executable, "-m", "pytsm", "fly"]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == 2


def test_every_command_has_help():
    overview = run("").out
    for name in typer.main.get_command(app).commands:
        assert name in overview
        assert f"pytsm {name}" in run(f"{name} -h").out
    assert pytsm.__version__ in run("--version").out


def test_every_command_that_reads_data_can_be_quiet():
    for name, command in typer.main.get_command(app).commands.items():
        options = {parameter.name for parameter in command.params}
        assert "quiet" in options or "data" not in options, name


def test_info():
    command = [sys.executable, "-X", "importtime", "-m", "pytsm", "info"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert all(line.startswith("import time:") for line in done.stderr.splitlines())
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert loaded.isdisjoint({"pandas", "sklearn"})
    lines = done.stdout.splitlines()
    assert f"CPU backend       {backends.choose('cpu')}" in lines
    assert any(line.startswith("Threads") for line in lines)


@pytest.mark.parametrize("kind", models.Kind)
def test_options_are_listed(kind):
    assert "max_epochs=" in run(f"options {kind}").out


def test_settings_get_their_types():
    settings = ["encoder=none", "dropout=None", "keep-embeddings=True", "learning_rate=1e-2"]
    model = models.made("retriever", settings, 0, "cpu", True)
    assert (model.encoder, model.dropout, model.keep_embeddings) == ("none", None, True)
    assert model.learning_rate == 0.01
    assert models.made("camelot", ["step=4h"], 0, "cpu", True).step == "4h"
    assert models.made("gain", ["integer=a, 2"], 0, "cpu", True).integer == ("a", "2")


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("fly", 2, "fly"),
        ("fit wide.csv", 2, "--output"),
        ("fit wide.csv -o m", 2, "--labels"),
        (f"{FIT} -o m --set hiden_size=3", 2, "try hidden_size"),
        (f"{FIT} -o m --set hidden_size=big", 2, "whole number"),
        (f"{FIT} -o m --set device=cpu", 2, "--device"),
        (f"{FIT} -o m --static sick", 2, "label cannot also be an input"),
        (f"{FIT} -o m --stride 2", 2, "--window"),
        (f"{FIT} -o m --plot m.doc", 2, ".png"),
        (f"{FIT} -o labels.csv", 2, "also an input"),
        ("impute '*.csv' -o long.csv", 2, "also an input"),
        ("impute . -o long.csv", 2, "also an input"),
        ("impute wide.csv -o filled.xls", 2, ".parquet"),
        ("impute wide.csv --format parquet", 2, "--output"),
        (f"{FIT} -o nowhere/m", 1, "does not exist"),
        (f"{FIT} -o m --time hour", 1, "no column 'hour'"),
        (f"{FIT} -o m --window 99", 1, "shorter"),
        (f"{FIT} -o m --device abacus", 1, "abacus"),
        ("fit absent.csv --labels labels.csv -o m", 1, "absent.csv"),
        ("predict absent wide.csv", 1, "absent: No such file"),
        ("predict wide.csv wide.csv", 1, "not a pytsm model"),
        ("demo --physionet absent -q", 1, "absent"),
    ],
)
def test_errors_take_one_line(command, code, message):
    refused(command, code, message)


def test_remedies_name_the_commands_own_options():
    Path("odd.csv").write_text("id,time,a\n1,01/02/2024,1\n1,03/02/2024,2\n")
    refused("impute odd.csv", 1, "pass --dayfirst or --monthfirst")
    Path("odd.csv").write_text("id,time,a\n1,0,1\n1,1,<0.1\n")
    refused("impute odd.csv", 1, "list it in --missing to")


@pytest.mark.parametrize(("problem", "code"), [(KeyboardInterrupt, 130), (OSError("full"), 1)])
def test_a_failure_while_writing_leaves_the_old_output(monkeypatch, problem, code):
    def write_half(table, file, **options):
        file.write("half")
        raise problem

    run(f"{FIT} -o m")
    Path("out.csv").write_text("old")
    before = set(Path().iterdir())
    monkeypatch.setattr(pd.DataFrame, "to_csv", write_half)
    assert attempt("predict m wide.csv -o out.csv").code == code
    assert Path("out.csv").read_text() == "old" and set(Path().iterdir()) == before


TEXTS = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\t=1", "x\r=1", "-1.5", "007", "é", None]
TABLE = pd.DataFrame(
    {
        "=head": pd.Series(TEXTS, dtype=object),
        "kind": pd.Categorical(TEXTS),
        "value": np.float32([-7.35] * 10 + [np.nan]),
        "time": pd.Timestamp("2024-01-02 03:04", tz="UTC"),
    }
)


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.CSV.gz"])
def test_text_stays_text_in_a_spreadsheet(name):
    Output(Path(name)).write(TABLE)
    with (gzip.open if name.endswith("gz") else open)(name, "rt", newline="") as file:
        header, *rows = csv.reader(file, delimiter="\t" if "tsv" in name else ",")
    expected = [f"'{text}" for text in TEXTS[:6]] + TEXTS[6:-1] + [""]
    assert header[0] == "'=head"
    assert [row[0] for row in rows] == [row[1] for row in rows] == expected
    assert rows[0][2] == "-7.35"


def test_json_and_parquet_hold_the_exact_values():
    Output(Path("out.parquet")).write(TABLE)
    Output(Path("out"), OutputFormat.json).write(TABLE)
    assert list(pd.read_parquet("out.parquet")["=head"][:-1]) == TEXTS[:-1]
    records = json.loads(Path("out").read_text())
    assert [record["kind"] for record in records] == TEXTS
    assert (records[0]["value"], records[-1]["value"]) == (-7.35, None)
    assert records[0]["time"] == "2024-01-02T03:04:00+00:00"


def test_a_shown_table_is_short_and_inert():
    text = aligned(pd.DataFrame({"id": ["\x1b[2J"] * 500, "p": 0.123456}), rows=10)
    assert "\x1b" not in text and "0.1235" in text and "500 rows" in text
    assert len(text.splitlines()) < 15
