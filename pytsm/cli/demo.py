"""pytsm demo."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

import pytsm
from pytsm.cli.arguments import Device, Quiet, Seed
from pytsm.cli.output import Plot, aligned, check_targets, save_plot, say

_VOTERS = 100


def demo(
    physionet: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Use sets A and B of the PhysioNet 2012 challenge."),
    ] = None,
    stays: Annotated[int, typer.Option(min=200, help="Simulated stays to learn from.")] = 3000,
    seed: Seed = 0,
    device: Device = "cpu",
    plot: Plot = None,
    quiet: Quiet = False,
) -> None:
    """Predict the risk of intensive care stays, and find similar ones.

    The stays are simulated, unless --physionet names the folder with set-a, set-b and their
    Outcomes files. --plot draws the ROC and calibration curves.
    """
    check_targets([], [], plot)
    say("Loading", quiet)
    from sklearn.metrics import average_precision_score, roc_auc_score

    from pytsm.ops import backends

    if physionet:
        past, died = pytsm.datasets.read_physionet2012(physionet, "a")
        new, outcomes = pytsm.datasets.read_physionet2012(physionet, "b")
    else:
        cohort, died = pytsm.datasets.simulate_icu(stays * 4 // 3, seed)
        past, new, outcomes = cohort[:stays], cohort[stays:], died
    truth = pytsm.data.match_labels(new, outcomes)
    options: dict[str, Any] = {"random_state": seed, "device": device, "verbose": not quiet}

    started = time.perf_counter()
    model = pytsm.GRUDClassifier(**options).fit(past, died)
    fitted = time.perf_counter()
    retriever = pytsm.Retriever(**options).fit(past, died).add(past)
    indexed = time.perf_counter()
    hits = retriever.search(new, _VOTERS)
    searched = time.perf_counter()
    risk = model.predict_proba(new)[:, 1]
    hits["died"] = died.loc[hits["id"]].to_numpy()
    vote = hits.groupby("query")["died"].mean().to_numpy()

    worst = int(risk.argmax())
    typer.echo(
        f"\n{'PhysioNet 2012' if physionet else 'Simulated cohort'}: learned from {len(past):,} "
        f"stays with {len(past.variables)} variables, scored on {len(new):,} others "
        f"({backends.choose(device.partition(':')[0])} kernels).\n\n"
        f"Risk of death from GRU-D      AUROC {roc_auc_score(truth, risk):.3f}, "
        f"AUPRC {average_precision_score(truth, risk):.3f}; fitted in {fitted - started:.1f} s\n"
        f"Vote of the {_VOTERS} nearest stays AUROC {roc_auc_score(truth, vote):.3f}; "
        f"indexed in {indexed - fitted:.1f} s, searched in {searched - indexed:.2f} s\n\n"
        f"Stay {new.ids[worst]} has the highest risk, {risk[worst]:.0%}. Its nearest past stays:"
    )
    typer.echo(aligned(hits.loc[hits["query"] == worst, ["rank", "id", "distance", "died"]][:5]))
    typer.echo('\nOn your own data: "pytsm fit --help"')
    save_plot(plot, lambda: pytsm.plot.performance(model, new, outcomes))
