"""pytsm cluster and pytsm explain."""

import enum
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Context, Option

import pytsm
from pytsm.cli import models
from pytsm.cli.arguments import Data, Device, ModelFile, Quiet, Series, Settings, refuse_given
from pytsm.cli.cutting import Cutting
from pytsm.cli.labelling import Labelling
from pytsm.cli.output import Output, Plot
from pytsm.cli.reading import Reading, only
from pytsm.cli.rows import RowSource

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from pytsm.data.sequences import Sequences


class MapMethod(enum.StrEnum):
    gradients = "gradients"
    attention = "attention"


class ExplainedPart(enum.StrEnum):
    visit = "visit"
    measurement = "measurement"


Method = Annotated[MapMethod, Option(help="For camelot: what its maps show.")]


def cluster(
    context: Context,
    model: ModelFile,
    data: Data,
    summary: Annotated[
        bool, Option("--summary", help="Give each cluster's size and outcomes instead.")
    ] = False,
    maps: Annotated[
        bool, Option("--maps", help="Give each cluster's importance by time and variable instead.")
    ] = False,
    method: Method = MapMethod.gradients,
    settings: Settings = None,
    device: Device = "cpu",
    quiet: Quiet = False,
    plot: Plot = None,
    *,
    output: Output,
    cutting: Cutting,
    reading: Reading,
) -> None:
    """Sort series into a camelot model's clusters.

    --plot draws each cluster's map.

    \b
    pytsm fit vitals.csv --labels outcomes.csv -m camelot -o clusters.pytsm
    pytsm cluster clusters.pytsm vitals.csv --plot maps.png
    """
    import numpy as np

    if summary and maps:
        raise BadParameter("give --summary or --maps, not both")
    if not (maps or plot):
        refuse_given(context, "it needs --maps or --plot", "method")
    output.check(model, *data, *cutting.files, *reading.files, plot=plot)
    camelot = models.loaded(model, device, quiet, "camelot", settings=settings)
    rows = RowSource.of(reading, cutting, Labelling(), camelot).unlabelled(data)
    X = rows.X
    chances = camelot.predict_cluster_proba(X)
    clusters = chances.argmax(1)
    if maps:
        table = camelot.cluster_maps(X, method.value)
    elif summary:
        sizes = np.bincount(clusters, minlength=chances.shape[1])
        table = camelot.cluster_summary().assign(size=sizes, share=sizes / len(X))
    else:
        columns = {f"p_cluster_{number}": column for number, column in enumerate(chances.T)}
        table = rows.table({"cluster": clusters} | columns)
    output.write(table, plot, lambda: pytsm.plot.cluster_maps(camelot, X, method.value))


def explain(
    context: Context,
    model: ModelFile,
    data: Annotated[
        list[str] | None, Argument(help="The series to explain.", show_default=False)
    ] = None,
    series: Series = None,
    target: Annotated[
        str | None, Option(metavar="NAME", help="The class, label or target to explain.")
    ] = None,
    by: Annotated[ExplainedPart, Option(help="For hitanet: what a line is.")] = ExplainedPart.visit,
    method: Method = MapMethod.gradients,
    gap: Annotated[
        list[float] | None, Option(help="Without DATA: give the decay after this long. Repeatable.")
    ] = None,
    settings: Settings = None,
    device: Device = "cpu",
    quiet: Quiet = False,
    plot: Plot = None,
    *,
    output: Output,
    cutting: Cutting,
    reading: Reading,
) -> None:
    """Show which measurements raised or lowered each prediction.

    --plot draws the first series' last prediction. Without DATA, this gives the decay curves that
    a GRU-D model has learned.

    \b
    pytsm explain risk.pytsm new.csv --series 00123 --plot why.png
    """
    output.check(model, *(data or ()), *cutting.files, *reading.files, plot=plot)
    estimator = models.loaded(model, device, quiet, *models.PREDICTORS, settings=settings)
    kind = models.kind_of(estimator)
    if not data:
        if not hasattr(estimator, "decay_curves"):
            raise BadParameter(
                f"a {kind} model explains series; give their file", param_hint="DATA"
            )
        unused = "series", "target", "by", "method", Cutting, Reading
        refuse_given(context, "it needs DATA, the file of the series to explain", *unused)
        curves = estimator.decay_curves(gap or None).rename_axis(columns="variable").unstack()
        output.write(curves.reset_index(name="kept"), plot, lambda: pytsm.plot.decay(estimator))
        return

    refuse_given(context, "decay curves need no DATA", "gap")
    options: dict[str, Any] = {} if target is None else {"target": target}
    if kind == "camelot":
        options["method"] = method.value
    elif kind == "hitanet":
        options["by"] = by.value
    unused_names = [name for name in ("by", "method") if name not in options]
    refuse_given(context, f"a {kind} model does not take it", *unused_names)
    source = RowSource.of(reading, cutting, Labelling(), estimator)
    X = only(source.unlabelled(data).X, series)
    table = _with_prediction_times(estimator.explain(X, **options), X)

    def draw() -> "Figure":
        row = X[X.groups == X.groups[0]][-1]
        if kind == "camelot":
            return pytsm.plot.series_map(estimator, row, **options)
        if options.get("by") == "visit":
            return pytsm.plot.attention(estimator, row)
        return pytsm.plot.explanation(estimator, row, target=target)

    output.write(table, plot, draw)


def _with_prediction_times(table: "pd.DataFrame", X: "Sequences") -> "pd.DataFrame":
    """Where a series has several rows, says which of them each line explains."""
    if not X.whole:
        times = X.spans()["end" if X.prediction_times is None else "time"]
        table.insert(2, "prediction_time", times.array.take(table["row"].to_numpy()))
    return table
