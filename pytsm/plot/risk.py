"""How training went, and how good a classifier's probabilities are."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pytsm.metrics.classification import indicators, scored_columns
from pytsm.plot import style

__all__ = ["performance", "training"]


def training(model: Any, ax: Axes | None = None) -> Figure:
    """The losses of each epoch, for each member or stage of any fitted estimator."""
    model._check_fitted()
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


def performance(model: Any, X: Any, y: Any) -> Figure:
    """A classifier's ROC and calibration curves, for up to seven of the commonest classes."""
    from sklearn.calibration import calibration_curve
    from sklearn.metrics import auc, roc_curve

    truth, chances = indicators(model.targets_for(X, y), model.classes_), model.predict_proba(X)
    labels = model.label_names_ if model.multilabel_ else model.classes_
    columns = scored_columns(truth, model.multilabel_)
    columns = np.sort(columns[np.argsort(-truth[:, columns].sum(0))[: len(style.COLORS)]])
    figure, ((roc, calibration),) = style.grid(1, 2, (8.4, 4.2))
    lines, texts = [], []
    for column in columns:
        pair = truth[:, column], chances[:, column]
        false, true, _ = roc_curve(*pair)
        lines += roc.plot(false, true)
        texts.append(f"{style.text(labels[column])}: AUROC {auc(false, true):.3f}")
        observed, predicted = calibration_curve(*pair, n_bins=10, strategy="quantile")
        calibration.plot(predicted, observed, "o-", markersize=4)
    for ax in (roc, calibration):
        ax.plot([0, 1], [0, 1], ":", color=style.GREY)
    roc.legend(lines, texts, frameon=False, loc="lower right")
    roc.set(xlabel="False positive rate", ylabel="True positive rate", title="Ranking")
    calibration.set(xlabel="Predicted probability", ylabel="Observed rate", title="Calibration")
    return figure
