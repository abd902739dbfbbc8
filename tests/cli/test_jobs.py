"""Each model from files to files."""

import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import pytsm
from tests.cli_runs import QUICK, refused, run, write_cohort

GRUD = f"-m grud {QUICK} --set n_members=1 --set summary_size=8"


@pytest.fixture(autouse=True)
def cohort(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_cohort(tmp_path)


def scores(done):
    return dict(done.table[["metric", "value"]].to_numpy())


def is_picture(name):
    return "<svg" in Path(name).read_text()


def test_grud(cohort):
    _, labels = cohort
    fit = run(f"fit wide.csv --labels labels.csv --static static0,static1 {GRUD} -o m --plot f.svg")
    assert not fit.out and "Training" in fit.err and is_picture("f.svg")

    table = run("predict m wide.csv").table
    assert list(table) == ["id", "prediction", "p_0", "p_1"]
    assert list(table["id"]) == list(labels["id"])
    panel = pytsm.read_panel("wide.csv", static=["static0", "static1"])
    np.testing.assert_allclose(table[["p_0", "p_1"]], pytsm.load("m").predict_proba(panel))

    found = scores(run("evaluate m wide.csv --labels labels.csv --plot e.svg"))
    assert found["auroc"] == pytest.approx(roc_auc_score(labels["sick"], table["p_1"]))
    assert found["auroc"] > 0.9 and is_picture("e.svg")
    assert list(run("explain m").table) == ["variable", "gap", "kept"]
    refused("cluster m wide.csv", 1, "holds a grud model")

    windows = run("predict m wide.csv --window 4 --stride 2").table
    assert list(windows)[:3] == ["id", "start", "end"] and len(windows) == len(panel.windows(4, 2))


def test_a_model_remembers_its_columns_and_takes_others(cohort):
    cohort[1].rename(columns={"id": "stay"}).to_csv("stays.csv", index=False)
    run(f"fit long.csv --id stay --variable name --value level --labels stays.csv {GRUD} -o m -q")
    cohort[0].dropna(subset=["a", "b", "c"], how="all").to_parquet("wide.parquet")
    long = run("predict m long.csv").table.set_index("id").sort_index()
    wide = run("predict m wide.parquet --id id --columns c,b,a").table.set_index("id")
    pd.testing.assert_frame_equal(long, wide, atol=1e-5)


@pytest.mark.parametrize(
    "arguments",
    [
        "both.csv --label sick",
        "both.csv --labels labels.csv",
        "rows.csv --labels labels.csv",
        "noted.csv --labels labels.csv --ignore Note",
        "wide.csv --labels people.csv --label sick --static-file people.csv",
    ],
)
def test_a_label_is_never_an_input(cohort, arguments):
    wide, labels = cohort
    wide.merge(labels).to_csv("both.csv", index=False)
    wide.merge(labels).melt(["id", "time"]).to_csv("rows.csv", index=False)
    wide.assign(note="seen").to_csv("noted.csv", index=False)
    labels.assign(ward=["x"] * 40 + ["y"] * 40).to_csv("people.csv", index=False)
    run(f"fit {arguments} {GRUD} --set max_epochs=1 -o m")
    scaling = pytsm.load("m").scaling_
    assert scaling.variables == ("a", "b", "c", "static0", "static1")
    assert scaling.static_names == (("ward=x", "ward=y") if "people" in arguments else ())


def test_the_default_model_gives_decay_curves():
    run(f"fit wide.csv --labels labels.csv {QUICK} --set max_epochs=1 --set n_members=1 -o m")
    assert isinstance(pytsm.load("m"), pytsm.Classifier)
    assert list(run("explain m --gap 1 --gap 2").table["gap"][:2]) == [1, 2]


def test_several_labels(cohort):
    labels = cohort[1].assign(**{"well, or not": 1 - cohort[1]["sick"]})
    labels.to_csv("labels.csv", index=False)
    run(f"fit wide.csv --labels labels.csv {GRUD} -o m")
    assert list(run("predict m wide.csv").table) == ["id", "p_sick", "p_well, or not"]
    assert scores(run("evaluate m wide.csv --labels labels.csv"))["auroc"] > 0.9


def test_hitanet(cohort):
    wide, labels = cohort
    visits = wide[["id", "time"]].assign(icd=np.where(wide["a"] > 1, "=A1", "007"))
    visits.to_csv("visits.csv", index=False)
    run(
        "fit visits.csv --code icd --labels labels.csv -m hitanet -o m "
        "--set max_epochs=2 --set n_members=1 --set width=8"
    )
    assert len(run("predict m visits.csv").table) == len(labels)
    weights = run("explain m visits.csv --series 0101 --plot a.svg").table
    assert set(weights["id"]) == {"0101"} and weights["fused"].sum() == pytest.approx(1, abs=1e-4)
    assert set(weights["codes"]) == {"'=A1", "007"} and is_picture("a.svg")
    refused("explain m visits.csv --series 101", 1, "no series has the id '101'")
    refused("explain m", 2, "give their file")


def test_camelot():
    run(f"fit wide.csv --labels labels.csv -m camelot --set n_clusters=2 {QUICK} -o m")
    clusters = run("cluster m wide.csv --plot c.svg").table
    assert list(clusters) == ["id", "cluster", "p_cluster_0", "p_cluster_1"] and is_picture("c.svg")
    summary = run("cluster m wide.csv --summary").table
    assert list(summary["size"]) == list(np.bincount(clusters["cluster"]))
    assert "importance" in run("cluster m wide.csv --maps").table
    assert set(run("explain m wide.csv --series 0100").table["id"]) == {"0100"}
    assert "cluster_nmi" in scores(run("evaluate m wide.csv --labels labels.csv"))


GAIN = "--set max_epochs=2 --set hidden_size=16"


def test_gain_on_a_table():
    rng = np.random.default_rng(0)
    x = rng.normal(size=200).round(6)
    table = pd.DataFrame({"id": range(200), "x": x, "y": 2 * x, "kind": np.where(x > 0, "p", "n")})
    table.loc[::7, "y"], table.loc[3::7, "kind"] = np.nan, None
    table.to_csv("table.csv", index=False)

    run(f"impute table.csv {GAIN} -o filled.csv --plot i.svg")
    filled = pd.read_csv("filled.csv")
    assert filled.notna().all(axis=None) and is_picture("i.svg")
    pd.testing.assert_frame_equal(filled.where(table.notna()), table, check_exact=True)
    assert (filled["y"] - 2 * x).abs().max() < 1

    run(f"fit table.csv -m gain {GAIN} -o m")
    assert pytsm.load("m").ignore == ("id",)
    assert run("impute table.csv -m m").out == Path("filled.csv").read_text()
    assert list(run("impute table.csv -m m --draws 2").table["draw"]) == [1] * 200 + [2] * 200
    errors = run("evaluate m table.csv").table.set_index("method")["rmse"]
    assert errors["gain"] < errors["mean"]


def test_gain_on_series():
    filled = run(f"impute long.csv --id stay --variable name --value level {GAIN}").table
    assert list(filled) == ["stay", "time", "a", "b", "c"] and filled.notna().all(axis=None)


def test_retriever(cohort):
    wide, _ = cohort
    wide[wide["id"] < "0150"].to_csv("old.csv", index=False)
    wide[wide["id"] >= "0150"].to_csv("new.csv", index=False)
    run(f"fit old.csv --labels labels.csv -m retriever {QUICK} --set max_epochs=2 -o m")
    refused("search m new.csv", 1, "pytsm index")
    assert "Added 50 rows" in run("index m old.csv -o h").err

    hits = run("search m new.csv --history h -k 3 --past old.csv --plot h.svg").table
    assert list(hits) == ["query", "query_id", "rank", "id", "start", "end", "distance"]
    assert len(hits) == 90 and hits["id"].max() < "0150" and is_picture("h.svg")
    assert scores(run("evaluate m new.csv --past old.csv --labels labels.csv"))["map"] > 0.7

    assert "holds 80" in run("index m new.csv --history h --optimize").err
    own = run("search m new.csv --history h -k 1 --series 0160").table
    assert own[["query_id", "id", "distance"]].to_numpy().tolist() == [["0160", "0160", 0]]
    assert "0160" not in set(
        run("search m new.csv --history h --series 0160 --exclude-own-series").table["id"]
    )

    run(f"fit old.csv -m retriever {QUICK} --set max_epochs=1 -o other")
    refused("index other new.csv --history h", 1, "another encoder")
    refused("index m new.csv --history .", 1, "index")


def test_demo():
    done = run("demo --stays 200")
    assert float(re.search(r"auroc +(0\.\d+)", done.out)[1]) > 0.65
    assert "importance" in done.out and "distance" in done.out and "Training" in done.err


def test_bench(monkeypatch):
    monkeypatch.setitem(sys.modules, "pypots.nn.modules.grud", None)
    table = run("bench --batch 2 --steps 3 --variables 2 --hidden 4 --codes 50 --seconds 0").table
    ours = table[table["contender"] == "pytsm"]
    assert list(ours["kernel"]) == ["grud", "search", "attention", "least-squares"]
    assert (ours["ratio"] == 1).all() and (table["ms"] > 0).all()
    assert "torch.nn.GRU" in set(table["contender"]) and "PyPOTS" not in set(table["contender"])
