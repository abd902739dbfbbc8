"""Classifier, Regressor and Summarizer beside pandas with LightGBM, MiniRocket and 1-NN."""

import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import average_precision_score, log_loss, roc_auc_score

import pytsm
from benchmarks import risk_peers as peers
from benchmarks.measure import race, seconds_of
from pytsm.timing import peer
from pytsm.training.adam import Adam, Group

SEEDS = range(3)
SEPSIS_STATIC = ["Age", "Gender", "Unit1", "Unit2", "HospAdmTime"]
ARCHIVE = ["JapaneseVowels", "BasicMotions", "ItalyPowerDemand", "GunPoint", "ArrowHead"]
MODELS = {"default": {}, "networks": {"trees": False}, "summary": {"encoder": "summary"}}


@pytest.fixture(scope="module")
def stays(public_data):
    """Sets A and B of PhysioNet 2012: the Panel, who died, and the days in hospital."""
    folder, sets = public_data / "physionet2012", []
    for name in "ab":
        panel, died = pytsm.datasets.read_physionet2012(folder, name)
        days = pd.read_csv(folder / f"Outcomes-{name}.txt", index_col=0)["Length_of_stay"]
        sets.append((panel, died.to_numpy(), days[panel.ids].to_numpy()))
    return sets


@pytest.fixture(scope="module")
def hours(public_data):
    """The training and test stays of the sepsis data: the Panel, and each hour's label."""
    table = pd.read_parquet(public_data / "sepsis2019.parquet").sort_values(["id", "ICULOS"])
    parts = [table[table["part"] == name] for name in ("train", "test")]
    read = partial(pytsm.read_panel, id="id", time="ICULOS", static=SEPSIS_STATIC)
    return [
        (read(part.drop(columns=["part", "SepsisLabel"])), part["SepsisLabel"].to_numpy())
        for part in parts
    ]


def timed(call, *arguments):
    start = time.perf_counter()
    return call(*arguments), time.perf_counter() - start


def report_risk(report, title, name, make, known, y, new, truth):
    """Adds the mean scores over the seeds, and the median seconds. Returns the fitted models."""
    models, fits = zip(*(timed(make(seed).fit, known, y) for seed in SEEDS), strict=True)
    runs = [timed(getattr(model, "predict_proba", model.predict), new) for model in models]
    risks = [risk[:, 1] if risk.ndim == 2 else risk for risk, _ in runs]
    seconds = {"fit, s": np.median(fits), "predict, s": np.median([run[1] for run in runs])}
    report(title, model=name, **risk_scores(truth, risks), **seconds)
    return models


def risk_scores(truth, risks):
    metrics = {"AUROC": roc_auc_score, "AUPRC": average_precision_score, "log loss": log_loss}
    scores = {name: np.mean([f(truth, risk) for risk in risks]) for name, f in metrics.items()}
    return scores | {"predicted / observed": np.mean(risks) / truth.mean()}


def report_ours(report, title, name, known, y, new, truth):
    def make(seed):
        return pytsm.Classifier(**MODELS[name], random_state=seed)

    models = report_risk(report, title, name, make, known, y, new, truth)
    if name != "default":
        return
    for part, share in (("its networks alone", 0.0), ("its trees alone", 1.0)):
        for model in models:
            model.blend_ = replace(model.blend_, tree_share=share)
        risks = [model.predict_proba(new)[:, 1] for model in models]
        report(title, model=part, **risk_scores(truth, risks))


@pytest.mark.parametrize("name", [*MODELS, "LightGBM"])
def test_death(report, stays, name):
    (a, died, _), (b, truth, _) = stays
    if name in MODELS:
        return report_ours(report, "PhysioNet 2012", name, a, died, b, truth)
    known, new = ((peers.wide_table(panel), panel.static) for panel in (a, b))
    make = partial(peers.PandasAndTrees, peers.stay_features, "binary")
    report_risk(report, "PhysioNet 2012", name, make, known, died, new, truth)


@pytest.mark.parametrize("name", ["default", "summary", "LightGBM"])
def test_sepsis(report, hours, name):
    (a, y), (b, truth) = hours
    if name in MODELS:
        return report_ours(report, "Hourly sepsis", name, a.each_step(), y, b.each_step(), truth)
    known, new = (
        (peers.wide_table(panel), np.c_[panel.each_step().static, panel.times]) for panel in (a, b)
    )
    make = partial(peers.PandasAndTrees, peers.step_features, "binary")
    report_risk(report, "Hourly sepsis", name, make, known, y, new, truth)


@pytest.mark.parametrize("name", ["default", "LightGBM"])
def test_length_of_stay(report, stays, name):
    (a, days), (b, truth) = ((panel[days > 0], days[days > 0]) for panel, _, days in stays)
    if name == "default":
        models = [pytsm.Regressor(loss="absolute", random_state=seed) for seed in SEEDS]
    else:
        a, b = ((peers.wide_table(panel), panel.static) for panel in (a, b))
        models = [peers.PandasAndTrees(peers.stay_features, "l1", seed) for seed in SEEDS]
    seconds = np.median([seconds_of(partial(model.fit, a, days)) for model in models])
    error = np.mean([np.abs(model.predict(b) - truth).mean() for model in models])
    report("Length of stay", model=name, **{"MAE, days": error, "fit, s": seconds})


