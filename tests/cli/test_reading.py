"""The reading options on the command line, and what pytsm impute gives back."""

import dataclasses
import inspect
from pathlib import Path

import pandas as pd
import pytest

import pytsm
from pytsm.cli.reading import Reading
from pytsm.data.reading.options import Spelling
from tests.cli_runs import refused, run

GAIN = "--set max_epochs=1 -q"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_reading_option_is_on_the_command_line():
    options = {field.name for field in dataclasses.fields(Spelling)}
    for reader in pytsm.read_panel, pytsm.read_meds:
        options |= set(inspect.signature(reader).parameters) - {"source", "spelling"}
    assert options <= {field.name for field in dataclasses.fields(Reading)}


def test_impute_gives_a_tables_cells_back_as_they_were_typed():
    rows = [
        f"20240115000000000{n},{'NA' if n % 2 else 'EU'},038.9,1.50,+4,true,{n}" for n in range(9)
    ]
    lines = ["record,region,code,x,y,flag,n", *rows]
    Path("t.csv").write_text("\n".join([*lines, "202401150000000009,,,,,,\n"]))
    *kept, filled = run(f"impute t.csv {GAIN}").out.splitlines()
    assert kept == lines
    assert filled.split(",")[2:6] == ["038.9", "1.5", "4", "true"]
    run(f"impute t.csv {GAIN} -o t.parquet")
    assert pd.read_parquet("t.parquet")["record"][1] == 202401150000000001


@pytest.mark.parametrize("long", [False, True])
def test_impute_keeps_every_digit_of_a_series(long):
    table = pd.DataFrame({"id": "007", "time": [2, 0, 1], "a": ["123456789", "7.350", None]})
    table = table.assign(b="0.1", born="19800229")
    (table.melt(["id", "time", "born"]) if long else table).to_csv("s.csv", index=False)
    lines = run(f"impute s.csv --static born {GAIN}").out.splitlines()
    assert lines[1::2] == ["007,0,7.350,0.1,19800229", "007,2,123456789,0.1,19800229"]
    run(f"impute s.csv --static born {GAIN} -o s.parquet")
    assert pd.read_parquet("s.parquet")["a"][::2].tolist() == [7.35, 123456789]


def test_a_cohort_and_its_origins():
    Path("e.csv").write_text("id,day,clock,x\n1,2024-03-01,09:00,<5\n1,,,3\n9,2024-03-01,09:00,1\n")
    Path("c.csv").write_text("id,admitted\n2,2024-01-01 00:00\n1,2024-03-01 08:00\n")
    options = {"time": "day,clock", "bounds": True, "skip_incomplete": True, "origin": "admitted"}
    panel = Reading(ids=Path("c.csv"), **options).whole(["e.csv"])
    assert panel.ids.tolist() == [2, 1] and panel.values.tolist() == [[5]]
    assert panel.times[0] == pd.Timedelta("1h")
    refused("impute e.csv --time day,clock --origin admitted", 2, "--ids")


def test_files_without_ids_or_a_header():
    Path("a.txt").write_text("  0   60\n  1   61\n")
    Path("b.txt").write_text("  0   90\n")
    panel = Reading(file_ids=True, separator="space", header="time,hr").whole(["?.txt"])
    assert panel.ids.tolist() == ["a", "b"] and panel.values.tolist() == [[60], [61], [90]]


def test_a_variable_in_two_units():
    Path("l.csv").write_text("id,time,variable,value,unit\n1,0,a,90,mg\n1,1,a,5,g\n")
    refused("impute l.csv", 1, "--units split")
    assert run(f"impute l.csv --units split {GAIN}").out.startswith("id,time,a (g),a (mg)\n")
    for reading in Reading(units="ignore"), Reading(ignore="unit"):
        assert reading.whole(["l.csv"]).values.tolist() == [[90], [5]]


def test_meds_is_recognised():
    Path("data").mkdir(), Path("metadata").mkdir()
    events = {"subject_id": [1, 2], "time": pd.Timestamp("2024"), "code": ["K", "flu"]}
    pd.DataFrame(events | {"numeric_value": [4, None]}).to_parquet("data/0.parquet")
    splits = pd.DataFrame({"subject_id": [1, 2], "split": ["train", "tuning"]})
    splits.to_parquet("metadata/subject_splits.parquet")
    reading = Reading(split="tuning", ignore="K")
    panel = reading.whole(["."])
    assert (panel.ids.tolist(), panel.variables, reading.keys["id"]) == (
        [2],
        ("flu",),
        "subject_id",
    )


def test_no_reading_option_is_ignored():
    Path("l.csv").write_text("id,time,variable,value\n1,0,a,1\n1,0,b,2\n")
    assert Reading(ignore="B").series(["l.csv"], streamed=True).variables == ("a",)
    refused("impute l.csv --ignore c", 2, "no column or variable is named 'c'")
    refused("impute l.csv --split train", 2, "MEDS")
    Path("t.csv").write_text("a,b\n1,2\n")
    refused("impute t.csv --repeats sum", 2, "for series")
