"""pytsm predict and pytsm evaluate."""

from typing import Annotated, Any

from typer import BadParameter, Option

import pytsm
from pytsm.cli import models
from pytsm.cli.arguments import Data, Device, Labels, ModelFile, Quiet, Seed
from pytsm.cli.output import Output, Plot
from pytsm.cli.reading import Reading


def predict(
    model: ModelFile,
    data: Data,
    device: Device = "cpu",
    quiet: Quiet = False,
    *,
    output: Output,
    reading: Reading,
) -> None:
    """Predict each series' class and probabilities.

    \b
    pytsm predict risk.pytsm new.csv -o risks.csv
    """
    output.check(model, *data, reading.static_file)
    estimator = models.loaded(model, device, quiet, *models.PREDICTORS)
    reading = reading.as_for(estimator)
    X = reading.series(data)
    probabilities = estimator.predict_proba(X)
    if estimator.multilabel_:
        columns, names = {}, estimator.label_names_
    else:
        names = estimator.classes_
        columns = {"prediction": names[probabilities.argmax(1)]}
    columns |= {f"p_{name}": column for name, column in zip(names, probabilities.T, strict=True)}
    output.write(reading.row_table(X, columns))


def evaluate(
    model: ModelFile,
    data: Data,
    labels: Labels = None,
    past: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="For a retriever: the series to search, labelled as DATA is."),
    ] = None,
    k: Annotated[int, Option("-k", min=1, help="For a retriever: the hits that count.")] = 10,
    hide: Annotated[float, Option(min=0, max=1, help="For gain: the share to hide.")] = 0.2,
    seed: Seed = 0,
    device: Device = "cpu",
    quiet: Quiet = False,
    plot: Plot = None,
    *,
    output: Output,
    reading: Reading,
) -> None:
    """Score a model on data that it was not fitted on.

    A classifier gets AUROC, AUPRC, accuracy and more, and --plot draws its ROC and calibration
    curves. A retriever gets MAP, precision and recall. gain is scored on values hidden from it,
    beside simple fills.

    \b
    pytsm evaluate risk.pytsm test.csv --labels outcomes.csv --plot curves.png
    """
    import pandas as pd

    output.check(model, *data, *past or (), labels, reading.static_file, plot=plot)
    estimator = models.loaded(model, device, quiet)
    kind, reading = models.kind_of(estimator), reading.as_for(estimator)
    if kind == "gain":
        X, hidden, filled = _refilled(estimator, reading.gappy(data, estimator), hide, seed)
        table = pytsm.missingness.compare(X, hidden, {"gain": filled})
        table = table.rename_axis("method").reset_index()
        output.write(table, plot, lambda: pytsm.plot.imputations(hidden, filled, truth=X))
        return
    if (kind == "retriever") != bool(past):
        raise BadParameter("a retriever needs it, and only a retriever", param_hint="--past")
    if past and plot:
        raise BadParameter('for a retriever, see "pytsm search --plot"', param_hint="--plot")
    y, X = reading.labels(labels, data), reading.series(data)
    if past:
        stored = reading.series(past)
        coded = _coded(estimator, X, y) + _coded(estimator, stored, reading.labels(labels, past))
        scores = pytsm.metrics.retrieval_scores(*coded, k=k)
    else:
        truth, probabilities = estimator.targets_for(X, y), estimator.predict_proba(X)
        scores = pytsm.metrics.classification_scores(truth, probabilities, estimator.classes_)
    if kind == "camelot":
        scores = scores | {f"cluster_{n}": v for n, v in estimator.cluster_scores(X, y).items()}
    table = pd.DataFrame({"metric": list(scores), "value": list(scores.values())})
    output.write(table, plot, lambda: pytsm.plot.performance(estimator, X, y))


def _coded(retriever: Any, X: Any, y: Any) -> tuple[Any, Any]:
    return retriever.encode(X), pytsm.data.match_labels(X, y)


def _refilled(imputer: Any, X: Any, share: float, seed: int) -> tuple[Any, Any, Any]:
    """The columns that ``imputer`` fills: as they are, with a share hidden, and filled again."""
    if isinstance(X, pytsm.Panel):
        hidden = pytsm.missingness.hide(X, share, random_state=seed)
        return X, hidden, imputer.transform(hidden)
    known = getattr(imputer, "feature_names_in_", X.columns)[imputer.columns_.places]
    used = [X.columns[place] for place in pytsm.data.names.positions(known, list(X)) if place >= 0]
    hidden = pytsm.missingness.hide(X[used], share, random_state=seed)
    return X[used], hidden, imputer.transform(X.assign(**hidden))[used]