def archive_set(datasets, name):
    """A set that comes with aeon, as NaN-padded [N, T, D] arrays with their lengths and classes."""
    parts = [datasets.load_classification(name, split) for split in ("train", "test")]
    steps = max(series.shape[1] for x, _ in parts for series in x)
    for x, y in parts:
        padded = np.full((len(x), steps, len(x[0])), np.nan, np.float32)
        for row, series in enumerate(x):
            padded[row, : series.shape[1]] = series.T
        yield padded, [series.shape[1] for series in x], y


@pytest.mark.parametrize("name", ARCHIVE)
@pytest.mark.parametrize("model", ["default", "networks", "1-NN", "MiniRocket"])
def test_archive(report, name, model):
    if not (datasets := peer("aeon.datasets")):
        pytest.skip("needs aeon")
    (x, lengths, y), (new, new_lengths, truth) = archive_set(datasets, name)

    def predict(seed):
        if model == "1-NN":
            return peers.nearest_neighbour(x, y, new)
        if model == "MiniRocket":
            rocket = peer("aeon.classification.convolution_based").MiniRocketClassifier
            known, asked = (np.nan_to_num(part).transpose(0, 2, 1) for part in (x, new))
            return (
                rocket(n_jobs=torch.get_num_threads(), random_state=seed)
                .fit(known, y)
                .predict(asked)
            )
        classifier = pytsm.Classifier(**MODELS[model], random_state=seed)
        classifier.fit(pytsm.Panel.from_array(x, lengths=lengths), y)
        return classifier.predict(pytsm.Panel.from_array(new, lengths=new_lengths))

    predictions, seconds = zip(*(timed(predict, seed) for seed in SEEDS), strict=True)
    accuracy = np.mean(np.array(predictions) == truth)
    report("Archive", set=name, model=model, accuracy=accuracy, seconds=np.median(seconds))


@pytest.mark.parametrize("rows", ["a row a stay", "a row an hour"])
def test_summarizer(benchmark, report, stays, hours, rows):
    if rows == "a row a stay":
        data = panel = stays[0][0]
        features, summarizer = peers.stay_features, pytsm.Summarizer(statistics=peers.OVERALL)
    else:
        data = (panel := hours[1][0]).each_step()
        features = peers.step_features
        summarizer = pytsm.Summarizer(statistics=peers.AT_EACH_STEP, windows=[6])
    table = peers.wide_table(panel)
    expected = features(table)
    ours = summarizer.fit_transform(data)[[f"{name}_{kind}" for kind, name in expected]]
    np.testing.assert_allclose(ours, expected, rtol=1e-3, atol=1e-2)
    calls = {"pytsm": lambda: summarizer.fit_transform(data), "pandas": lambda: features(table)}
    seconds = race(benchmark, calls)
    report("Summarizer", rows=rows, **seconds, ratio=seconds["pandas"] / seconds["pytsm"])


def test_epoch_with_a_label_every_hour(report, hours):
    panel, y = hours[0]
    of_stays = np.maximum.reduceat(y, np.cumsum(panel.lengths) - panel.lengths)

    def epoch(rows, labels):
        def fit(epochs):
            options = {"trees": False, "n_members": 1, "patience": None, "max_epochs": epochs}
            return seconds_of(lambda: pytsm.Classifier(**options).fit(rows, labels))

        return (fit(11) - min(fit(1), fit(1))) / 10

    stay, hour = epoch(panel, of_stays), epoch(panel.each_step(), y)
    report("One epoch", **{"a label a stay": stay, "a label an hour": hour}, ratio=hour / stay)


def test_fit_on_a_busy_machine(report, stays, set_threads):
    panel, died, _ = stays[0]
    spin = [sys.executable, "-c", "while True: pass"]
    others, seconds = [subprocess.Popen(spin) for _ in range(2)], {}
    try:
        for threads in (1, 2):
            set_threads(threads)
            seconds[threads] = seconds_of(lambda: pytsm.Classifier(random_state=0).fit(panel, died))
    finally:
        for process in others:
            process.kill()
            process.wait()
    row = {"one thread": seconds[1], "two threads": seconds[2], "ratio": seconds[2] / seconds[1]}
    report("A fit beside two busy programs", **row)


def test_adam_beside_torchs(benchmark, report, stays, set_threads):
    """A clipped step on the default network's parameters, with a trivial loss."""
    set_threads(1)
    panel, died, _ = stays[0]
    model = pytsm.GRUDClassifier(n_members=1, max_epochs=1).fit(panel[:500], died[:500])
    parameters = list(model.network_.parameters())
    ours = Adam([Group(parameters, 1e-9)], max_gradient_norm=1.0)
    theirs = torch.optim.AdamW(parameters, 1e-9, fused=True)

    def loss():
        return torch.cat([parameter.flatten() for parameter in parameters]).sum()

    def torch_step():
        theirs.zero_grad()
        loss().backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        theirs.step()

    seconds = race(benchmark, {"pytsm": lambda: ours.step(loss()), "torch": torch_step})
    report("Adam, one step", **seconds, ratio=seconds["torch"] / seconds["pytsm"])
