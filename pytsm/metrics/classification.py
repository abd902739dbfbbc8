"""The usual scores of predicted probabilities, in one call."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pytsm.data import names
from pytsm.metrics.bootstrap import ALL, GroupedRows, Scorer, scores_of

# These judge one class or label against the rest.
_OUTCOME_METRICS = ("auroc", "auprc", "f1", "precision", "recall")

_OutcomeScorer = Callable[[np.ndarray], dict[str, np.ndarray]]


class ClassificationScores(dict[str, float]):
    """Scores by name. ``positive`` is the class that they are of, or None for means."""

    positive: object = None

    def __repr__(self) -> str:
        named = "" if self.positive is None else f" for the positive class {self.positive!r}"
        return super().__repr__() + named


def indicators(y: ArrayLike, classes: ArrayLike) -> np.ndarray:
    """bool [N, classes]: which class each row has."""
    y, known = np.asarray(y), pd.Index(classes, dtype=object)
    places = known.get_indexer(pd.Index(y, dtype=object))
    if np.any(places < 0):
        raise ValueError(
            f"y has the classes {names.preview(pd.unique(y[places < 0]))}, "
            f"and the model knows {names.preview(known)}"
        )
    return places[:, None] == np.arange(len(known))


def default_positive(classes: np.ndarray, counts: np.ndarray) -> int:
    """The place of the event among two classes: the rarer of two texts, or else the second."""
    are_text = all(isinstance(name, str) for name in classes)
    return 0 if are_text and len(classes) == 2 and counts[0] < counts[1] else 1


def positive_place(positive: object, classes: np.ndarray) -> int:
    """A class is named by its value, or by its text as on the command line."""
    values = classes.tolist()
    if positive in values:
        return values.index(positive)
    spellings, given = [names.fold(value) for value in values], names.fold(positive)
    # A file's true and false may have been read as numbers, and its 1 as 1.0.
    for text in (given, {"true": "1", "false": "0"}.get(given), f"{given}.0"):
        if text in spellings:
            return spellings.index(text)
    raise ValueError(f"positive={positive!r} is not among the classes {names.preview(values)}")


def classification_scores(
    y: ArrayLike, probabilities: ArrayLike, classes: ArrayLike, positive: object = None
) -> ClassificationScores:
    """Scores predicted probabilities against the true classes or labels.

    Args:
        y: Each row's class [N], or 0 and 1 for several labels [N, labels] with NaN where unknown.
        probabilities: [N, classes] or [N, labels].
        classes: What the columns of ``probabilities`` stand for. Several labels do not need it.
        positive: The class that the first five scores are of. Of two classes it is by default the
            second, or the rarer one if they are text. Otherwise those scores are means over the
            classes or labels that ``y`` both has and lacks.

    Returns:
        A dictionary of ``auroc``, ``auprc``, ``f1``, ``precision``, ``recall``, ``accuracy``,
        ``log_loss`` and ``brier``. Its attribute ``positive`` names the positive class.

    Example:
        >>> classification_scores(y, model.predict_proba(new), model.classes_)["auroc"]
    """
    y, chances, classes = np.asarray(y), np.asarray(probabilities, float), np.asarray(classes)
    rows, scores = GroupedRows.of(np.arange(len(y))), ClassificationScores()
    if y.ndim == 2:
        refuse_positive(positive)
        scorer = label_scorer(y.astype(float), chances, list(map(str, range(y.shape[1]))), rows)
    else:
        truth, place = indicators(y, classes), None
        if positive is not None:
            place = positive_place(positive, classes)
        elif len(classes) == 2:
            place = default_positive(classes, truth.sum(0))
        scorer = class_scorer(truth, chances, classes, place, rows)
        scores.positive = None if place is None else classes.tolist()[place]
    # A score of all labels comes after those of each label, and so takes their place.
    scores.update({metric: value for (metric, _), value in scores_of(scorer, rows).items()})
    return scores


def refuse_positive(positive: object) -> None:
    if positive is not None:
        raise ValueError(f"positive={positive!r} is only for one column of classes; leave it out")


def class_scorer(
    truth: np.ndarray,
    chances: np.ndarray,
    classes: np.ndarray,
    positive: int | None,
    rows: GroupedRows,
) -> Scorer:
    """Scores ``chances`` [N, classes]. ``truth`` is as :func:`indicators` gives it."""
    _check_chances(chances, truth.shape)
    binary = len(classes) == 2
    guess = chances.argmax(1)[:, None] == np.arange(len(classes))
    columns = range(len(classes)) if positive is None else [positive]
    outcomes = [_outcome_scorer(truth[:, c], chances[:, c], guess[:, c], rows) for c in columns]
    overall = rows.means(
        accuracy=guess[truth],
        log_loss=_surprise(chances[truth]),
        brier=np.square(chances - truth).sum(1) / (2 if binary else 1),  # as scikit-learn's
    )
    target = ALL if positive is None else str(classes[positive])

    def score(counts: np.ndarray) -> dict[tuple[str, str], np.ndarray]:
        means = _defined_means([outcome(counts) for outcome in outcomes])
        scores = {(metric, target): values for metric, values in means.items()}
        return scores | {(m, target if binary else ALL): v for m, v in overall(counts).items()}

    return score


def label_scorer(
    truth: np.ndarray, chances: np.ndarray, labels: Sequence[str], rows: GroupedRows
) -> Scorer:
    """Scores each label of ``truth`` [N, labels] where it is known, and then all together."""
    _check_chances(chances, truth.shape)
    known, has, guess = ~np.isnan(truth), truth == 1, chances > 0.5
    surprises, errors = _surprise(np.where(has, chances, 1 - chances)), np.square(chances - has)
    outcomes, losses = [], []
    for column, chosen in enumerate(known.T):
        cells, own = (chosen, column), rows.where(chosen)
        outcomes.append(_outcome_scorer(has[cells], chances[cells], guess[cells], own))
        losses.append(own.means(log_loss=surprises[cells], brier=errors[cells]))
    judged = known.any(1)
    accuracy = rows.where(judged).means(accuracy=((guess == has) | ~known).all(1)[judged])

    def score(counts: np.ndarray) -> dict[tuple[str, str], np.ndarray]:
        each = [a(counts) | b(counts) for a, b in zip(outcomes, losses, strict=True)]
        overall = _defined_means(each) | accuracy(counts)
        named = zip([*labels, ALL], [*each, overall], strict=True)
        return {(m, label): v for label, scores in named for m, v in scores.items()}

    return score


def _check_chances(chances: np.ndarray, shape: tuple[int, ...]) -> None:
    if chances.shape != shape:
        raise ValueError(f"the probabilities must have shape {shape}, not {chances.shape}")
    if not np.all((chances >= 0) & (chances <= 1 + 1e-6)):
        raise ValueError("probabilities must lie between 0 and 1")


def _surprise(chances: np.ndarray) -> np.ndarray:
    return -np.log(chances.clip(np.finfo(float).eps))


def _defined_means(parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Each score's mean over the parts in which it is not NaN."""
    stacked = {metric: np.stack([part[metric] for part in parts]) for metric in parts[0]}
    return {m: np.nansum(values, 0) / (~np.isnan(values)).sum(0) for m, values in stacked.items()}


