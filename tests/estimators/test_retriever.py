"""Learning codes. test_retriever_search.py covers the history."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score

import pytsm
from pytsm.estimators.retriever.encoders import PanelSketch
from pytsm.estimators.retriever.objective import affordable_rows, sensor_risk
from pytsm.metrics import retrieval_scores
from tests.estimator_contract import EstimatorContract, small_cohort


def quick(**options):
    return pytsm.Retriever(**{"hidden_size": 8, "max_epochs": 1, "random_state": 0} | options)


def machines(seed, count=12):
    """Windows of series that vibrate in one of three ways, each with its own sensor offsets."""
    rng, kinds = np.random.default_rng(seed), np.arange(count) % 3
    x = np.sin(np.arange(240)[:, None] * rng.normal(0.5, 0.02, (count, 1, 3)))
    x *= 0.2 + 2 * np.eye(3)[kinds, None]
    x += rng.normal(size=(count, 1, 3)) + rng.normal(0, 0.05, x.shape)
    windows = pytsm.Panel.from_array(x).windows(20, 10)
    return windows, kinds[windows.ids]


class TestContract(EstimatorContract):
    estimator = quick(bits=16)
    changes = {  # noqa: RUF012
        "bits": 24,
        "encoder": "none",
        "hidden_size": 5,
        "loss": "triplet",
        "rank_power": 1.0,
        "detail": 0.0,
        "jitter": 0.0,
        "dropout": 0.1,
        "step_dropout": 0.3,
    }
    tested_elsewhere = (*EstimatorContract.tested_elsewhere, "keep_embeddings")

    def output(self, model, X):
        return model.embed(X)


@pytest.mark.parametrize(
    "options",
    [{}, {"encoder": "joint"}, {"encoder": "attention"}, {"loss": "triplet"}, {"loss": "pairwise"}],
    ids=str,
)
def test_codes_find_the_class_in_unseen_series_and_stay_distinct(options):
    (history, y), (queries, truth) = machines(0), machines(1)
    model = quick(max_epochs=2, batch_size=64, **options).fit(history, y)
    scores = retrieval_scores(model.encode(queries), truth, model.encode(history), y)
    assert scores["map"] > 0.9
    assert scores["distinct"] > 0.3


def test_codes_are_learned_without_labels():
    (history, y), (queries, truth) = machines(0), machines(1)
    model = quick(max_epochs=3).fit(history)
    scores = retrieval_scores(model.encode(queries), truth, model.encode(history), y)
    assert scores["map"] > 0.55  # chance is 0.33


def test_a_rare_event_finds_its_like_whatever_the_usual_state_around_it():
    rng = np.random.default_rng(0)
    x = 2 * np.sin(np.arange(1200) / 30)[:, None] * [1, 1, 0] + rng.normal(size=(4, 1200, 3))
    starts = np.array([100, 400, 640, 1000])
    for series, start in enumerate(starts):
        x[series, start : start + 24] += np.linspace(0, 1, 24)[:, None] * [-12, 12, 16]
    windows = pytsm.Panel.from_array(x).windows(24, 4)
    events = windows[windows.starts == starts[windows.ids]]
    hits = quick(max_epochs=3).fit(windows).add(windows).search(events, 3, exclude_own_series=True)
    assert (abs(hits["start"] - starts[hits["id"]]) < 24).all()


def test_hits_are_closer_in_signal_than_their_class():
    history, y = machines(0)
    hits = quick(max_epochs=2).fit(history, y).add(history).search(history, 6, collapse=False)
    rows = hits["id"] * 23 + hits["start"] // 10
    x = np.asarray(history).reshape(len(history), -1)
    gaps = np.linalg.norm(x[:, None] - x, axis=2)
    others = hits["query"] != rows
    assert gaps[hits["query"][others], rows[others]].mean() < 0.7 * gaps[y[:, None] == y].mean()


def test_the_vote_of_similar_stays_ranks_their_risk():
    (past, died), (new, truth) = (pytsm.datasets.simulate_icu(800, seed) for seed in (0, 1))
    hits = quick(max_epochs=4).fit(past, died).add(past).search(new, 50)
    vote = hits["id"].map(died).groupby(hits["query"]).mean()
    assert roc_auc_score(truth, vote) > 0.8


@pytest.mark.parametrize("labelled", [True, False])
def test_similar_patients_are_found_from_visits(labelled, tmp_path):
    rng, y = np.random.default_rng(0), np.arange(90) % 3
    histories = [
        [[f"{kind}.{rng.integers(4)}", f"any{rng.integers(20)}"] for _ in range(rng.integers(2, 6))]
        for kind in y
    ]
    visits = pytsm.Visits.from_lists([*histories, []])
    quick().fit(visits[:60], y[:60] if labelled else None).add(visits[:60]).save(tmp_path / "model")
    model = pytsm.load(tmp_path / "model")
    hits = model.search(visits[60:90], 3)
    assert np.mean(y[hits["id"]] == y[60 + hits["query"]]) > 0.9
    assert np.isfinite(model.embed(visits[90])).all()
    with pytest.raises(ValueError, match="for Visits use 'attention'"):
        quick(encoder="grud").fit(visits)


def test_codes_are_the_packed_signs_of_the_embedding():
    X, y = small_cohort()
    model = quick(bits=24).fit(X, np.stack([y, 1 - y, 0 * y], 1))
    codes = model.encode(X)
    assert (codes.dtype, codes.shape) == (np.uint8, (40, 3))
    np.testing.assert_array_equal(np.unpackbits(codes, 1, bitorder="little"), model.embed(X) > 0)
    assert model.encode(X[:0]).shape == (0, 3)


@pytest.mark.parametrize("fill", [np.nan, 3.0])
def test_tiny_data_that_says_nothing_gives_finite_embeddings(fill):
    x = np.full((2, 1, 1), fill)
    assert np.isfinite(quick(bits=256).fit(x).embed(x + 1)).all()


@pytest.mark.parametrize("encoder", ["grud", "joint", "attention"])
def test_one_long_series_does_not_pad_the_others(encoder, monkeypatch):
    x = np.random.default_rng(0).normal(size=(64, 600, 2))
    X = pytsm.Panel.from_array(x, lengths=[600] + [5] * 63)
    sizes, forward = [], PanelSketch.forward

    def recorded(sketch, batch):
        sizes.append(batch.times.numel())
        return forward(sketch, batch)

    monkeypatch.setattr(PanelSketch, "forward", recorded)
    quick(encoder=encoder).fit(X)
    assert max(sizes) <= 8 * 600  # the 64 rows padded together would be eight times as much


def test_long_rows_make_smaller_batches():
    assert affordable_rows(pytsm.Panel.from_array(np.zeros((2, 16_384, 1))), 128) == 16
    assert affordable_rows(machines(0)[0], 128) == 128


def test_noise_suits_the_data():
    windows, y = machines(0)
    assert sensor_risk(windows.groups, y) > 0.9
    assert sensor_risk(windows.groups, np.arange(len(y)) % 2) == 0  # labels change within a series
    assert sensor_risk(np.arange(50), None) == sensor_risk(np.zeros(50), None) == 0


def test_scikit_learn_can_score_it():
    X, y = small_cohort(80)
    assert cross_val_score(quick(max_epochs=3), X, pd.Series(y, X.ids), cv=2).min() > 0.65


@pytest.mark.parametrize(
    ("rows", "y", "options", "message"),
    [
        (1, None, {}, "windows"),
        (4, [1, 1, 1, 1], {}, "two classes"),
        (4, [1, 2, 3, 4], {}, "a class with two rows"),
        (4, [0.5, 1, 1, 0], {}, "continuous"),
        (4, [[2, 0]] * 4, {}, "only 0 and 1"),
        (4, None, {"bits": 12}, "bits must be a multiple of 8"),
    ],
)
def test_bad_training_data_is_refused(rows, y, options, message):
    with pytest.raises(ValueError, match=message):
        quick(**options).fit(small_cohort()[0][:rows], y)
