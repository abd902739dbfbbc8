"""pytsm cluster and pytsm explain."""

from typing import Annotated

from typer import Argument, BadParameter, Option

import pytsm
from pytsm.cli import models
from pytsm.cli.arguments import Data, Device, ModelFile, Quiet, Series
from pytsm.cli.output import Output, Plot
from pytsm.cli.reading import Reading, only


def cluster(
    model: ModelFile,
    data: Data,
    summary: Annotated[
        bool, Option("--summary", help="Give each cluster's size and outcomes instead.")
    ] = False,
    maps: Annotated[
        bool, Option("--maps", help="Give each cluster's importance by time and variable instead.")
    ] = False,
    device: Device = "cpu",
    quiet: Quiet = False,
    plot: Plot = None,
    *,
    output: Output,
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
    output.check(model, *data, reading.static_file, plot=plot)
    camelot = models.loaded(model, device, quiet, "camelot")
    reading = reading.as_for(camelot)
    X = reading.series(data)
    chances = camelot.predict_cluster_proba(X)
    clusters = chances.argmax(1)
    if maps:
        table = camelot.cluster_maps(X)
    elif summary:
        sizes = np.bincount(clusters, minlength=chances.shape[1])
        table = camelot.cluster_summary().assign(size=sizes, share=sizes / len(X))
    else:
        columns = {f"p_cluster_{number}": column for number, column in enumerate(chances.T)}
        table = reading.row_table(X, {"cluster": clusters} | columns)
    output.write(table, plot, lambda: pytsm.plot.cluster_maps(camelot, X))


def explain(
    model: ModelFile,
    data: Annotated[
        list[str] | None, Argument(help="The series; a grud model needs none.", show_default=False)
    ] = None,
    series: Series = None,
    device: Device = "cpu",
    quiet: Quiet = False,
    plot: Plot = None,
    *,
    output: Output,
    reading: Reading,
) -> None:
    """Show what a classifier attends to.

    hitanet gives each visit's weights, camelot each series' importance by time and variable, and
    grud its learned decay curves. --plot draws those curves, or the first series.

    \b
    pytsm explain h.pytsm claims.csv --series 00123 --plot visits.png
    """
    output.check(model, *data or (), reading.static_file, plot=plot)
    estimator = models.loaded(model, device, quiet, *models.PREDICTORS)
    kind = models.kind_of(estimator)
    if kind == "grud":
        curves = estimator.decay_curves().rename_axis(columns="variable").unstack()
        output.write(curves.reset_index(name="kept"), plot, lambda: pytsm.plot.decay(estimator))
        return
    if not data:
        raise BadParameter(f"a {kind} model explains series; give their file", param_hint="DATA")
    X = only(reading.as_for(estimator).series(data), series)
    draw = pytsm.plot.series_map if kind == "camelot" else pytsm.plot.attention
    output.write(estimator.explain(X), plot, lambda: draw(estimator, X[0]))
