"""HiTANetClassifier's accuracy beside its ablations and baselines, and what its encoder costs."""

import functools
import time

import numpy as np
import pandas as pd
import pytest
import torch
from lightgbm import LGBMClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import pytsm
from benchmarks.measure import peak_memory, race
from pytsm import HiTANetClassifier
from pytsm.encoders import Encoder
from pytsm.metrics import classification_scores
from pytsm.nn.hitanet import CodeEmbedding

SEEDS = (0, 1, 2)
SCORES = ["accuracy", "precision", "recall", "f1", "auroc"]


class PlainGRU(Encoder):
    """A GRU over the visits' summed code vectors, blind to time."""

    def __init__(self, n_codes, width):
        super().__init__()
        self.codes, self.width = CodeEmbedding(n_codes, width), width
        self.gru = torch.nn.GRU(width, width, batch_first=True)

    def forward(self, batch):
        vectors = self.codes(batch.sparse.columns, batch.sparse.offsets)
        visits = vectors.split(batch.lengths.tolist())
        return self.gru(torch.nn.utils.rnn.pack_sequence(visits, enforce_sorted=False))[1][0]


class PlainGRUClassifier(HiTANetClassifier):
    """The same vocabulary, ensemble and training."""

    def _encoder(self):
        return PlainGRU(len(self.vocabulary_.codes), self.width)


class BagOfCodes:
    def __init__(self, random_state):
        counts = CountVectorizer(analyzer=str.split)
        self.pipeline = make_pipeline(counts, LogisticRegression(C=0.01, random_state=random_state))

    def texts(self, visits):
        return [" ".join(row) for row in np.split(visits.code_text(), visits.lengths.cumsum()[:-1])]

    def fit(self, visits, y):
        self.pipeline.fit(self.texts(visits), y)
        return self

    def predict_proba(self, visits):
        return self.pipeline.predict_proba(self.texts(visits))


class TreesOnAges:
    """LightGBM on the time since each code last occurred, which is what decides this cohort."""

    def __init__(self, random_state):
        self.trees = LGBMClassifier(random_state=random_state, verbose=-1)

    def ages(self, visits):
        found, ages = visits.measurements(), np.full((len(visits), len(visits.codes)), np.nan)
        age = visits.durations[found.rows] - visits.elapsed()[found.steps]
        np.fmin.at(ages, (found.rows, found.columns), age)
        return ages

    def fit(self, visits, y):
        self.trees.fit(self.ages(visits), y)
        return self

    def predict_proba(self, visits):
        return self.trees.predict_proba(self.ages(visits))


# The models without time learn slowly at first, so they wait longer before they stop.
MODELS = {
    "HiTANetClassifier": (HiTANetClassifier, {}),
    "without global time": (HiTANetClassifier, {"global_time": False}),
    "without local time": (HiTANetClassifier, {"local_time": False, "patience": 10}),
    "without time": (
        HiTANetClassifier,
        {"local_time": False, "global_time": False, "patience": 10},
    ),
    "LightGBM on ages": (TreesOnAges, {}),
    "plain GRU": (PlainGRUClassifier, {"patience": 10}),
    "bag of codes": (BagOfCodes, {}),
}


def share_on_trigger(model, visits):
    """Among patients with the planted code, how often its visit has the top weight."""
    table = model.attention_weights(visits)
    planted = table["codes"].str.contains("trigger")
    return planted[table.groupby("row")["fused"].idxmax()].sum() / planted.sum()


@pytest.mark.parametrize("name", MODELS)
def test_simulated_cohort(report, name):
    (kind, options), runs = MODELS[name], []
    for seed in SEEDS:
        visits, y = pytsm.datasets.simulate_visits(4000, seed=100 + seed)
        model = kind(random_state=seed, **options).fit(visits[:2000], y.iloc[:2000])
        scores = classification_scores(y.iloc[2000:], model.predict_proba(visits[2000:]), [0, 1])
        runs.append({key: scores[key] for key in SCORES})
        if kind is HiTANetClassifier:
            runs[-1]["top weight on the planted visit"] = share_on_trigger(model, visits[2000:])
    report("Simulated cohort, mean of three seeds", model=name, **pd.DataFrame(runs).mean())


@pytest.mark.parametrize("seed", SEEDS, ids="seed{}".format)
def test_physionet(public_data, report, seed):
    (a, died), (b, truth) = (
        pytsm.datasets.read_physionet2012(public_data / "physionet2012", name) for name in "ab"
    )
    start = time.perf_counter()
    model = HiTANetClassifier(random_state=seed).fit(a, died)
    fitted = time.perf_counter()
    risks = model.predict_proba(b)
    seconds = {"fit, s": fitted - start, "predict, s": time.perf_counter() - fitted}
    scores = classification_scores(truth[b.ids], risks, [0, 1])
    row = {key: scores[key] for key in ("auroc", "auprc")}
    report("HiTANetClassifier on PhysioNet 2012, A to B", seed=seed, **row, **seconds)


def report_fits(benchmark, report, title, model, cases):
    """Times the same short fit on each of ``{name: (X, y)}``."""
    model.set_params(max_epochs=2, n_members=1, patience=None, random_state=0)
    fits = {name: functools.partial(model.fit, *case) for name, case in cases.items()}
    for name, seconds in race(benchmark, fits, seconds=0.01, turns=2).items():
        report(title, data=name, seconds=seconds, MB=peak_memory(fits[name]) / 1e6)


def scattered(variables, series=512, steps=50, per_step=5):
    """The same number of measurements, spread over any number of variables."""
    rng, count = np.random.default_rng(0), series * steps
    chosen = (rng.integers(variables, size=(count, 1)) + np.arange(per_step)) % variables
    ids, times = np.divmod(np.repeat(np.arange(count), per_step), steps)
    names = np.char.add("v", chosen.ravel().astype(str))
    table = pd.DataFrame({"id": ids, "time": times, "name": names, "x": rng.normal(size=len(ids))})
    panel = pytsm.read_panel(table, id="id", time="time", variable="name", value="x")
    return panel, np.arange(series) % 2


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_thousands_of_variables(benchmark, report):
    cases = {f"{variables} variables": scattered(variables) for variables in (40, 4000)}
    report_fits(benchmark, report, "128,000 measurements", HiTANetClassifier(), cases)


def test_a_label_at_every_step(benchmark, report):
    stays, died = pytsm.datasets.simulate_icu(1000)
    hours = stays.each_step(), np.repeat(died.to_numpy(), stays.lengths)
    cases = {"a label a stay": (stays, died), "a label a step": hours}
    model = pytsm.Classifier(encoder="attention", trees=False)
    report_fits(benchmark, report, "Classifier on attention, 1,000 stays", model, cases)
