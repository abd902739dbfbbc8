"""The Retriever's accuracy on public data. Each figure is a mean over three seeds."""

import time

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.metrics.pairwise import euclidean_distances

import pytsm
from pytsm.metrics import mean_average_precision, retrieval_scores

SEEDS = range(3)
# The paper's split rewards remembering the training steps: no detail bits, and a long fit.
EEG = {"detail": 0, "dropout": 0, "jitter": 0.03, "step_dropout": 0.45, "rank_power": 0.2}
EEG |= {"hidden_size": 128, "max_epochs": 90, "learning_rate": 0.01, "weight_decay": 0.1}
SETTINGS = {"defaults": {}, "tuned": EEG, "joint": EEG | {"encoder": "joint", "max_epochs": 40}}
PUBLISHED = {32: 0.9869, 64: 0.9855, 128: 0.9796}


def over_seeds(measure, X, y, **options):
    """The means of what ``measure(model)`` gives, and the range of the first."""
    rows = []
    for seed in SEEDS:
        start = time.process_time()
        model = pytsm.Retriever(random_state=seed, **options).fit(X, y)
        seconds = time.process_time() - start
        rows.append(measure(model) | {"fit, CPU s": seconds})
    table = pd.DataFrame(rows)
    first = table.iloc[:, 0]
    return dict(table.mean()) | {f"{first.name} range": f"{first.min():.4f}-{first.max():.4f}"}


def daily_sports(folder):
    """Windows and their activities, for the history and for the queries."""
    table = pd.read_parquet(folder / "daily_sports.parquet")
    about = table.groupby("recording")[["subject", "activity"]].first()
    panel = pytsm.read_panel(table, "recording", "time", columns=list(table.columns[4:]))
    windows = panel.windows(25, 12)
    subject, activity = about.loc[windows.ids].to_numpy().T
    return [(windows[rows], activity[rows]) for rows in (subject <= 4, subject > 4)]


@pytest.mark.parametrize("options", [{}, {"labels": False}, {"encoder": "none"}], ids=str)
def test_physionet_vote(options, public_data, report):
    (past, died), (new, truth) = (
        pytsm.datasets.read_physionet2012(public_data / "physionet2012", name) for name in "ab"
    )

    def measure(model):
        hits = model.add(past).search(new, 100)
        vote = hits["id"].map(died).groupby(hits["query"]).mean()
        vote = vote.reindex(range(len(new)), fill_value=died.mean())  # a stay may have no values
        return {
            "AUROC": roc_auc_score(truth[new.ids], vote),
            "AUPRC": average_precision_score(truth[new.ids], vote),
            "distinct": len(np.unique(model.encode(past), axis=0)) / len(past),
        }

    chosen = dict(options)
    row = over_seeds(measure, past, died if chosen.pop("labels", True) else None, **chosen)
    report("PhysioNet 2012, vote of 100 stays of A for each of B", options=options, **row)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"labels": False},
        {"array": True},
        {"array": True, "labels": False},
        {"detail": 0},
        {"jitter": 0},
        {"loss": "triplet"},
        {"loss": "pairwise"},
        {"encoder": "none"},
        {"encoder": "attention"},
        {"encoder": "joint"},
    ],
    ids=str,
)
def test_daily_sports(options, public_data, report):
    (history, y), (queries, truth) = daily_sports(public_data)
    known, asked = np.asarray(history), np.asarray(queries[::5])
    spread = known.std((0, 1))
    gaps = euclidean_distances(*((x / spread).reshape(len(x), -1) for x in (asked, known)))
    at_random = np.mean(gaps, 1, where=truth[::5, None] == y)
    places = pd.MultiIndex.from_frame(history.spans()[["id", "start"]])

    chosen = dict(options)
    if is_array := chosen.pop("array", False):
        history, queries = known, np.asarray(queries)

    def measure(model):
        scores = retrieval_scores(model.encode(queries), truth, model.encode(history), y)
        hits = model.add(history).search(queries[::5], 10)
        spans = pd.MultiIndex.from_frame(hits[["id", "start"]])
        rows = hits["id"] if is_array else places.get_indexer(spans)
        closeness = gaps[hits["query"], rows] / at_random[hits["query"]]
        return {
            "MAP": scores["map"],
            "precision at 100": scores["precision"],
            "distinct": scores["distinct"],
            "signal distance, hits / class": closeness.mean(),
        }

    row = over_seeds(measure, history, y if chosen.pop("labels", True) else None, **chosen)
    report("Daily and Sports, unseen subjects, 64 bits", options=options, **row)


def eeg(folder, split):
    """Windows and the state of the eyes at their last step, for the history and the queries."""
    table = pd.read_csv(folder / "eeg_eye_state.csv.gz")
    closed = table.pop("eyes_closed").to_numpy()
    windows = pytsm.Panel.from_array(table.to_numpy()[None]).windows(5, 2)
    if split == "random":  # the first 500 are for validation
        order = np.random.default_rng(0).permutation(len(windows))
        parts = order[1000:], order[500:1000]
    else:  # the last fifth, past any overlap
        cut = len(windows) * 4 // 5
        parts = slice(cut), slice(cut + 2, None)
    return [(windows[rows], closed[windows[rows].ends]) for rows in parts]


@pytest.mark.parametrize(
    ("split", "bits", "options"),
    [
        *[(split, bits, "tuned") for split in ("random", "time") for bits in PUBLISHED],
        ("random", 64, "joint"),
        ("random", 64, "defaults"),
        ("time", 64, "defaults"),
    ],
)
def test_eeg(split, bits, options, public_data, report):
    (history, y), (queries, truth) = eeg(public_data, split)
    raw = euclidean_distances(
        *(np.asarray(p, float).reshape(len(p), -1) for p in (queries, history))
    )

    def measure(model):
        scores = retrieval_scores(model.encode(queries), truth, model.encode(history), y)
        return {"MAP": scores["map"], "distinct": scores["distinct"]}

    report(
        "EEG Eye State",
        split=split,
        bits=bits,
        options=options,
        **over_seeds(measure, history, y, bits=bits, **SETTINGS[options]),
        Euclidean=mean_average_precision(raw, truth[:, None] == y),
        published=PUBLISHED[bits] if split == "random" else "",
    )
