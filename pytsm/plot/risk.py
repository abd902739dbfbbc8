"""How training went, and how good a model's predictions are."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pytsm.data.aliases import PerRow, SeriesData
from pytsm.plot import style

if TYPE_CHECKING:
    from pytsm.estimators.base import Estimator
    from pytsm.estimators.predictions import Models

__all__ = ["performance", "training"]

_MOST_POINTS = 2000  # in a scatter plot


def training(model: "Estimator", ax: Axes | None = None) -> Figure:
    """Draws the losses of each epoch, for each member or stage of a model.

    Args:
        model: Any fitted estimator.
        ax: Where to draw; by default in a new figure.

    Returns:
        The figure.

    Example:
        >>> pytsm.plot.training(model).savefig("losses.png")
    """
    model.check_fitted()
    histories = model.history_ if isinstance(model.history_, list) else [model.history_]
    figure, ax = style.axes(ax)
    lines = {}
    for history in histories:
        epochs = np.arange(1, len(history.training_loss) + 1)
        (lines["Training"],) = ax.plot(epochs, history.training_loss, ".-", color=style.BLUE, ms=3)
        if losses := history.validation_loss:
            best = history.best_epoch
            (lines["Validation"],) = ax.plot(epochs, losses, color=style.RED)
            (lines["Kept"],) = ax.plot(best + 1, losses[best], "o", color=style.RED)
    ax.legend(lines.values(), lines.keys(), frameon=False)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Epoch", ylabel="Loss", title=f"Training of {type(model).__name__}")
    return figure


class _Curve(NamedTuple):
    """One model's predictions of one class, label or target, where the truth is known."""

    name: str
    truth: np.ndarray
    predicted: np.ndarray
    weights: np.ndarray


def performance(
    model: "Models",
    X: SeriesData,
    y: PerRow,
    sample_weight: PerRow | None = None,
    *,
    positive: object = None,
) -> Figure:
    """Draws a classifier's ROC and calibration curves, or a regressor's predictions and the truth.

    Args:
        model: A fitted model, or several as ``pytsm.evaluate`` takes them.
        X: Rows that the models were not fitted on.
        y: Their labels.
        sample_weight: How much each row counts in the curves.
        positive: The class to draw, as in ``pytsm.evaluate``. Among more than two classes or
            labels, the seven commonest are drawn by default.

    Returns:
        The figure.

    Example:
        >>> pytsm.plot.performance(model, new, died).savefig("curves.png")
    """
    from pytsm.estimators.labelled import known_labels, row_weights
    from pytsm.estimators.predictions import named_models, predictions_by_name, shared_positive
    from pytsm.metrics.regression import central_place

    labels, weights = known_labels(X, y), row_weights(X, sample_weight)
    weights = np.ones(len(labels)) if weights is None else weights
    predictions = predictions_by_name(named_models(model), X, labels, positive)
    positive = shared_positive(predictions, labels, positive)
    curves = []
    for name, each in predictions.items():
        truth, place = each.truth(labels), each.positive(labels, positive)
        values, columns = each.values, np.arange(truth.shape[1])
        if each.are_probabilities:
            columns = _commonest(truth, columns if place is None else np.array([place]))
        else:
            values = values[..., central_place(each.quantiles)]
        for column in columns:
            known = ~np.isnan(truth[:, column])
            title = f"{name}, {each.names[column]}" if len(predictions) > 1 else each.names[column]
            cells = known, column
            curves.append(_Curve(style.text(title), truth[cells], values[cells], weights[known]))
    are_probabilities = all(each.are_probabilities for each in predictions.values())
    return _roc_and_calibration(curves) if are_probabilities else _against_truth(curves)


def _commonest(truth: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Of the ``columns`` that have both outcomes, as many as there are colours."""
    present, absent = ((truth[:, columns] == outcome).sum(0) for outcome in (1, 0))
    order = np.argsort(-present, kind="stable")
    order = order[(present * absent)[order] > 0]
    return np.sort(columns[order[: len(style.COLORS)]])


def _roc_and_calibration(curves: list[_Curve]) -> Figure:
    from sklearn.metrics import auc, roc_curve

    figure, ((roc, calibration),) = style.grid(1, 2, (8.4, 4.2))
    lines, texts, highest = [], [], 0.01
    for name, truth, chances, weights in curves:
        false, true, _ = roc_curve(truth, chances, sample_weight=weights)
        lines += roc.plot(false, true)
        texts.append(f"{name}: AUROC {auc(false, true):.3f}")
        tenths = np.searchsorted(np.quantile(chances, np.arange(1, 10) / 10), chances)
        totals = np.bincount(tenths, weights)
        rates = [np.bincount(tenths, weights * part)[totals > 0] for part in (chances, truth)]
        points = np.array(rates) / totals[totals > 0]
        calibration.plot(*points, "o-", markersize=4)
        highest = max(highest, points.max())
    roc.plot([0, 1], [0, 1], ":", color=style.GREY)
    calibration.plot([0, highest], [0, highest], ":", color=style.GREY)
    roc.legend(lines, texts, frameon=False, loc="lower right", fontsize=9)
    roc.set(xlabel="False positive rate", ylabel="True positive rate", title="Ranking")
    calibration.set(xlabel="Predicted probability", ylabel="Observed rate", title="Calibration")
    return figure


def _against_truth(curves: list[_Curve]) -> Figure:
    columns = min(len(curves), 3)
    rows = -(-len(curves) // columns)
    figure, panes = style.grid(rows, columns, (4.2 * columns, 4.2 * rows))
    for ax, (name, truth, predicted, weights) in zip(panes.flat, curves, strict=False):
        shown = np.random.default_rng(0).permutation(len(truth))[:_MOST_POINTS]
        ax.plot(predicted[shown], truth[shown], ".", markersize=4, alpha=0.5)
        if len(truth):
            ends = [predicted.min(), predicted.max()]
            ax.plot(ends, ends, ":", color="black")
            name += f": MAE {np.average(np.abs(truth - predicted), weights=weights):.3g}"
        ax.set(xlabel="Predicted", ylabel="True", title=name)
    for ax in panes.flat[len(curves) :]:
        ax.set_visible(False)
    return figure
