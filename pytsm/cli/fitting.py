"""pytsm fit and pytsm options."""

import inspect
import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import pytsm
from pytsm.cli import models
from pytsm.cli.arguments import Data, Device, Labels, Quiet, Seed, Settings
from pytsm.cli.output import Plot, check_targets, save_plot, say
from pytsm.cli.reading import Reading


def fit(
    data: Data,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The model to write.")],
    model: Annotated[models.Kind, Option("--model", "-m", help="What to fit.")] = models.Kind.grud,
    labels: Labels = None,
    settings: Settings = None,
    seed: Seed = 0,
    device: Device = "cpu",
    plot: Plot = None,
    quiet: Quiet = False,
    *,
    reading: Reading,
) -> None:
    """Fit a model and save it.

    grud and hitanet predict labels, camelot finds clusters, gain fills gaps, and retriever learns
    codes for search, with or without labels. The model remembers how the data was read, so later
    commands need not repeat that. --plot draws the training curves.

    \b
    pytsm fit vitals.csv --labels outcomes.csv -o risk.pytsm
    pytsm fit claims.csv --id patient --time date --code icd --labels y.csv -m hitanet -o h.pytsm
    pytsm fit 'sensors/*.parquet' --window 6h --stride 1h -m retriever -o codes.pytsm
    """
    check_targets([output], [*data, labels, reading.static_file], plot)
    if model == "gain" and labels:
        raise typer.BadParameter("gain takes no labels", param_hint="--labels")
    estimator = models.made(model, settings, seed, device, quiet)
    y: Any = None
    if model in models.PREDICTORS or (model == "retriever" and (labels or reading.label)):
        y = reading.labels(labels, data)
    X = reading.gappy(data, estimator) if model == "gain" else reading.series(data)
    quiet = quiet or os.environ.get("RANK", "0") != "0"
    say(f"Read {X!r}" if hasattr(X, "ids") else f"Read {len(X):,} rows", quiet)
    estimator.fit(X, y).set_params(verbose=None)
    estimator.reading_ = reading.remembered()
    if os.environ.get("RANK", "0") == "0":  # under torchrun all ranks hold the same model
        estimator.save(output)
        save_plot(plot, lambda: pytsm.plot.training(estimator))
        say(f"Saved {output}", quiet)


def options(model: Annotated[models.Kind, Argument(show_default=False)]) -> None:
    """List a model's options, for --set."""
    estimator = getattr(pytsm, models.CLASSES[model])()
    typer.echo(f"{inspect.getdoc(estimator)}\n")
    for name, rule in models.rules(model).items():
        default = getattr(estimator, name)
        typer.echo(f"{f'{name}={default}'.removesuffix('()'):<28}{rule.text}")
