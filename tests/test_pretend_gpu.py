"""Every estimator obeys CUDA's device rules, and its training steps keep within their budgets."""

import numpy as np
import pandas as pd
import pytest
import torch

import pytsm
from tests.pretend_gpu import pretend_gpu

pytestmark = pytest.mark.filterwarnings("ignore:.*clusters ended empty")

ROWS = 48
CLASSES = np.arange(ROWS) % 2


def values():
    rng = np.random.default_rng(0)
    return np.where(rng.random((ROWS, 8, 3)) < 0.3, np.nan, rng.normal(size=(ROWS, 8, 3)))


def panel():
    static = np.nan_to_num(values()[:, 0, :2])
    return pytsm.Panel.from_array(values(), lengths=3 + np.arange(ROWS) % 6, static=static)


def visits():
    codes = [[[f"c{(row + step) % 9}"] for step in range(3)] for row in range(ROWS)]
    return pytsm.Visits.from_lists(codes, [[0, 1, 3]] * ROWS)


def table():
    return values().reshape(-1, 3)


def table_with_classes():
    return pd.DataFrame(table()).assign(flag=np.arange(8 * ROWS) % 3 > 0)


GAIN = {"steps_per_epoch": 3}
CAMELOT = {"n_clusters": 2}
# The estimator, its options, X, y, and the most operations and waits in one of its steps.
CASES = {
    "gain-table": ("GAINImputer", GAIN, table, None, 130, 0),
    "gain-classes": ("GAINImputer", GAIN, table_with_classes, None, 175, 0),
    "gain-paper": ("GAINImputer", GAIN | {"variant": "paper"}, table, None, 110, 0),
    "gain-series": ("GAINImputer", GAIN, panel, None, 230, 4),
    "camelot": ("CAMELOTClassifier", CAMELOT, panel, CLASSES, 200, 6),
}


@pytest.mark.parametrize("case", CASES)
def test_a_training_step_keeps_its_budgets(case):
    name, options, make_data, y, most_operations, most_waits = CASES[case]
    model = getattr(pytsm, name)(max_epochs=1, batch_size=16, random_state=0, **options)
    X = make_data()
    with pretend_gpu() as recorder:
        model.set_params(device="cuda").fit(X, y)
        (model.transform if y is None else model.predict)(X)
    assert recorder.steps
    for step in recorder.steps:
        assert step.waits.total() <= most_waits, step.waits
        assert step.operations.total() <= most_operations, step.operations
        assert not step.atomics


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
