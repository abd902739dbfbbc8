"""The commands that keep a history: index, remove, verify and search."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pytsm
from tests.cli_runs import attempt, refused, run

INDEX = "index m days -o h"


def write_day(day, shift=0):
    """Two pumps, hourly. The first day starts at 02:00, so windows of 6h cross midnight."""
    times = pd.date_range(f"2024-03-0{day}", periods=24, freq="h")[2 * (day == 1) :]
    table = pd.MultiIndex.from_product([["p1", "p2"], times], names=["id", "time"]).to_frame()
    table[["heat", "flow"]] = np.random.default_rng(day).normal(size=(len(table), 2)) + shift
    table.to_csv(f"days/{day}.csv", index=False)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        Path("days").mkdir()
        write_day(1)
        run("fit days -m retriever --window 6h --set encoder=none --set max_epochs=1 -o m")
    return folder


@pytest.fixture(autouse=True)
def folder(template, tmp_path, monkeypatch):
    shutil.copytree(template, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def spans(options=""):
    hits = run(f"search m days/1.csv --history h -k 99 --no-collapse {options}").table
    return sorted(hits[hits["query"] == 0][["id", "start", "end"]].to_numpy().tolist())


def test_the_same_command_adds_each_new_day():
    assert "Added 8 rows (0 grown, 0 replaced) and skipped 0; h holds 8" in run(INDEX).err
    write_day(2)
    assert "Added 10 rows (2 grown, 0 replaced) and skipped 6; h holds 16" in run(INDEX).err
    assert "Added 0 rows (0 grown, 0 replaced) and skipped 16; h holds 16" in run(INDEX).err
    assert ["p1", "2024-03-01 20:00:00", "2024-03-02 01:00:00"] in spans()

    write_day(2, shift=0.5)
    refused(INDEX, 1, "already stored with other values")
    assert "(0 grown, 10 replaced) and skipped 6; h holds 16" in run(f"{INDEX} --replace").err
    assert len(spans("--among p2 --since 2024-03-02 --until 2024-03-02T13:00")) == 2
    assert len(spans("--radius 0")) == 1

    assert "Removed 6 rows" in run("remove m --history h --before 2024-03-02").err
    assert "Added 0 rows" in run(f"{INDEX} --since 2024-03-02").err
    assert "Removed 5 rows; h holds 5" in run("remove m --history h --series p1 --optimize").err
    refused("remove m --history h", 2, "--series")


def test_a_refined_search_gives_the_hits_of_find():
    write_day(2)
    run(f"{INDEX} --window 6h --stride 1h")
    options = "--refine days --scale heat=2,flow=1 --exclude-own-series --plot hits.svg"
    hits = run(f"search m days/1.csv --history h -k 2 {options}").table
    queries, history = pytsm.read_panel("days/1.csv").windows("6h"), pytsm.read_panel("days")
    expected = pytsm.find(queries, history, 2, scale=[2, 1], exclude_own_series=True)
    assert hits["start"].tolist() == expected["start"].astype(str).tolist()
    np.testing.assert_allclose(hits["distance"], expected["distance"], rtol=1e-5)
    assert "<svg" in Path("hits.svg").read_text()
    refused("search m days --history h --metric shape", 1, "refine")


def test_an_add_without_windows_says_so():
    assert "warning: nothing was added" in run(f"{INDEX} --window 100").err


@pytest.mark.parametrize("first_time", [True, False])
def test_a_run_that_is_overtaken_loses_no_rows(monkeypatch, first_time):
    if not first_time:
        run(f"{INDEX} --since 2024-03-01T20:00")
    write_day(3)
    add = pytsm.Retriever.add

    def add_after_another_run(*arguments, **options):
        monkeypatch.setattr(pytsm.Retriever, "add", add)
        run("index m days/3.csv -o h")
        return add(*arguments, **options)

    monkeypatch.setattr(pytsm.Retriever, "add", add_after_another_run)
    done = attempt("index m days/1.csv -o h")
    assert done.code == 1 and "run it again" in done.err
    assert "holds 16" in run("index m days/1.csv -o h").err


def test_a_first_run_that_was_killed_can_be_repeated():
    run(INDEX)
    Path("h/pytsm-index.jsonl").unlink()  # which is written last
    assert "holds 8" in run(INDEX).err
    assert len(list(Path("h").glob("*.codes"))) == 1


def test_damage_is_found():
    run(INDEX)
    assert run("verify h m").out == "h is sound: 8 rows\nm is sound: a Retriever\n"
    (codes,) = Path("h").glob("*.codes")
    codes.write_bytes(bytes(codes.stat().st_size))
    refused("search m days --history h", 1, "damaged")

    large = pytsm.HammingIndex(64)
    large.add(np.ones((10_000, 8), np.uint8))
    large.save("large")
    (codes,) = Path("large").glob("*.codes")
    with codes.open("r+b") as file:
        file.write(b"\0")
    refused("verify large", 1, "damaged")
