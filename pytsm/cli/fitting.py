"""pytsm fit and pytsm options."""

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Context, Option, echo

import pytsm
from pytsm.cli import models
from pytsm.cli.arguments import Data, Device, Quiet, Seed, Settings, file_and_options, refuse_given
from pytsm.cli.cutting import Cutting
from pytsm.cli.labelling import Labelling, Weighting
from pytsm.cli.output import Plot, check_targets, save_plot, say
from pytsm.cli.reading import Reading
from pytsm.cli.rows import RowSource


def fit(
    context: Context,
    data: Data,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The model to write.")],
    model: Annotated[
        models.Kind, Option("--model", "-m", help="What to fit.")
    ] = models.Kind.classifier,
    settings: Settings = None,
    validation: Annotated[
        str | None,
        Option(metavar="FILE", help='Series on which to stop early: "meds --split tuning".'),
    ] = None,
    validation_labels: Annotated[
        Path | None, Option(metavar="FILE", help="Their labels, if not where DATA's are.")
    ] = None,
    warm_start: Annotated[
        Path | None, Option(metavar="MODEL", help="Go on from this fitted model.")
    ] = None,
    seed: Seed = 0,
    device: Device = "cpu",
    plot: Plot = None,
    quiet: Quiet = False,
    *,
    labelling: Labelling,
    weighting: Weighting,
    cutting: Cutting,
    reading: Reading,
) -> None:
    """Fit a model and save it.

    classifier predicts classes and regressor predicts numbers. grud, hitanet and camelot are the
    classifiers of those papers, gain fills gaps, and retriever learns codes for search. The model
    remembers how the data was read, so later commands need not repeat that. --plot draws the
    training curves.

    \b
    pytsm fit vitals.csv --labels outcomes.csv -o risk.pytsm
    pytsm fit vitals.csv --label sepsis --each-step -o hourly.pytsm
    pytsm fit vitals.csv --labels stays.csv -m regressor --set quantiles=0.1,0.5,0.9 -o days.pytsm
    pytsm fit 'sensors/*.parquet' --window 6h --stride 1h -m retriever -o codes.pytsm
    """
    held_file, held_options = file_and_options(validation or "")
    inputs = [*data, held_file, labelling.labels, validation_labels, *cutting.files]
    check_targets([output], [*inputs, *weighting.columns, *reading.files], plot)
    if model not in models.PREDICTORS:
        unused = Weighting, Cutting, "label_time", "validation", "validation_labels", "warm_start"
        refuse_given(context, f"--model {model} does not take it", *unused)
    if model == "gain":
        refuse_given(context, "gain takes no labels", "labels")
    if validation:
        _check_validation(context, settings, cutting)
    else:
        refuse_given(context, "it needs --validation", "validation_labels")

    if warm_start:
        kinds = [model] if "model" in context.meta["given"] else []
        estimator = models.warm(warm_start, settings, seed, device, quiet, *kinds)
    else:
        estimator = models.made(model, settings, seed, device, quiet)
    source = RowSource.of(reading, cutting, labelling, estimator if warm_start else None)
    if model == "gain":
        X = reading.gappy(data, estimator)
        say(f"Read {len(X):,} rows", quiet)
        estimator.fit(X).reading_ = reading.remembered()
    elif model == "retriever":
        labelled = labelling.labels or reading.label
        rows = source.labelled(data, weighting) if labelled else source.unlabelled(data)
        say(f"Read {rows.X!r}", quiet)
        estimator.fit(rows.X, rows.y).reading_ = source.reading.remembered()
    else:
        rows = source.labelled(data, weighting, estimator.allow_label_input)
        say(f"Read {rows.X!r}", quiet)
        held = None
        if validation:
            own = replace(source.labelling, labels=validation_labels or labelling.labels)
            others = source.of_other_data(held_options, own)
            held_rows = others.labelled([held_file], weighting, estimator.allow_label_input)
            held = held_rows.X, held_rows.y, held_rows.weights
        estimator.fit(rows.X, rows.y, rows.groups, rows.weights, held)
        source.remember_in(estimator, rows)

    if models.is_first_process():  # under torchrun all processes hold the same model
        estimator.set_params(verbose=None, **({"warm_start": False} if warm_start else {}))
        estimator.save(output)
        save_plot(plot, lambda: pytsm.plot.training(estimator))
        say(f"Saved {output}", quiet)


def _check_validation(context: Context, settings: list[str] | None, cutting: Cutting) -> None:
    reason = "with --validation, no part of DATA is held out"
    refuse_given(context, reason, "groups")
    if "validation_fraction" in models.texts_in(settings):
        raise BadParameter(reason, param_hint="--set validation_fraction")
    if cutting.join_how == "outer":
        raise BadParameter("DATA would gain the series of --validation", param_hint="--join-how")


def options(model: Annotated[models.Kind, Argument(show_default=False)]) -> None:
    """List a model's options, for --set."""
    estimator = getattr(pytsm, models.CLASSES[model])()
    echo(f"{inspect.getdoc(estimator)}\n")
    for name, rule in models.rules(model).items():
        default = getattr(estimator, name)
        echo(f"{f'{name}={default}'.removesuffix('()'):<28}{rule.text}")
