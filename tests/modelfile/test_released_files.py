"""Models that a release saved open, whole, and give what they gave then.

A release adds its files with ``python -m tests.modelfile.test_released_files``. Old ones stay.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pytsm

FOLDER = Path(__file__).with_name("released")


def data(kind):
    """Forty rows from formulas, so that they never change."""
    wave = np.sin(np.arange(720.0) ** 1.1).reshape(40, 6, 3)
    y = np.where(wave[:, 0, 0] > 0, "yes", "no")
    x = np.where(np.roll(wave, 1) > 0.7, np.nan, wave)
    if kind == "visits":
        return pytsm.Visits.from_lists(
            [[[f"c{int(3 * v)}" for v in s] for s in row] for row in wave],
            [[0, 1, 3, 7, 8, 20]] * 40,
        ), y
    if kind == "table":
        return pd.DataFrame(x[:, 1], columns=list("abc")).assign(label=y), None
    if kind == "array":
        return x, wave[:, 0, :] > 0  # three labels
    if kind == "dated":
        times = np.datetime64("2024-03-01") + np.array([0, 1, 3, 7, 8, 20], "timedelta64[h]")
        lengths, ids = 1 + np.arange(40) % 6, [f"s{i}" for i in range(40)]
        return pytsm.Panel.from_array(x, times, lengths, static=x[:, 1, :2], ids=ids), y
    if kind == "dense":
        return np.cos(np.arange(800.0) ** 1.1).reshape(40, 20, 1), y
    panel = pytsm.Panel.from_array(x, [0, 1, 3, 7, 8, 20], static=wave[:, 1, :2])
    if kind == "steps":
        return panel.each_step(), np.roll(wave[..., 0], -1, axis=1).ravel()
    return panel, y


def result(model, X):
    if isinstance(model, pytsm.Retriever):
        return np.hstack([model.embed(X), model.search(X, 1)[["id", "distance"]]])
    if isinstance(model, pytsm.GAINImputer):
        filled = model.transform(X)
        return filled.values if isinstance(filled, pytsm.Panel) else filled[list("abc")].to_numpy()
    if isinstance(model, pytsm.Regressor):
        return model.predict(X)
    return model.predict_proba(X)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.pytsm")), ids=lambda path: path.stem)
def test_a_released_model_gives_what_it_gave(path):
    X, _ = data(path.stem.split("-")[-1])
    wanted = np.load(path.with_suffix(".npy"))
    np.testing.assert_allclose(result(pytsm.load(path), X), wanted, rtol=0, atol=1e-4)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    small = {"hidden_size": 8, "max_epochs": 2, "random_state": 0}
    for name, model in {
        "hitanet-visits": pytsm.HiTANetClassifier(
            width=8, n_members=1, max_epochs=2, random_state=0
        ),
        "hitanet-panel": pytsm.HiTANetClassifier(
            width=8, n_members=1, max_epochs=2, random_state=0
        ),
        "camelot-panel": pytsm.CAMELOTClassifier(n_clusters=2, **small),
        "gain-table": pytsm.GAINImputer(steps_per_epoch=5, **small),
        "gain-panel": pytsm.GAINImputer(steps_per_epoch=5, **small),
        "retriever-panel": pytsm.Retriever(bits=16, **small),
        "retriever-visits": pytsm.Retriever(bits=16, **small),
        "retriever-joint-panel": pytsm.Retriever(bits=16, encoder="joint", **small),
        "retriever-attention-panel": pytsm.Retriever(bits=16, encoder="attention", **small),
        "retriever-none-array": pytsm.Retriever(bits=16, encoder="none", **small),
        "retriever-none-visits": pytsm.Retriever(bits=16, encoder="none", **small),
        "camelot-grud-dated": pytsm.CAMELOTClassifier(n_clusters=2, encoder="grud", **small),
        "gain-dated": pytsm.GAINImputer(steps_per_epoch=5, **small),
        "grud-dated": pytsm.GRUDClassifier(summary_size=8, n_members=2, **small),
        "grud-paper-array": pytsm.GRUDClassifier(summary_size=0, n_members=1, **small),
        "grud-stacked-panel": pytsm.GRUDClassifier(
            summary_size=4, variant="simple", num_layers=2, bidirectional=True, n_members=1, **small
        ),
        "hitanet-causal-dated": pytsm.HiTANetClassifier(
            width=8, causal=True, time_bias=True, time_scale="4h", max_epochs=2, random_state=0
        ),
        "classifier-panel": pytsm.Classifier(n_members=2, **small),
        "classifier-dense": pytsm.Classifier(n_members=1, **small),
        "classifier-visits": pytsm.Classifier(n_members=1, **small),
        "regressor-steps": pytsm.Regressor(quantiles=[0.1, 0.9], n_members=1, **small),
    }.items():
        stem = FOLDER / f"{pytsm.__version__}-{name}"
        if Path(f"{stem}.pytsm").exists():
            continue
        X, y = data(name.split("-")[-1])
        model.fit(X, y)
        if isinstance(model, pytsm.Retriever):
            model.add(X)
        model.save(f"{stem}.pytsm")
        np.save(f"{stem}.npy", result(model, X).astype(np.float32))