def _outcome_scorer(
    truth: np.ndarray, chances: np.ndarray, guess: np.ndarray, rows: GroupedRows
) -> _OutcomeScorer:
    """Scores one outcome. The scores are NaN where all rows have it, or none."""
    shares = rows.means(true=truth, guessed=guess, found=truth & guess)
    ranking = _ranking_scorer(truth, chances, rows)

    def score(counts: np.ndarray) -> dict[str, np.ndarray]:
        true, guessed, found = shares(counts).values()
        auroc, auprc = ranking(counts)
        precision = np.where(guessed > 0, found / guessed, 0)
        values = auroc, auprc, 2 * found / (true + guessed), precision, found / true
        pairs = zip(_OUTCOME_METRICS, values, strict=True)
        return {metric: np.where(np.isnan(auroc), np.nan, value) for metric, value in pairs}

    return score


def _ranking_scorer(
    truth: np.ndarray, chances: np.ndarray, rows: GroupedRows
) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """AUROC and average precision. Only the positive rows' chances are needed as thresholds."""
    thresholds = np.unique(-chances[truth])  # negated, so that the likeliest come first
    # A row's bin is the first threshold that flags it; the last bin holds rows that none flags.
    bins, size = np.searchsorted(thresholds, -chances), len(thresholds) + 1
    tied = ~truth & (np.append(thresholds, np.nan)[bins] == -chances)
    tied_bins, places = np.unique(bins[tied], return_inverse=True)
    positives, negatives = (rows.where(s).histogram(bins[s], size) for s in (truth, ~truth))
    ties = rows.where(tied).histogram(places, len(tied_bins))

    def score(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        hits = positives @ counts  # [bins, resamples]
        found, false = hits.cumsum(0), (negatives @ counts).cumsum(0)
        misordered = np.einsum("bs,bs->s", hits, false)
        misordered -= np.einsum("bs,bs->s", hits[tied_bins], ties @ counts) / 2
        auroc = 1 - misordered / (found[-1] * false[-1])
        precision = found / (found + false).clip(np.finfo(float).tiny)
        return auroc, np.einsum("bs,bs->s", hits, precision) / found[-1]

    return score
