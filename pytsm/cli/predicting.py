"""pytsm predict and pytsm embed."""

from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Context, Option

import pytsm
from pytsm.cli import models
from pytsm.cli.arguments import Data, Device, ModelFile, Quiet, Settings, refuse_given
from pytsm.cli.cutting import Cutting
from pytsm.cli.labelling import Labelling, Positive, Weighting
from pytsm.cli.output import Output, check_targets
from pytsm.cli.reading import Reading
from pytsm.cli.rows import ModelRows, RowSource

if TYPE_CHECKING:
    import numpy as np

    from pytsm.estimators.predictions import Predictions


def predict(
    context: Context,
    model: ModelFile,
    data: Data,
    threshold: Annotated[
        float | None, Option(min=0, max=1, help="Predict the event from this probability on.")
    ] = None,
    positive: Positive = None,
    as_meds: Annotated[
        bool, Option("--as-meds", help="Write the Parquet file that MEDS's evaluators read.")
    ] = False,
    settings: Settings = None,
    device: Device = "cpu",
    quiet: Quiet = False,
    *,
    output: Output,
    labelling: Labelling,
    cutting: Cutting,
    reading: Reading,
) -> None:
    """Predict classes with their probabilities, or numbers.

    With --labels, the predictions are made as of the labels' times, and stand beside the labels.

    \b
    pytsm predict risk.pytsm new.csv -o risks.csv
    pytsm predict risk.pytsm new.csv --at-file appointments.csv
    """
    from pytsm.estimators.predictions import Predictions

    inputs = model, *data, labelling.labels, *cutting.files, *reading.files
    if as_meds:
        refuse_given(context, "--as-meds sets the format and the event", "format", "positive")
        if not (labelling.labels and output.output and output.output.suffix == ".parquet"):
            raise BadParameter("it needs --labels and -o NAME.parquet", param_hint="--as-meds")
        check_targets([output.output], inputs)
    else:
        output.check(*inputs)
    if threshold is None:
        refuse_given(context, "it needs --threshold", "positive")
    if not (labelling.labels or cutting.at_file):
        refuse_given(context, "it needs --labels or --at-file", "label_time")

    estimator = models.loaded(model, device, quiet, *models.PREDICTORS, settings=settings)
    source = RowSource.of(reading, cutting, labelling, estimator)
    rows = source.labelled(data, Weighting()) if labelling.labels else source.unlabelled(data)
    predictions = Predictions.of_model(estimator, rows.X)
    if as_meds:
        _write_meds(output, rows, predictions, 0.5 if threshold is None else threshold)
        return
    columns = _columns(predictions)
    if threshold is not None:
        columns["prediction"] = _at_threshold(predictions, threshold, positive)
    if rows.y is not None:
        columns |= {f"true_{name}": column.array for name, column in rows.y.items()}
    output.write(rows.table(columns))


def _columns(predictions: "Predictions") -> dict[str, "np.ndarray"]:
    from pytsm.tasks.classification import Classes

    task, names, values = predictions.task, predictions.names, predictions.values
    columns = {}
    if isinstance(task, Classes):
        columns["prediction"] = task.classes[values.argmax(1)]
    if predictions.are_probabilities:
        return columns | {f"p_{name}": values[:, at] for at, name in enumerate(names)}
    for at, name in enumerate(names):
        stem = f"prediction_{name}" if len(names) > 1 else "prediction"
        titles = [f"{stem}_q{level:g}" for level in predictions.quantiles] or [stem]
        columns |= dict(zip(titles, values[:, at].T, strict=True))
    return columns


def _at_threshold(
    predictions: "Predictions", threshold: float, positive: str | None
) -> "np.ndarray":
    from pytsm.metrics.classification import positive_place
    from pytsm.tasks.classification import Classes

    task = predictions.task
    if not isinstance(task, Classes) or task.outputs != 2:
        raise BadParameter("it is for a model of two classes", param_hint="--threshold")
    event = task.positive if positive is None else positive_place(positive, task.classes)
    if event is None:
        raise BadParameter("this older model does not know its event", param_hint="--positive")
    is_event = predictions.values[:, event] >= threshold
    return task.classes[[1 - event, event]][is_event.astype(int)]


def _write_meds(
    output: Output, rows: ModelRows, predictions: "Predictions", threshold: float
) -> None:
    import pandas as pd

    from pytsm.tasks.classification import Classes

    assert rows.y is not None and output.output is not None
    if "time" not in rows.lines or not isinstance(predictions.task, Classes):
        raise BadParameter("it is for true or false labels with times", param_hint="--as-meds")
    labels = rows.y.iloc[:, 0].set_axis(pd.MultiIndex.from_frame(rows.lines))
    pytsm.write_meds_predictions(output.output, labels, predictions.values, threshold)


def embed(
    model: ModelFile,
    data: Data,
    settings: Settings = None,
    device: Device = "cpu",
    quiet: Quiet = False,
    *,
    output: Output,
    cutting: Cutting,
    reading: Reading,
) -> None:
    """Give each row's vector, from which a model predicts or a retriever makes its code.

    \b
    pytsm embed risk.pytsm new.csv -o vectors.parquet
    """
    import pandas as pd

    output.check(model, *data, *cutting.files, *reading.files)
    kinds = *models.PREDICTORS, "retriever"
    estimator = models.loaded(model, device, quiet, *kinds, settings=settings)
    rows = RowSource.of(reading, cutting, Labelling(), estimator).unlabelled(data)
    output.write(rows.table(pd.DataFrame(estimator.embed(rows.X)).add_prefix("e")))
