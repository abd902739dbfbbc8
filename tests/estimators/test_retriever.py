"""Learning codes. test_retriever_search.py covers the history."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score

import pytsm
from pytsm.estimators.retriever.objective import affordable_rows, sensor_risk
from pytsm.estimators.retriever.sketches import PanelSketch
from pytsm.estimators.retriever.timeline import Timeline
from pytsm.metrics import retrieval_scores
from tests.estimator_contract import EstimatorContract, small_cohort
from tests.pretend_gpu import pretend_gpu
from tests.search_cases import recall, walks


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
        "metric": "shape",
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


@pytest.mark.parametrize(("option", "metric"), [("auto", "euclidean"), ("shape", "shape")])
def test_codes_follow_the_signal_and_refining_finds_the_true_events(option, metric, tmp_path):
    x = walks(np.random.default_rng(0), 1, 9000, 2)
    x -= pd.DataFrame(x[0]).ewm(span=60).mean().to_numpy(np.float32)
    history = pytsm.Panel.from_array(x[:, :8000])
    queries, windows = pytsm.Panel.from_array(x[:, 8000:]).windows(24), history.windows(24, 2)
    quick(max_epochs=2, metric=option).fit(windows).add(windows).save(tmp_path / "model")
    model, truth = pytsm.load(tmp_path / "model"), pytsm.find(queries, history, 5, metric)
    assert model.metric_ == metric
    assert recall(model.search(queries, 5), truth) > 0.25
    refined = model.search(queries, 5, refine=history, shortlist=150)
    assert recall(refined, truth) > 0.95
    both = refined.merge(truth, on=["query", "start"])
    assert len(both) > 0.9 * len(truth)
    assert (both["distance_x"] == both["distance_y"]).all()


@pytest.mark.filterwarnings("ignore:.*another unit")
def test_codes_of_shape_ignore_level_and_gain():
    windows, _ = machines(0)
    x, model = np.asarray(windows), quick(metric="shape", encoder="grud").fit(windows)
    np.testing.assert_allclose(model.embed(3 * x + [5, -2, 0]), model.embed(x), atol=2e-3)


def test_rows_that_a_short_code_cannot_describe_keep_their_statistics():
    noise = np.random.default_rng(0).normal(size=(200, 30, 4))
    for X in noise, small_cohort()[0], machines(0)[0]:
        assert quick().fit(X).metric_ is None


@pytest.mark.parametrize(("stride", "shuffled"), [(7, False), (7, True), (20, False)])
def test_bare_windows_are_linked_as_their_series_were(stride, shuffled):
    rng = np.random.default_rng(0)
    x = walks(rng, 6, 400, 3) + 50 * rng.normal(size=(6, 1, 3))
    windows = pytsm.Panel.from_array(x).windows(20, stride)
    windows = windows[rng.permutation(len(windows))] if shuffled else windows
    true, linked = Timeline.of(windows), Timeline.of(pytsm.Panel.from_array(np.asarray(windows)))
    assert linked.reach == true.reach
    same_series, same_chain = (line.groups[1:] == line.groups[:-1] for line in (true, linked))
    assert same_chain[same_series].all()
    assert len(np.unique(linked.groups)) in (range(3, 7) if stride == 20 else [6])
    follows = np.diff(linked.groups[linked.order]) == 0
    assert np.mean(np.diff(windows.starts[linked.order])[follows] == stride) > 0.97


def test_unrelated_rows_are_not_linked():
    rng = np.random.default_rng(0)
    for x in walks(rng, 200, 20, 2), rng.random((200, 20, 1)) < 0.03, np.zeros((9, 5, 1)):
        assert len(np.unique(Timeline.of(pytsm.Panel.from_array(x)).groups)) == len(x)


class MeanEncoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = torch.nn.LazyLinear(4)

    def forward(self, batch):
        return self.dense(batch.x.nanmean(1).nan_to_num())


def test_your_own_encoder_is_trained_and_saved(tmp_path):
    windows, y = machines(0)
    model = quick(encoder=MeanEncoder()).fit(windows, y)
    model.save(tmp_path / "model")
    loaded = pytsm.load(tmp_path / "model", encoder=MeanEncoder())
    np.testing.assert_array_equal(loaded.embed(windows), model.embed(windows))
    longer = quick(encoder=MeanEncoder(), max_epochs=2).fit(windows, y)
    assert not torch.equal(*(m.network_.encoder.module.dense.weight for m in (model, longer)))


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
    assert quick(encoder="grud").fit(visits).embed(visits).shape == (91, 64)
    with pytest.raises(ValueError, match="need a Panel, not Visits"):
        quick(metric="shape").fit(visits)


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


@pytest.mark.parametrize("metric", ["euclidean", None])
def test_training_without_labels_never_waits_for_a_gpu(metric):
    with pretend_gpu() as recorder:
        quick(metric=metric, batch_size=16, device="cuda").fit(machines(0, count=2)[0])
    assert recorder.steps
    assert not any(step.waits for step in recorder.steps)
