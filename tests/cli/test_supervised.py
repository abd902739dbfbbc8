"""Classifier and Regressor from files: what the commands give is what Python gives."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import pytsm
from tests.cli_runs import refused, run, write_cohort

OPTIONS = {"max_epochs": 2, "n_members": 1, "hidden_size": 4, "summary_size": 4, "trees": False}
QUICK = " ".join(f"--set {name}={value}" for name, value in OPTIONS.items()) + " -q"
FIT = f"fit wide.csv {QUICK} -o m"


@pytest.fixture(autouse=True)
def cohort(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_cohort(tmp_path)


@pytest.fixture
def panel(cohort):
    return pytsm.read_panel("wide.csv")


@pytest.fixture
def y(cohort):
    return cohort[1].set_index("id")["sick"]


def classifier(**options):
    return pytsm.Classifier(random_state=0, **OPTIONS | options)


def assert_fitted_as(expected, X):
    np.testing.assert_allclose(pytsm.load("m").predict_proba(X), expected.predict_proba(X), 1e-4)


def test_the_positive_class_is_named_and_can_be_chosen(y):
    text = pd.Series(
        np.where((y == 1) & (y.index < "0140"), "sepsis", "well"), y.index, name="state"
    )
    text.to_csv("text.csv")
    run(f"{FIT} --labels text.csv")
    table = run("predict m wide.csv").table
    for option, name in (("", "sepsis"), ("--positive well", "well")):
        scores = run(f"evaluate m wide.csv --labels text.csv {option}").table.set_index("metric")
        expected = metrics.average_precision_score(text == name, table[f"p_{name}"])
        assert tuple(scores.loc["auprc", ["target", "value"]]) == (name, pytest.approx(expected))
    cut = table["p_sepsis"].median()
    guess = run(f"predict m wide.csv --threshold {cut}").table["prediction"]
    assert list(guess == "sepsis") == list(table["p_sepsis"] >= cut)
    refused(
        "evaluate m wide.csv --labels text.csv --positive ill", 1, "--positive ill is not among"
    )


def test_several_models_in_one_table(cohort, panel, y):
    cohort[1].assign(patient=np.arange(80) // 4).to_csv("patients.csv", index=False)
    run(f"{FIT} --labels labels.csv")
    run(f"fit wide.csv --labels labels.csv --columns a,b {QUICK} -o other")
    command = "evaluate m other wide.csv --labels patients.csv --groups patient --bootstrap 50"
    table = run(f"{command} --plot both.svg").table
    named = {name: pytsm.load(name) for name in ("m", "other")}
    expected = pytsm.evaluate(named, panel, y, np.arange(80) // 4, n_bootstrap=50)
    pd.testing.assert_frame_equal(table.astype({"target": str}), expected)
    assert "other, 1: AUROC" in Path("both.svg").read_text()


def test_every_id_has_a_line(cohort, panel):
    run(f"{FIT} --labels labels.csv --window 6")
    done = run("predict m wide.csv")
    table, short = done.table, panel.lengths < 6
    assert list(table["id"]) == list(panel.ids) and f"{short.sum()} of 80 series" in done.err
    assert list(table["p_1"].isna()) == list(short) and ",1.0," not in done.out
    expected = pytsm.load("m").predict_proba(panel.windows(6))[:, 1]
    np.testing.assert_allclose(table["p_1"].dropna(), expected)
    assert len(run("embed m wide.csv").table) == 80


def test_quantiles_of_several_targets(panel, y):
    targets = pd.DataFrame({"days": y + 0.5, "cost": (3.5 * y).mask(y.index < "0110")})
    targets.to_csv("numbers.csv")
    refused(f"{FIT} --labels numbers.csv --label days", 1, "pass --model regressor")
    run(f"{FIT} --labels numbers.csv -m regressor --set quantiles=0.1,0.9")
    table = run("predict m wide.csv").table.set_index("id")
    assert list(table)[1:3] == ["prediction_days_q0.9", "prediction_cost_q0.1"]
    expected = pytsm.Regressor(quantiles=[0.1, 0.9], random_state=0, **OPTIONS).fit(panel, targets)
    np.testing.assert_allclose(table, expected.predict(panel).reshape(80, 4), 1e-4)
    scores = run("evaluate m wide.csv --labels numbers.csv --bootstrap 0 --plot r.svg").table
    assert len(scores.query("metric == 'coverage'")) == 2
    assert set(run("explain m wide.csv --target cost --series 0100").table["target"]) == {"cost"}


def test_labels_with_times_may_be_the_future_of_an_input(panel, y):
    cases = pd.DataFrame({"id": np.repeat(y.index, 2), "time": [1.5, 4] * 80, "a": [0, 1] * 80})
    pd.concat([cases, cases[:1].assign(id="nobody")]).to_csv("cases.csv", index=False)
    assert "'nobody', are not in the data" in run(f"{FIT} --labels cases.csv --lookback 2").err
    X = panel.at(cases["id"], cases["time"], lookback=2)
    assert_fitted_as(classifier().fit(X, cases["a"].to_numpy()), X)
    table = run("predict m wide.csv --at-file cases.csv").table
    assert list(table["time"]) == [*cases["time"], 1.5] and np.isnan(table["p_1"].iloc[-1])
    np.testing.assert_allclose(table["p_1"][:-1], pytsm.load("m").predict_proba(X)[:, 1])
    np.testing.assert_allclose(
        run("predict m wide.csv --at 1.5 --at 4").table["p_1"], table["p_1"][:-1]
    )
    assert len(run("predict m wide.csv").table) == 80
    why = run("explain m wide.csv --at 4 --series 0101 --plot why.svg").table
    assert set(why["prediction_time"]) == {4} and why["time"].dropna().between(2, 4).all()
    refused("evaluate m wide.csv --labels cases.csv --at 3", 2, "--label-time none")


def test_the_time_of_an_outcome_is_not_taken_for_a_prediction_time(cohort, panel, y):
    cohort[1].assign(time=200 - 100 * cohort[1]["sick"]).to_csv("survival.csv", index=False)
    refused(f"{FIT} --labels survival.csv --label sick", 1, "--label-time none")
    run(f"{FIT} --labels survival.csv --label sick --label-time none")
    assert_fitted_as(classifier().fit(panel, y), panel)
    assert run("evaluate m wide.csv --labels survival.csv").out.startswith("metric,value")


def test_a_label_at_each_step(cohort, panel):
    steps = cohort[0].assign(
        alarm=lambda t: (t["time"] > 3).astype(int), weight=lambda t: t["time"]
    )
    steps.to_csv("steps.csv", index=False)
    refused(f"fit steps.csv --label alarm {QUICK} -o m", 1, "pass --each-step")
    run(f"fit steps.csv --label alarm --each-step --weights weight {QUICK} -o m")
    X = panel.each_step()
    expected = classifier().fit(
        X, steps["alarm"].to_numpy(), sample_weight=steps["weight"].to_numpy()
    )
    assert_fitted_as(expected, X)
    table = run("predict m wide.csv").table
    np.testing.assert_allclose(table["time"], steps["time"])
    auroc = run("evaluate m steps.csv --bootstrap 0").table["value"][0]
    assert auroc == pytest.approx(metrics.roc_auc_score(steps["alarm"], table["p_1"]))


def test_times_count_from_an_origin(cohort, y):
    admitted = pd.Series(pd.date_range("2024-01-01", periods=81), [*y.index, "0999"], name="came")
    admitted.rename_axis("id").to_csv("stays.csv")
    hours = pd.to_timedelta(cohort[0]["time"], "h").dt.round("s")
    cohort[0].assign(time=cohort[0]["id"].map(admitted) + hours).to_csv("dated.csv", index=False)
    labels = y.reindex(admitted.index, fill_value=0).rename_axis("id").to_frame()
    labels.to_csv("plain.csv")
    labels.assign(as_of=admitted + pd.Timedelta("3h")).to_csv("timed.csv")
    read = "dated.csv --ids stays.csv"
    run(f"fit {read} --origin came --labels plain.csv --at 3h {QUICK} -o m")
    run(f"fit {read} --origin came --labels timed.csv --label-time as_of {QUICK} -o other")
    risks = run(f"predict m {read}").table["p_1"]
    assert len(risks.dropna()) == 81
    np.testing.assert_allclose(run(f"predict other {read} --at-file timed.csv").table["p_1"], risks)


@pytest.mark.parametrize("place", ["labels", "data", "file"])
def test_groups_are_found_and_are_no_input(cohort, panel, y, place):
    patients = pd.Series([f"p{n // 4}" for n in range(80)], y.index, name="patient")
    patients.to_csv("patients.csv")
    pd.concat([y, patients], axis=1).to_csv("both.csv")
    cohort[0].join(patients, on="id").to_csv("data.csv", index=False)
    arguments = {
        "labels": "wide.csv --labels both.csv --groups patient",
        "data": "data.csv --labels labels.csv --groups patient",
        "file": "wide.csv --labels labels.csv --groups patients.csv",
    }[place]
    run(f"fit {arguments} {QUICK} -o m")
    assert_fitted_as(classifier().fit(panel, y, groups=patients), panel)
    assert len(run(f"predict m {arguments.split()[0]}").table) == 80


def test_a_validation_set_class_weights_and_a_warm_start(cohort, panel, y):
    wide = cohort[0]
    wide[wide["id"] < "0160"].to_csv("old.csv", index=False)
    wide[wide["id"] >= "0160"].to_csv("new.csv", index=False)
    options = "--validation new.csv --set class_weight=0:1,1:3"
    run(f"fit old.csv --labels labels.csv {options} {QUICK} -o first")
    run("fit new.csv --labels labels.csv --warm-start first --set max_epochs=1 -o m -q")
    expected = classifier(class_weight={0: 1, 1: 3}).fit(panel[:60], y, eval_set=(panel[60:], y))
    assert_fitted_as(expected.set_params(warm_start=True, max_epochs=1).fit(panel[60:], y), panel)
    again = "fit new.csv --labels labels.csv --warm-start first -o m"
    refused(f"{again} --set hidden_size=9", 1, "cannot change 'hidden_size'")
    refused(f"{again} -m grud", 1, "holds a classifier model")


def test_joined_codes_and_bins(cohort, panel, y):
    codes = cohort[0][["id", "time"]].assign(icd=np.where(cohort[0]["a"] > 1, "038.9", "007"))
    codes.to_csv("dx codes.csv", index=False)
    run(f"{FIT} --labels labels.csv --join 'dx codes.csv --code icd' --bin 2 --bin-how sum")
    X = panel.join(pytsm.read_visits("dx codes.csv", code="icd")).bin(2, "sum")
    assert_fitted_as(classifier().fit(X, y), X)
    vectors = run("embed m wide.csv --join 'dx codes.csv'").table.set_index("id")
    np.testing.assert_allclose(vectors, pytsm.load("m").embed(X), 1e-5)
    refused("predict m wide.csv", 2, "1 joined file")


def test_meds_in_and_out(cohort, y):
    wide, start = cohort[0], pd.Timestamp("2020-01-01")
    events = wide.melt(["id", "time"], ["a", "b"], "code", "numeric_value").dropna()
    events = events.assign(subject_id=events.pop("id").astype(int))
    events["time"] = (start + pd.to_timedelta(events["time"], "D")).dt.round("s")
    ids = y.index.astype(int)
    for folder in ("meds/data", "meds/metadata"):
        Path(folder).mkdir(parents=True)
    events.to_parquet("meds/data/0.parquet", index=False)
    splits = {"subject_id": ids, "split": ["train"] * 40 + ["tuning"] * 20 + ["held_out"] * 20}
    pd.DataFrame(splits).to_parquet("meds/metadata/subject_splits.parquet")
    labels = {"subject_id": ids, "prediction_time": start + pd.Timedelta("3D")}
    pd.DataFrame(labels | {"boolean_value": y.to_numpy(bool)}).to_parquet("task.parquet")

    fit = f"fit meds --split train --labels task.parquet {QUICK} -o m --validation"
    refused(f"{fit} meds", 2, "DATA's own series")
    assert not run(f"{fit} 'meds --split tuning'").err
    run("predict m meds --split held_out --labels task.parquet --as-meds -o out.parquet")
    out = pd.read_parquet("out.parquet")
    X = pytsm.read_meds("meds").at(ids[60:], "2020-01-04")
    assert list(out["subject_id"]) == list(ids[60:]) and list(out["boolean_value"]) == list(y[60:])
    expected = pytsm.load("m").predict_proba(X)[:, 1]
    np.testing.assert_allclose(out["predicted_boolean_probability"], expected, 1e-5)


def test_summaries_of_new_data_have_the_training_datas_columns(cohort, panel):
    cohort[0][:9].drop(columns="b").to_csv("new.csv", index=False)
    table = run("summarize new.csv --like wide.csv --each-step --spans 2").table
    summarizer = pytsm.Summarizer(windows=[2]).fit(panel.each_step())
    expected = summarizer.transform(pytsm.read_panel("new.csv").each_step())
    assert list(table) == ["id", "time", *expected]
    np.testing.assert_allclose(table[list(expected)], expected, 1e-6)


def test_your_own_encoder():
    Path("mine.py").write_text(
        "import torch\n"
        "class Mean(torch.nn.Module):\n"
        "    def forward(self, batch):\n"
        "        return batch.x.nan_to_num().sum(1)\n"
    )
    run(f"{FIT} --labels labels.csv --set encoder=mine.py:Mean")
    refused("predict m wide.csv", 1, "--set encoder=FILE.py:NAME")
    assert len(run("predict m wide.csv --set encoder=mine.py:Mean").table) == 80


@pytest.mark.parametrize("command", ["predict", "embed", "explain", "evaluate"])
def test_new_data_is_checked_in_every_command(cohort, command):
    wide = cohort[0].assign(ward=np.where(cohort[0]["id"] < "0140", "ICU", "ER"))
    wide.to_csv("old.csv", index=False)
    wide.drop(columns="b").to_csv("lacking.csv", index=False)
    wide.replace("ICU", "MICU").to_csv("renamed.csv", index=False)
    run(f"fit old.csv --labels labels.csv --static ward {QUICK} -o m")
    start = f"{command} m " + "--labels labels.csv --bootstrap 0 " * (command == "evaluate")
    remedies = {"lacking": "--set allow_absent=b", "renamed": "--set unknown_categories=ignore"}
    for file, remedy in remedies.items():
        refused(f"{start} {file}.csv", 1, f"pass {remedy}")
        run(f"{start} {file}.csv {remedy}")


def test_a_label_among_the_inputs_is_refused_unless_allowed(cohort):
    cohort[0].merge(cohort[1].rename(columns={"sick": "copy"})).to_csv("copy.csv", index=False)
    fit = f"fit copy.csv --labels labels.csv {QUICK} -o m"
    refused(fit, 1, "with --ignore, or pass --set allow_label_input=true")
    run(f"{fit} --set allow_label_input=true")
    assert "copy" in pytsm.load("m").scaling_.variables


def test_bench_compares_models_on_labelled_data(panel, y):
    chosen = "-m classifier -m 'classifier encoder=summary'"
    table = run(f"bench wide.csv --labels labels.csv {chosen} --folds 2 {QUICK}").table
    assert list(table["model"]) == ["classifier", "classifier encoder=summary"]
    expected = pytsm.evaluate(classifier(encoder="summary"), panel, y, folds=2).iloc[0]
    found = table.loc[1, ["auroc", "auroc_low", "auroc_high"]]
    assert list(found) == pytest.approx(list(expected[["value", "low", "high"]]))
    assert (table["fit_seconds"] > 0).all()


UNUSED = [
    ("explain m --series 0100", "--series"),
    ("explain m --time hour", "--time"),
    ("explain m wide.csv --method attention", "--method"),
    ("explain m wide.csv --by visit", "--by"),
    ("evaluate m wide.csv --labels labels.csv -k 3", "-k"),
    ("evaluate m wide.csv --labels labels.csv --hide 0.2", "--hide"),
    ("predict m wide.csv --set hidden_size=3", "--set"),
    ("predict m wide.csv --positive 1", "--threshold"),
    ("predict m wide.csv --bin-how sum", "--bin"),
    ("predict m wide.csv --at 1 --each-step", "not both"),
    ("predict m wide.csv --at 1 --window 2", "--lookback"),
    ("predict m wide.csv --static a --static b", "twice"),
    ("fit wide.csv -m gain --groups a -o g", "--groups"),
    ("fit wide.csv -m retriever --each-step -o g", "--each-step"),
    ("fit wide.csv --labels labels.csv --validation wide.csv --groups a -o g", "--groups"),
    ("fit wide.csv --labels labels.csv --set warm_start=true -o g", "--warm-start"),
    ("bench grud --codes 5", "--codes"),
    ("bench grud --folds 2", "--folds"),
    ("bench wide.csv --labels labels.csv --batch 2", "--batch"),
    ("demo --physionet folder --stays 300", "--stays"),
]


def test_no_option_is_ignored():
    run("fit wide.csv --labels labels.csv -m grud --set max_epochs=1 --set n_members=1 -o m")
    for command, flag in UNUSED:
        refused(command, 2, flag)
