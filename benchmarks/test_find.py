"""Exact search beside STUMPY and an FFT, and the refinement of a shortlist beside exact search."""

import numpy as np
import pytest
import torch
from scipy import fft

import pytsm
from benchmarks.measure import peak_memory, race, seconds_of
from benchmarks.signals import OverlapAdd, autoregressive, stumpy_profile
from tests.search_cases import recall

M = 1_000_000


@pytest.mark.parametrize("metric", ["euclidean", "shape"])
@pytest.mark.parametrize(
    ("memory", "variables", "length", "count"),
    [
        (0.98, 1, 48, 1),
        (0.98, 1, 256, 1),
        (0.98, 1, 2048, 1),
        (0, 1, 48, 1),
        (0, 1, 256, 1),
        (0, 1, 2048, 1),
        (0.98, 1, 48, 16),
        (0.98, 7, 48, 1),
    ],
)
def test_find(memory, variables, length, count, metric, benchmark, report):
    """The peers only find the best run, where pytsm chooses ten separate ones."""
    pytest.importorskip("stumpy")
    x = autoregressive(5 * M, variables, memory)
    queries = autoregressive((count + 9) * length, variables, memory, seed=1)
    queries = queries.reshape(-1, length, variables)[9:]
    history, peer = pytsm.Panel.from_array(x[None]), OverlapAdd(x, length, metric)
    scale = 1 if metric == "euclidean" else None

    def by_fft():
        with fft.set_workers(torch.get_num_threads()):
            return [peer.profile(query).argmin() for query in queries]

    calls = {"pytsm": lambda: pytsm.find(queries, history, 10, metric, scale=scale), "FFT": by_fft}
    best = calls["pytsm"]().query("rank == 1")["start"].tolist()
    assert best == by_fft()
    times = race(benchmark, calls, seconds=0.1)
    if count == variables == 1 and memory and (length < 2048 or metric == "euclidean"):
        columns = np.ascontiguousarray(x.T, float)
        stumpy_profile(queries[0], columns[:, : 2 * length], metric)  # compiles it
        found = []
        times["STUMPY"] = seconds_of(
            lambda: found.append(stumpy_profile(queries[0], columns, metric))
        )
        assert found[0].argmin() == best[0]
    ours = times.pop("pytsm")
    case = {"memory": memory, "variables": variables, "length": length, "queries": count}
    ratios = {name: seconds / ours for name, seconds in times.items()}
    report("find, 5M steps", **case, metric=metric, ms=1e3 * ours, **ratios)


@pytest.mark.parametrize("steps", [5 * M, 50 * M])
def test_growth(steps, report):
    history = pytsm.Panel.from_array(autoregressive(steps)[None])
    query, row = autoregressive(500, seed=1)[None, -48:], {}

    def first_call():
        row["first call, ms"] = 1e3 * seconds_of(lambda: pytsm.find(query, history))

    row["peak MB"] = peak_memory(first_call) / 1e6
    row["later, ms"] = 1e3 * min(seconds_of(lambda: pytsm.find(query, history)) for _ in range(3))
    report("find, one query of 48 steps", steps=steps, **row)


def test_refine(report):
    history = pytsm.Panel.from_array(autoregressive(20 * M, 7)[None])
    queries = pytsm.Panel.from_array(autoregressive(50_000, 7, seed=1)[None]).windows(48, 500)
    truth = pytsm.find(queries, history)
    exact = min(seconds_of(lambda: pytsm.find(queries, history)) for _ in range(2))
    windows = history.windows(48, 4)
    model = pytsm.Retriever(random_state=0).fit(windows[::50])
    adding = seconds_of(lambda: model.add(windows))
    for shortlist in None, 4000:

        def search(shortlist=shortlist):
            return model.search(queries, refine=history, shortlist=shortlist)

        found, seconds = search(), min(seconds_of(search) for _ in range(3))
        report(
            "100 queries on 20M steps of 7 variables, windows 4 apart",
            shortlist=shortlist or "default",
            **{"add, s": adding, "find, s": exact, "refine, s": seconds},
            ratio=exact / seconds,
            recall=recall(found, truth, within=12),
        )
