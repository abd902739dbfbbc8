"""How well searches find the nearest events of real sensor series, and notice new ones."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import pytsm
from tests.search_cases import recall

SERIES = ["ETTh1", "nyc_taxi"]


def history_and_queries(folder, name):
    """The first 80% of the steps, and 100 evenly spaced windows of the rest."""
    x = pd.read_csv(folder / f"{name}.csv.gz").select_dtypes("number").to_numpy()
    history, rest = (pytsm.Panel.from_array(part[None]) for part in np.split(x, [len(x) * 4 // 5]))
    windows = rest.windows(48, 1)
    return history, windows[np.linspace(0, len(windows) - 1, 100).astype(int)]


@pytest.mark.parametrize("metric", ["euclidean", "shape"])
@pytest.mark.parametrize("name", SERIES)
def test_recall(name, metric, public_data, report):
    history, queries = history_and_queries(public_data, name)
    truth, windows = pytsm.find(queries, history, metric=metric), history.windows(48, 1)
    rows = []
    for seed in range(3):
        model = pytsm.Retriever(metric="shape" if metric == "shape" else "auto", random_state=seed)
        model.fit(windows).add(windows)
        found = {"codes": model.search(queries), "refined": model.search(queries, refine=history)}
        rows.append({way: recall(hits, truth, within=12) for way, hits in found.items()})
    report(
        "Recall of the ten nearest events", data=name, metric=metric, **pd.DataFrame(rows).mean()
    )


def with_faults(x, spread, rng):
    """Copies of windows [N, T, D], each with a fault in one of its variables."""
    rows, variable = np.arange(len(x)), rng.integers(x.shape[2], size=len(x))
    spike, shift, gain = x.copy(), x.copy(), x.copy()
    spike[rows, rng.integers(x.shape[1], size=len(x)), variable] += 10 * spread[variable]
    shift[rows, x.shape[1] // 2 :, variable] += 3 * spread[variable, None]
    gain[rows, :, variable] *= 3
    return {"spike": spike, "level shift": shift, "gain": gain}


@pytest.mark.parametrize("name", SERIES)
def test_novelty(name, public_data, report):
    history, queries = history_and_queries(public_data, name)
    usual, windows = np.asarray(queries), history.windows(48, 1)
    faults = with_faults(usual, history.values.std(0), np.random.default_rng(0))
    model = pytsm.Retriever(random_state=0).fit(windows).add(windows)
    searches = {
        "find": lambda x: pytsm.find(x, history, 1),
        "refined": lambda x: model.search(x, 1, refine=history),
        "codes": lambda x: model.search(x, 1),
    }
    is_faulty = np.repeat([0, 1], len(usual))
    for way, search in searches.items():
        scores = {
            fault: roc_auc_score(is_faulty, search(np.concatenate([usual, x]))["distance"])
            for fault, x in faults.items()
        }
        report("AUROC of the distance to the nearest past event", data=name, search=way, **scores)
