"""pytsm evaluate."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Context, Option

import pytsm
from pytsm.cli import models
from pytsm.cli.arguments import Device, Quiet, Seed, Settings, refuse_given
from pytsm.cli.cutting import Cutting
from pytsm.cli.labelling import Labelling, Positive, Weighting
from pytsm.cli.output import Output, Plot
from pytsm.cli.reading import Reading
from pytsm.cli.rows import ModelRows, RowSource

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from pytsm.estimators.predictions import Models

Scored = tuple["pd.DataFrame", Callable[[], "Figure"]]  # a table, and what draws its picture


@dataclass
class Scoring:
    positive: Positive = None
    bootstrap: Annotated[int, Option(min=0, help="Resamples of the series, for intervals.")] = 1000
    confidence: Annotated[float, Option(help="The share that an interval holds.")] = 0.95

    def table(
        self, named: "Models", rows: ModelRows, seed: int, folds: int | None = None
    ) -> "pd.DataFrame":
        return pytsm.evaluate(
            named,
            rows.X,
            rows.y,
            rows.groups,
            rows.weights,
            positive=self.positive,
            folds=folds,
            n_bootstrap=self.bootstrap,
            confidence=self.confidence,
            random_state=seed,
        )


def evaluate(
    context: Context,
    files: Annotated[
        list[str],
        Argument(metavar="MODEL... DATA...", help="Models, and then data.", show_default=False),
    ],
    past: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="For a retriever: the series to search, labelled as DATA is."),
    ] = None,
    k: Annotated[int, Option("-k", min=1, help="For a retriever: the hits that count.")] = 10,
    hide: Annotated[float, Option(min=0, max=1, help="For gain: the share to hide.")] = 0.2,
    settings: Settings = None,
    seed: Seed = 0,
    device: Device = "cpu",
    quiet: Quiet = False,
    plot: Plot = None,
    *,
    output: Output,
    scoring: Scoring,
    labelling: Labelling,
    weighting: Weighting,
    cutting: Cutting,
    reading: Reading,
) -> None:
    """Score models on data that they were not fitted on.

    Classifiers and regressors get their usual scores with bootstrap intervals, and each further
    model is compared with the first. A retriever gets MAP, precision and recall. gain is scored on
    values hidden from it, beside simple fills.

    \b
    pytsm evaluate risk.pytsm test.csv --labels outcomes.csv --plot curves.png
    pytsm evaluate risk.pytsm older.pytsm test.csv --labels outcomes.csv
    """
    names = [files[0], *takewhile(models.is_model_file, files[1:])]
    if not (data := files[len(names) :]):
        raise BadParameter("give the data after the models", param_hint="DATA")
    others = *(past or ()), labelling.labels, *weighting.columns, *cutting.files
    output.check(*files, *others, *reading.files, plot=plot)
    kinds = models.PREDICTORS if len(names) > 1 else ()
    named = {n: models.loaded(Path(n), device, quiet, *kinds, settings=settings) for n in names}
    first = named[names[0]]
    kind = models.kind_of(first)
    reason = f"a {kind} model is scored without it"
    if kind == "gain":
        refuse_given(context, reason, "past", "k", Scoring, Labelling, Weighting, Cutting)
        X = reading.as_for(first).gappy(data, first)
        table, draw = _score_imputer(first, X, hide, seed)
        output.write(table, plot, draw)
    elif kind == "retriever":
        refuse_given(context, reason, "hide", "seed", "plot", Scoring, Weighting, Cutting)
        if not past:
            raise BadParameter("a retriever needs the series to search", param_hint="--past")
        source = RowSource.of(reading, cutting, labelling, first)
        output.write(_score_retriever(first, source, data, past, k))
    else:
        refuse_given(context, reason, "past", "k", "hide")
        sources = [RowSource.of(reading, cutting, labelling, model) for model in named.values()]
        rows = _rows_of_each(sources, data, weighting)
        table, draw = _score_predictors(named, rows, scoring, seed)
        output.write(table, plot, draw)


def _rows_of_each(
    sources: list[RowSource], data: list[str], weighting: Weighting
) -> list[ModelRows]:
    """Each model's rows. Models that read the data alike share one reading of it."""
    firsts = [sources.index(source) for source in sources]
    rows = {first: sources[first].labelled(data, weighting) for first in sorted(set(firsts))}
    return [rows[first] for first in firsts]


def _score_predictors(
    named: dict[str, Any], rows_of_each: list[ModelRows], scoring: Scoring, seed: int
) -> Scored:
    import pandas as pd

    from pytsm.estimators.predictions import Predictions

    rows, predictions, clusters = rows_of_each[0], {}, []
    assert rows.y is not None
    for (name, model), own in zip(named.items(), rows_of_each, strict=True):
        if not (own.lines.equals(rows.lines) and rows.y.equals(own.y)):
            raise ValueError(
                f"{name} predicts other rows or labels than the first model; evaluate it alone, "
                "or choose the same for all with --label and --at"
            )
        predictions[name] = Predictions.of_model(model, own.X)
        if models.kind_of(model) == "camelot":
            scores = {f"cluster_{n}": v for n, v in model.cluster_scores(own.X, own.y).items()}
            clusters.append(_lines(scores).assign(model=name))
    table = pd.concat([scoring.table(predictions, rows, seed), *clusters], ignore_index=True)
    return table, lambda: pytsm.plot.performance(
        predictions, rows.X, rows.y, rows.weights, positive=scoring.positive
    )


def _score_retriever(
    retriever: Any, source: RowSource, data: list[str], past: list[str], k: int
) -> "pd.DataFrame":
    coded = []
    for files in (data, past):
        rows = source.labelled(files, Weighting())
        coded += [retriever.encode(rows.X), pytsm.data.match_labels(rows.X, rows.y)]
    return _lines(pytsm.metrics.retrieval_scores(*coded, k=k))


def _lines(scores: dict[str, float]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame({"metric": list(scores), "value": list(scores.values())})


def _score_imputer(imputer: Any, X: Any, share: float, seed: int) -> Scored:
    """Hides a share of the values that ``imputer`` fills, and compares its fills with them."""
    if isinstance(X, pytsm.Panel):
        truth, hidden = X, pytsm.missingness.hide(X, share, random_state=seed)
        filled = imputer.transform(hidden)
    else:
        known = getattr(imputer, "feature_names_in_", X.columns)[imputer.columns_.places]
        used = [X.columns[at] for at in pytsm.data.names.positions(known, list(X)) if at >= 0]
        truth, hidden = X[used], pytsm.missingness.hide(X[used], share, random_state=seed)
        filled = imputer.transform(X.assign(**hidden))[used]
    table = pytsm.missingness.compare(truth, hidden, {"gain": filled})
    table = table.rename_axis("method").reset_index()
    return table, lambda: pytsm.plot.imputations(hidden, filled, truth=truth)
