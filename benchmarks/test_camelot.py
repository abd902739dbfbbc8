"""CAMELOT's clusters on PhysioNet 2012 and on planted groups."""

import numpy as np
import pandas as pd
import pytest
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score, log_loss

import pytsm
from pytsm.estimators.camelot.start import trajectories
from pytsm.metrics import outcome_scores, separation_scores

SEEDS = range(3)
PAPER = {"start": "embedding", "anchor_weight": 0.0}
VARIANTS = {
    "default": {},
    "grud": {"encoder": "grud"},
    "risk_bands": {"risk_tolerance": 0.0},
    "no_outcome": {"outcome_weight": 0.0},
    "no_balance": {"balance_weight": 0.0},
    "no_separation": {"separation_weight": 0.0},
    "no_anchor": {"anchor_weight": 0.0},
    "paper": PAPER,
}
COHORTS = {
    "three_risks": {},
    "two_share_a_risk": {"risks": (0.1, 0.6, 0.6)},
    "six_groups": {"risks": (0.1, 0.1, 0.4, 0.4, 0.8, 0.8)},
    "300_series": {"n": 300},
    "30_variables": {"n_variables": 30},
    "weak_episodes": {"shift": 2.0},
}
PROFILE = ["Age", "GCS", "Creatinine", "BUN", "Urine", "HCT", "HR", "MAP"]

pytestmark = pytest.mark.filterwarnings("ignore:.*clusters ended empty")


@pytest.fixture(scope="module")
def physionet(public_data):
    return [pytsm.datasets.read_physionet2012(public_data / "physionet2012", name) for name in "ab"]


def on_grid(model, panel):
    inputs = model._inputs(panel)
    return inputs.map(lambda batch: trajectories(inputs, batch)).numpy()


def report_scores(report, name, runs):
    runs = pd.DataFrame(runs)
    worst = {"lowest_auroc": runs["auroc"].min(), "smallest": runs["smallest"].min()}
    report("PhysioNet 2012, A to B, mean of three seeds", model=name, **dict(runs.mean()) | worst)


def smallest_share(clusters):
    return np.bincount(clusters, minlength=6).min() / len(clusters)


@pytest.mark.parametrize("variant", VARIANTS)
def test_physionet(report, physionet, variant):
    training, (panel, died) = physionet
    runs = []
    for seed in SEEDS:
        model = pytsm.CAMELOTClassifier(random_state=seed, **VARIANTS[variant]).fit(*training)
        clusters = model.predict_cluster(panel)
        runs.append(model.cluster_scores(panel, died))
        runs[-1]["log_loss"] = log_loss(died, model.predict_proba(panel))
        runs[-1]["smallest"] = smallest_share(clusters)
        if variant == "default" and seed == 0:
            last = panel.to_frame().groupby("id", sort=False)[PROFILE].last()
            for cluster, members in last.groupby(clusters):
                report(
                    "Set B's clusters, seed 0: medians of the last values",
                    cluster=cluster,
                    share=len(members) / len(last),
                    predicted=model.cluster_proba_[cluster, 1],
                    died=died[members.index].mean(),
                    **members.median().astype(float),
                )
    report_scores(report, variant, runs)


def test_physionet_k_means(report, physionet):
    (training, outcome), (panel, died) = physionet
    model = pytsm.CAMELOTClassifier(max_epochs=1).fit(training, outcome)  # for its grid
    known, new = on_grid(model, training), on_grid(model, panel)
    runs = []
    for seed in SEEDS:
        means = KMeans(6, n_init=3, random_state=seed).fit(known)
        clusters = means.predict(new)
        rates = pd.crosstab(means.labels_, outcome.to_numpy(), normalize="index").to_numpy()
        runs.append(
            outcome_scores(died, rates[clusters], clusters, np.bincount(outcome) / len(outcome))
            | separation_scores(new, clusters)
            | {"log_loss": log_loss(died, rates[clusters]), "smallest": smallest_share(clusters)}
        )
    report_scores(report, "k_means", runs)


def share_in_episode(model, cohort, method):
    """Of each cluster's three leading cells, those that lie in its main group's episode."""
    groups = cohort.group.groupby(model.predict_cluster(cohort.panel)).agg(lambda g: g.mode()[0])
    maps = model.cluster_maps(cohort.panel, method)
    top = maps.sort_values("importance").groupby("cluster").tail(3).reset_index(drop=True)
    episodes = cohort.episodes.loc[groups[top["cluster"]]].reset_index(drop=True)
    during = top["time"].between(episodes["start"] - model.grid_.step, episodes["end"], "neither")
    return (during & (top["variable"].astype(str) == episodes["variable"])).mean()


@pytest.mark.parametrize("name", COHORTS)
def test_planted_groups(report, name):
    options = dict(COHORTS[name])
    size, runs = options.pop("n", 1000), []
    for seed in SEEDS:
        cohort = pytsm.datasets.simulate_groups(size + 1000, seed=100 + seed, **options)
        known, new = cohort.panel[:size], cohort.panel[size:]
        settings = {"n_clusters": len(cohort.episodes), "random_state": seed}
        ours, paper = (
            pytsm.CAMELOTClassifier(**settings | more).fit(known, cohort.outcome)
            for more in ({}, PAPER)
        )
        means = KMeans(**settings, n_init=3).fit(on_grid(ours, known))
        found = {
            "default": ours.predict_cluster(new),
            "paper": paper.predict_cluster(new),
            "k_means": means.predict(on_grid(ours, new)),
        }
        runs.append({key: adjusted_rand_score(cohort.group[size:], c) for key, c in found.items()})
        for method in ("gradients", "attention"):
            runs[-1][f"{method}_map"] = share_in_episode(ours, cohort, method)
    runs = pd.DataFrame(runs)
    title = "Planted groups: adjusted Rand on new series, and maps' leading cells in the episode"
    report(title, cohort=name, lowest=runs["default"].min(), **runs.mean())


def test_time(benchmark, report, physionet):
    benchmark.pedantic(pytsm.CAMELOTClassifier(random_state=0).fit, physionet[0])
    report("CAMELOTClassifier, fit on PhysioNet A", seconds=benchmark.stats["median"])
