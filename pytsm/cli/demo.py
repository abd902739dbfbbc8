"""pytsm demo."""

import time
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option, echo

import pytsm
from pytsm.cli.arguments import Device, Quiet, Seed, refuse_given
from pytsm.cli.output import Plot, aligned, check_targets, save_plot, say

_SHOWN = 5  # lines of each table


def demo(
    context: Context,
    physionet: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Use sets A and B of the PhysioNet 2012 challenge."),
    ] = None,
    stays: Annotated[int, Option(min=200, help="Simulated stays to learn from.")] = 3000,
    seed: Seed = 0,
    device: Device = "cpu",
    plot: Plot = None,
    quiet: Quiet = False,
) -> None:
    """Predict the risk of intensive care stays, explain it, and find similar stays.

    The stays are simulated, unless --physionet names the folder with set-a, set-b and their
    Outcomes files. --plot draws the ROC and calibration curves.
    """
    check_targets([], [], plot)
    say("Loading", quiet)
    if physionet:
        refuse_given(context, "--physionet has stays of its own", "stays")
        past, died = pytsm.datasets.read_physionet2012(physionet, "a")
        new, outcomes = pytsm.datasets.read_physionet2012(physionet, "b")
    else:
        cohort, died = pytsm.datasets.simulate_icu(stays * 4 // 3, seed)
        past, new, outcomes = cohort[:stays], cohort[stays:], died
    options: dict[str, Any] = {"random_state": seed, "device": device, "verbose": not quiet}

    model = pytsm.Classifier(**options)
    started = time.perf_counter()
    model.fit(past, died)
    seconds = time.perf_counter() - started
    scores = pytsm.evaluate(model, new, outcomes).set_index("metric", drop=False)
    risk = model.predict_proba(new)[:, 1]
    worst = new[int(risk.argmax())]
    reasons = model.explain(worst).groupby("variable", observed=True)["importance"].sum()
    hits = pytsm.Retriever(**options).fit(past, died).add(past).search(worst, _SHOWN)
    hits["died"] = hits["id"].map(died)

    echo(
        f"\n{'PhysioNet 2012' if physionet else 'Simulated cohort'}: pytsm.Classifier learned from "
        f"{len(past):,} stays with {len(past.variables)} variables in {seconds:.1f} s.\n\n"
        f"Its risk of death on {len(new):,} other stays, with 95% intervals (pytsm.evaluate):"
    )
    echo(aligned(scores.loc[["auroc", "auprc", "brier"], ["metric", "value", "low", "high"]]))
    echo(
        f"\nStay {worst.ids[0]} has the highest risk, {risk.max():.0%}. "
        "What added most to its log-odds (model.explain):"
    )
    echo(aligned(reasons.nlargest(_SHOWN).reset_index()))
    echo("\nThe most similar past stays (pytsm.Retriever):")
    echo(aligned(hits[["rank", "id", "distance", "died"]]))
    echo("\nOn your own data: pytsm fit vitals.csv --labels outcomes.csv -o risk.pytsm")
    save_plot(plot, lambda: pytsm.plot.performance(model, new, outcomes))
