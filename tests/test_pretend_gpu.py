"""Every estimator obeys CUDA's device rules, and its training steps keep within their budgets."""

import numpy as np
import pandas as pd
import pytest
import torch

import pytsm
from tests.pretend_gpu import pretend_gpu

pytestmark = pytest.mark.filterwarnings("ignore:.*clusters ended empty")

ROWS = 48


def values():
    rng = np.random.default_rng(0)
    return np.where(rng.random((ROWS, 8, 6)) < 0.3, np.nan, rng.normal(size=(ROWS, 8, 6)))


def panel():
    static = np.nan_to_num(values()[:, 0, :2])
    return pytsm.Panel.from_array(values(), lengths=3 + np.arange(ROWS) % 6, static=static)


def hours():
    return panel().each_step()


def cases():
    """Two rows of each series, which often end at the same step."""
    return panel().at(np.tile(np.arange(ROWS), 2), np.repeat([4.2, 4.7], ROWS))


def wide_panel():
    """So few values that they are batched as measurements."""
    x = np.random.default_rng(0).normal(size=(ROWS, 8, 130))
    return pytsm.Panel.from_array(np.where(x > 2, x, np.nan))


def sparse_panel():
    return panel().as_sparse()


def visits():
    codes = [[[f"c{row % 9}", f"d{step}", "e"] for step in range(3)] for row in range(ROWS)]
    return pytsm.Visits.from_lists(codes, [[0, 1, 3]] * ROWS)


def table():
    return values().reshape(-1, 6)


def table_with_classes():
    return pd.DataFrame(table()).assign(flag=np.arange(8 * ROWS) % 3 > 0)


# Each gives the estimator, its options, X, and the most operations that one training step may take.
CASES = [
    ("GRUDClassifier", {}, panel, 50),
    ("GRUDClassifier", {}, hours, 60),
    ("GRUDClassifier", {}, wide_panel, 100),
    ("HiTANetClassifier", {}, panel, 155),
    ("HiTANetClassifier", {}, visits, 130),
    ("HiTANetClassifier", {}, wide_panel, 200),
    ("HiTANetClassifier", {}, cases, 155),
    ("Classifier", {}, panel, 50),
    ("Classifier", {}, hours, 60),
    ("Classifier", {"class_weight": "balanced"}, cases, 65),
    ("Classifier", {}, visits, 145),
    ("Classifier", {"encoder": "attention"}, panel, 165),
    ("Classifier", {"encoder": "attention"}, hours, 225),
    ("Classifier", {"encoder": "joint"}, sparse_panel, 195),
    ("Classifier", {"encoder": "summary"}, hours, 45),
    ("Regressor", {}, hours, 70),
    ("Regressor", {"quantiles": [0.1, 0.9]}, panel, 75),
    ("Retriever", {}, panel, 180),
    ("Retriever", {"metric": "shape"}, panel, 235),
    ("Retriever", {}, visits, 215),
    ("Retriever", {"encoder": "attention", "loss": "triplet"}, panel, 285),
    ("Retriever", {"encoder": "joint", "loss": "pairwise"}, panel, 265),
    ("CAMELOTClassifier", {}, panel, 200),
    ("CAMELOTClassifier", {"encoder": "grud", "class_weight": {1: 2}}, hours, 200),
    ("CAMELOTClassifier", {"encoder": "attention"}, cases, 365),
    ("GAINImputer", {}, table, 120),
    ("GAINImputer", {}, table_with_classes, 165),
    ("GAINImputer", {"variant": "paper"}, table, 115),
    ("GAINImputer", {}, panel, 220),
]


def fitted(name, options, X, **more):
    model = getattr(pytsm, name)(max_epochs=1, batch_size=16, random_state=0, **options, **more)
    short = {"n_members": 1, "steps_per_epoch": 3, "n_clusters": 2}
    model.set_params(**{key: short[key] for key in short.keys() & model.get_params()})
    return model.fit(X, np.arange(len(X)) % 2)


def answers(model, X):
    if isinstance(model, pytsm.GAINImputer):
        return np.asarray(model.transform(X), float)
    return model.embed(X)


@pytest.mark.parametrize(("name", "options", "make_data", "most_operations"), CASES)
def test_a_training_step_never_waits_and_keeps_its_budget(
    name, options, make_data, most_operations
):
    X = make_data()
    with pretend_gpu() as recorder:
        model = fitted(name, options, X, device="cuda")
        there = answers(model, X)
        here = answers(model.to("cpu"), X)
    assert recorder.steps
    for step in recorder.steps:
        assert not step.waits
        assert not step.atomics
        assert step.operations.total() <= most_operations, step.operations
    np.testing.assert_allclose(there, here, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "make_data"),
    [
        ("Classifier", panel),
        ("Classifier", hours),
        ("Classifier", visits),
        ("Retriever", sparse_panel),
        ("CAMELOTClassifier", panel),
        ("GAINImputer", table),
        ("GAINImputer", panel),
    ],
)
def test_data_that_does_not_fit_is_prefetched_and_gives_the_same_model(
    name, make_data, monkeypatch
):
    monkeypatch.setattr("pytsm.training.transfer._PREFETCH_BYTES", 0)
    X, results, copied = make_data(), [], []
    for free_bytes in (1 << 30, 0):
        with pretend_gpu(free_bytes) as recorder:
            results.append(answers(fitted(name, {}, X, device="cuda"), X))
        assert not any(step.waits for step in recorder.steps)
        copied.append(sum(step.copied_bytes for step in recorder.steps))
    np.testing.assert_array_equal(*results)
    assert copied[0] < copied[1]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda there: there + torch.ones(3), RuntimeError),
        (lambda there: torch.ones(3)[there.long()], RuntimeError),
        (lambda there: there.normal_(generator=torch.Generator()), RuntimeError),
        (lambda there: (2 * there)[1:].numpy(), TypeError),
    ],
)
def test_the_pretend_gpu_refuses_what_cuda_refuses(call, error):
    with pretend_gpu(), pytest.raises(error):
        call(torch.ones(3, device="cuda"))


@pytest.mark.parametrize(
    ("call", "operations", "waits", "atomics"),
    [
        (lambda there: (there[1:] * torch.tensor(2.0)).sum(), 2, 0, 0),
        (lambda there: there.sum().item(), 1, 1, 0),
        (lambda there: there[there > 0], 2, 1, 0),
        (lambda there: there[np.arange(2)], 1, 1, 0),
        (lambda there: there.cpu(), 1, 1, 0),
        (lambda there: torch.as_tensor(np.ones(3), device="cuda"), 1, 1, 0),
        (lambda there: torch.ones(3).to("cuda", non_blocking=True), 1, 1, 0),
        (lambda there: torch.ones(3).pin_memory().to("cuda", non_blocking=True), 1, 0, 0),
        (lambda there: there.index_add(0, there.long(), there), 2, 0, 1),
    ],
)
def test_the_pretend_gpu_counts(call, operations, waits, atomics):
    with pretend_gpu() as recorder:
        there = torch.ones(3, device="cuda")
        recorder.end_step()
        call(there)
    work = recorder.current
    counts = work.operations.total(), work.waits.total(), work.atomics.total()
    assert counts == (operations, waits, atomics)
