"""HiTANetClassifier's accuracy beside its ablations and baselines."""

import time

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import pytsm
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
        visits = self.codes(batch.sparse.columns, batch.sparse.offsets).split(
            batch.lengths.tolist()
        )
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


# The models without time learn slowly at first, so they wait longer before they stop.
MODELS = {
    "HiTANetClassifier": (HiTANetClassifier, {}),
    "without global time": (HiTANetClassifier, {"global_time": False}),
    "without local time": (HiTANetClassifier, {"local_time": False, "patience": 10}),
    "without time": (
        HiTANetClassifier,
        {"local_time": False, "global_time": False, "patience": 10},
    ),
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
