"""GAINImputer's accuracy and time beside MICE, MissForest and SAITS. Peers run on seed 0 only."""

import time

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import datasets
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer

import pytsm
from pytsm import GAINImputer
from pytsm.missingness import compare, fill, hide, score

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
seeds = pytest.mark.parametrize("seed", [0, 1, 2], ids="seed{}".format)
tables = pytest.mark.parametrize("name", ["letter", "spam"])


def timed(call, *arguments):
    start = time.perf_counter()
    return call(*arguments), time.perf_counter() - start


def miss_forest():
    threads = torch.get_num_threads()
    forest = ExtraTreesRegressor(40, max_features=1 / 3, n_jobs=threads, random_state=0)
    return IterativeImputer(forest, max_iter=4)


def gappy_table(folder, name, seed):
    truth = pd.read_csv(folder / f"{name}.csv").to_numpy(float)
    truth = (truth - truth.min(0)) / np.ptp(truth, axis=0)
    return truth, hide(truth, 0.2, random_state=seed)


def gappy_stays(folder, seed):
    """Set A and set B with 10% hidden, and set B whole, on an hourly grid."""
    a, b = (
        pytsm.datasets.read_physionet2012(folder / "physionet2012", name)[0].bin(1, keep_empty=True)
        for name in "ab"
    )
    return hide(a, 0.1, random_state=seed), hide(b, 0.1, random_state=seed), b


def report_each(report, title, truth, hidden, imputers, **row):
    for method, imputer in imputers.items():
        filled, seconds = timed(imputer.fit_transform, hidden)
        rmse = score(truth, hidden, filled)["rmse"]
        report(title, **row, method=method, rmse=rmse, seconds=seconds)


@tables
@seeds
def test_tables(public_data, report, name, seed):
    truth, hidden = gappy_table(public_data, name, seed)
    imputers = {"GAINImputer": GAINImputer(random_state=seed)}
    if seed == 0:
        imputers |= {"MissForest": miss_forest(), "MICE": IterativeImputer()}
    report_each(report, "Tables, 20% hidden", truth, hidden, imputers, table=name, seed=seed)


@tables
@pytest.mark.parametrize("variant", ["masked", "paper", "code"])
def test_adversarial_term(public_data, report, name, variant):
    imputers = {
        f"{variant}, adversarial={on}": GAINImputer(variant=variant, adversarial=on, random_state=0)
        for on in ([True] if variant != "code" else [True, False])
    }
    report_each(report, "Variants", *gappy_table(public_data, name, 0), imputers, table=name)


@pytest.mark.parametrize(
    "name", ["linnerud", "iris", "wine", "diabetes", "breast_cancer", "digits", "linear", "wide"]
)
def test_small_tables(report, name):
    if name in ("linear", "wide"):  # MICE's own model: a few factors and normal noise
        rng, (rows, width) = np.random.default_rng(0), (1000, 20) if name == "linear" else (80, 60)
        truth = rng.normal(size=(rows, 5)) @ rng.normal(size=(5, width))
        truth += 0.3 * rng.normal(size=truth.shape)
    else:
        truth = getattr(datasets, f"load_{name}")().data
    errors = []
    for seed in range(3):
        hidden = hide(truth, 0.2, random_state=seed)
        imputers = GAINImputer(random_state=seed), IterativeImputer()
        errors.append([score(truth, hidden, m.fit_transform(hidden))["rmse"] for m in imputers])
    ours, mice = np.mean(errors, 0)
    title = "Small tables, RMSE over three seeds"
    report(title, table=name, shape=truth.shape, GAINImputer=ours, MICE=mice, ratio=ours / mice)


@seeds
def test_physionet(public_data, report, seed):
    train, hidden, truth = gappy_stays(public_data, seed)
    model, fitting = timed(GAINImputer(random_state=seed).fit, train)
    filled, filling = timed(model.transform, hidden)
    times = {"GAINImputer": {"fit": fitting, "fill": filling}}
    for method, mae in compare(truth, hidden, {"GAINImputer": filled}, "standard")["mae"].items():
        report("PhysioNet A to B", seed=seed, method=method, mae=mae, **times.get(method, {}))
    if seed == 0:
        blocks = hide(truth, 0.1, "block", random_state=0)
        fills = {"GAINImputer": model.transform(blocks), "linear": fill(blocks, "linear")}
        errors = {name: score(truth, blocks, f, "standard")["mae"] for name, f in fills.items()}
        report("PhysioNet, blocks of six hours, MAE", **errors)


def test_saits(public_data, report):
    saits = pytest.importorskip("pypots.imputation").SAITS
    train, hidden, truth = gappy_stays(public_data, 0)
    mean, spread = np.nanmean(train.values, 0), np.nanstd(train.values, 0)
    spread[spread == 0] = 1
    a, b = ({"X": (np.asarray(panel) - mean) / spread} for panel in (train, hidden))
    torch.manual_seed(0)
    sizes = {"n_layers": 1, "d_model": 128, "n_heads": 4, "d_k": 32, "d_v": 32, "d_ffn": 128}
    model = saits(*a["X"].shape[1:], **sizes, epochs=20, device="cpu", verbose=False)
    _, fitting = timed(model.fit, a)
    padded, filling = timed(model.impute, b)
    real = np.arange(padded.shape[1]) < hidden.lengths[:, None]
    mae = score(truth, hidden, hidden.with_values(padded[real] * spread + mean), "standard")["mae"]
    report("PhysioNet A to B", seed=0, method="SAITS", mae=mae, fit=fitting, fill=filling)
