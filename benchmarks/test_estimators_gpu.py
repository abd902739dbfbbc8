"""Every estimator and search on a GPU, beside the same computer's CPU.

Options are the defaults, but both devices train for the same few epochs. The trees of Classifier
and Regressor are left out where LightGBM is not installed.
"""

import contextlib
import functools

import numpy as np
import pytest
import torch
from sklearn.base import clone

import pytsm
from benchmarks.gpu import DRY_RUN, needs_gpu
from benchmarks.measure import race, seconds_of
from pytsm.timing import peer

pytestmark = [needs_gpu, pytest.mark.filterwarnings("ignore::UserWarning")]

DEVICES = ("cuda", "cpu")
ROWS, FEW_ROWS, EPOCHS = (40, 30, 1) if DRY_RUN else (2000, 300, 3)


@pytest.fixture(autouse=True)
def emulator():
    """Switches off the dry run's emulator, since these calls ask for "cuda" by name."""


def on(device):
    """The context for work on a device. A dry run has only a pretend GPU."""
    if DRY_RUN and device == "cuda":
        from tests.pretend_gpu import pretend_gpu

        return pretend_gpu()
    return contextlib.nullcontext()


@functools.cache
def stays():
    panel, died = pytsm.datasets.simulate_icu(ROWS)
    return panel, died.to_numpy()


def hours():
    panel, died = stays()
    return panel.each_step(), np.repeat(died, panel.lengths)


def visits():
    histories, relapsed = pytsm.datasets.simulate_visits(ROWS)
    return histories, relapsed.to_numpy()


# The estimator, what makes its X and y, and the method that uses the fitted model.
CASES = [
    (pytsm.Classifier, stays, "predict_proba"),
    (pytsm.GRUDClassifier, stays, "predict_proba"),
    (pytsm.HiTANetClassifier, visits, "predict_proba"),
    (pytsm.Retriever, stays, "embed"),
    (pytsm.GAINImputer, stays, "transform"),
    (pytsm.CAMELOTClassifier, stays, "predict_proba"),
    (pytsm.Regressor, hours, "predict"),
    (pytsm.HiTANetClassifier, stays, "predict_proba"),
]


def unfitted(kind, device):
    model = kind(max_epochs=EPOCHS, patience=None, random_state=0, device=device, verbose=False)
    changes = {"trees": peer("lightgbm") is not None}
    if DRY_RUN:
        changes |= {"n_members": 1, "steps_per_epoch": 2, "n_clusters": 2}
    return model.set_params(**{name: changes[name] for name in changes.keys() & model.get_params()})


def gpu_and_cpu(seconds, call):
    """The columns of one call."""
    return {
        f"{call}, GPU s": seconds["cuda"],
        f"{call}, CPU s": seconds["cpu"],
        f"{call}, x CPU": seconds["cpu"] / seconds["cuda"],
    }


def race_devices(benchmark, calls):
    """No call needs a further wait, since each one's result comes back to the host."""

    def run(device):
        with on(device):
            calls[device]()

    runs = {device: functools.partial(run, device) for device in calls}
    return race(benchmark, runs, seconds=0.001 if DRY_RUN else 0.3, turns=1)


@pytest.mark.parametrize("way", ["Retriever.search", "Retriever.search, refined", "find"])
def test_search(benchmark, report, way):
    signal = np.sin(np.random.default_rng(0).normal(0, 0.3, (2, 10 * ROWS, 6)).cumsum(1))
    history = pytsm.Panel.from_array(signal.astype(np.float32))
    windows = history.windows(32, 8)
    queries = windows[:: len(windows) // 8]

    if way == "find":
        calls = {d: functools.partial(pytsm.find, queries, history, device=d) for d in DEVICES}
    else:
        options, calls = {"refine": history} if "refined" in way else {}, {}
        for device in DEVICES:
            with on(device):
                retriever = unfitted(pytsm.Retriever, device).fit(windows[:FEW_ROWS])
                retriever.add(windows).index.to(device)
            calls[device] = functools.partial(retriever.search, queries, **options)
    with on("cuda"):
        best = calls["cuda"]().groupby("query")["distance"].min()
    assert len(best) == len(queries)
    assert best.max() < (2 if way == "Retriever.search" else 1e-2)  # each query is in the history
    row = gpu_and_cpu(race_devices(benchmark, calls), "search")
    report(
        "Search beside the CPU", call=way, steps=signal[..., 0].size, queries=len(queries), **row
    )


@pytest.mark.parametrize(("kind", "make_data", "method"), CASES)
def test_fit_and_predict(benchmark, report, kind, make_data, method):
    X, y = make_data()
    models, fits = {device: unfitted(kind, device) for device in DEVICES}, {}
    for device, model in models.items():
        with on(device):
            clone(model).set_params(max_epochs=1).fit(X, y)  # compiles the kernels
            fits[device] = seconds_of(functools.partial(model.fit, X, y))
    uses = {device: functools.partial(getattr(models[device], method), X) for device in DEVICES}
    row = gpu_and_cpu(fits, "fit") | gpu_and_cpu(race_devices(benchmark, uses), "use")

    model = models["cuda"]
    with on("cuda"):
        there = np.asarray(getattr(model, method)(X[:FEW_ROWS]), float)
        here = np.asarray(getattr(model.to("cpu"), method)(X[:FEW_ROWS]), float)
    np.testing.assert_allclose(there, here, rtol=1e-2, atol=1e-2)
    title = f"Estimators (epochs: {EPOCHS}; CPU threads: {torch.get_num_threads()}; goal: 3x)"
    name = kind.__name__ + ("" if getattr(model, "trees", True) else " without trees")
    report(title, estimator=name, rows=f"{len(X)} {make_data.__name__}", use=method, **row)
