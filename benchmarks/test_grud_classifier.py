"""GRUDClassifier on PhysioNet 2012, beside the paper's baselines and PyPOTS."""

from functools import partial

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_score

import pytsm
from benchmarks.measure import seconds_of
from pytsm.nn.grud import VARIANTS
from pytsm.timing import peer

PAPERS_NETWORK = {"summary_size": 0, "n_members": 1}
SETTINGS = {"default": {}, "one member": {"n_members": 1}}
SETTINGS |= {f"{name} alone": PAPERS_NETWORK | {"variant": name} for name in VARIANTS}


@pytest.fixture(scope="module")
def sets(public_data):
    return [pytsm.datasets.read_physionet2012(public_data / "physionet2012", name) for name in "ab"]


@pytest.mark.parametrize("name", SETTINGS)
def test_accuracy(report, sets, name):
    (a, died), (b, truth) = sets
    models = (pytsm.GRUDClassifier(**SETTINGS[name], random_state=seed) for seed in range(3))
    risks = [model.fit(a, died).predict_proba(b)[:, 1] for model in models]
    aurocs = [roc_auc_score(truth, risk) for risk in risks]
    report(
        "GRUDClassifier, A to B",
        model=name,
        AUROC=np.mean(aurocs),
        seeds=" ".join(f"{auroc:.4f}" for auroc in aurocs),
        AUPRC=np.mean([average_precision_score(truth, risk) for risk in risks]),
    )


@pytest.mark.parametrize("name", ["default", "decay alone"])
def test_accuracy_in_five_folds(report, sets, name):
    model = pytsm.GRUDClassifier(**SETTINGS[name], random_state=0)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    scores = cross_val_score(model, *sets[0], cv=folds, scoring="roc_auc")
    report("GRUDClassifier, five folds of A", model=name, AUROC=scores.mean(), sd=scores.std())


def test_epoch_beside_pypots(report, sets):
    """Both get set A in hourly bins. An epoch is what a longer fit takes beyond a shorter."""
    if not (pypots := peer("pypots.classification")):
        pytest.skip("needs PyPOTS")
    panel, died = sets[0]
    x, y = np.asarray(panel.bin(1.0, keep_empty=True))[:, :48], died.to_numpy(copy=True)
    x = (x - np.nanmean(x, (0, 1))) / np.maximum(np.nanstd(x, (0, 1)), 1e-6)

    def ours(epochs, batch, **network):
        options = {"max_epochs": epochs, "batch_size": batch, "validation_fraction": 0.0}
        pytsm.GRUDClassifier(hidden_size=64, n_members=1, **options, **network).fit(x, y)

    def theirs(epochs, batch):
        model = pypots.GRUD(48, 37, 2, 64, batch_size=batch, epochs=epochs, verbose=False)
        model.fit({"X": x, "y": y})

    def epoch(fit, more, batch):
        once = min(seconds_of(lambda: fit(1, batch)) for _ in range(2))
        return (seconds_of(lambda: fit(1 + more, batch)) - once) / more

    for batch in (32, 128):
        other = epoch(theirs, 3, batch)
        for name, fit in (("GRU-D alone", partial(ours, summary_size=0)), ("default", ours)):
            mine = epoch(fit, 12, batch)
            row = {"seconds": mine, "PyPOTS": other, "ratio": f"{other / mine:.1f}x"}
            report("GRUDClassifier, one epoch", batch=batch, network=name, **row)
