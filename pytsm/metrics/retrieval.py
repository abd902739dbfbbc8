"""Retrieval scores that are fair to ties.

Hamming distances tie heavily. Each score is its exact mean over every order of the tied items
(McSherry and Najork, 2008), so it does not depend on the order of the history. ``distances`` and
``relevant`` are [queries, history]. A query with nothing relevant has no average precision and no
recall, and is left out of those means.
"""

from collections.abc import Iterator
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import digamma
from scipy.stats import rankdata

_CELLS = 1 << 20  # of the distance matrix, scored at a time


def _pieces(queries: int, history: int) -> Iterator[slice]:
    if not queries or not history:
        raise ValueError(f"nothing to score: {queries} queries and {history} items of history")
    step = max(1, _CELLS // history)
    return (slice(start, start + step) for start in range(0, queries, step))


def _scores(levels: NDArray, relevant: NDArray, k: int) -> NDArray:
    """Average precision, precision and recall [3,Q] from small whole distances [Q,N]."""
    if not isinstance(k, Integral) or k < 1:
        raise ValueError(f"k must be a whole number of at least 1, not {k!r}")
    width = int(levels.max()) + 1
    cells = 2 * (levels + width * np.arange(len(levels))[:, None]) + relevant
    counts = np.bincount(cells.ravel(), minlength=2 * width * len(levels)).reshape(-1, width, 2)
    tied, good = counts.sum(2), counts[..., 1]  # [Q, width]: the items at each distance
    ahead, good_ahead = tied.cumsum(1) - tied, good.cumsum(1) - good
    share = good / np.maximum(tied, 1)

    # Place j of a tie is relevant with probability `share`, and then has an expected precision of
    # (good_ahead + 1 + (j - 1) * slope) / (ahead + j). The sum over j is a harmonic number.
    slope = (good - 1) / np.maximum(tied - 1, 1)
    harmonic = digamma(ahead + tied + 1) - digamma(ahead + 1)
    precisions = share * (tied * slope + (good_ahead + 1 - slope * (ahead + 1)) * harmonic)
    found = (share * np.clip(k - ahead, 0, tied)).sum(1)
    wanted = np.where(good.any(1), good.sum(1), np.nan)
    return np.stack([precisions.sum(1) / wanted, found / min(k, levels.shape[1]), found / wanted])


def _mean(scores: NDArray) -> float:
    if np.isnan(scores).all():
        raise ValueError("no query has a relevant item in the history; check the labels")
    return float(np.nanmean(scores))


def _matrix_scores(distances: ArrayLike, relevant: ArrayLike, k: int) -> NDArray:
    distances, relevant = np.asarray(distances), np.asarray(relevant, dtype=bool)
    if distances.ndim != 2 or distances.shape != relevant.shape:
        raise ValueError(
            "distances and relevant must both be [queries, history], not "
            f"{list(distances.shape)} and {list(relevant.shape)}"
        )
    if np.isnan(distances).any():
        raise ValueError("distances holds NaN; use inf for an item that should come last")
    return np.hstack(
        [
            _scores(rankdata(distances[rows], "dense", axis=1).astype(int), relevant[rows], k)
            for rows in _pieces(*distances.shape)
        ]
    )


def mean_average_precision(distances: ArrayLike, relevant: ArrayLike) -> float:
    """Averages the precision at each relevant item, over those items and then over queries.

    Args:
        distances: [queries, history], from each query to each item.
        relevant: [queries, history], true where the item is a right answer to the query.

    Returns:
        A number from 0 to 1, where higher is better.

    Example:
        >>> mean_average_precision(distances, query_labels[:, None] == history_labels)
    """
    return _mean(_matrix_scores(distances, relevant, 1)[0])


def precision_at_k(distances: ArrayLike, relevant: ArrayLike, k: int) -> float:
    """Gives the share of the ``k`` nearest items that are relevant.

    Args:
        distances: [queries, history], from each query to each item.
        relevant: [queries, history], true where the item is a right answer to the query.
        k: How many of the nearest items count.

    Returns:
        A number from 0 to 1, where higher is better.

    Example:
        >>> precision_at_k(distances, query_labels[:, None] == history_labels, k=10)
    """
    return _mean(_matrix_scores(distances, relevant, k)[1])


def recall_at_k(distances: ArrayLike, relevant: ArrayLike, k: int) -> float:
    """Gives the share of the relevant items that are among the ``k`` nearest.

    Args:
        distances: [queries, history], from each query to each item.
        relevant: [queries, history], true where the item is a right answer to the query.
        k: How many of the nearest items count.

    Returns:
        A number from 0 to 1, where higher is better.

    Example:
        >>> recall_at_k(distances, query_labels[:, None] == history_labels, k=10)
    """
    return _mean(_matrix_scores(distances, relevant, k)[2])


def hamming_distances(queries: NDArray, history: NDArray) -> NDArray:
    """The int32 [Q,N] distances between packed codes."""
    distances = np.zeros((len(queries), len(history)), np.int32)
    for ours, theirs in zip(queries.T, history.T.copy(), strict=True):
        distances += np.bitwise_count(ours[:, None] ^ theirs)
    return distances


def _labelled(name: str, codes: ArrayLike, labels: ArrayLike) -> tuple[NDArray, NDArray]:
    codes, labels = np.asarray(codes), np.asarray(labels)
    if codes.dtype != np.uint8 or codes.ndim != 2:
        raise ValueError(f"{name} must be packed uint8 codes [rows, bits / 8], as encode() gives")
    if labels.shape != (len(codes),):
        raise ValueError(f"{name} has {len(codes)} codes, but its labels are {list(labels.shape)}")
    return codes, labels


def retrieval_scores(
    queries: ArrayLike,
    query_labels: ArrayLike,
    history: ArrayLike,
    history_labels: ArrayLike,
    k: int = 100,
) -> dict[str, float]:
    """Scores packed codes by Hamming distance; an item is relevant if it has the query's label.

    Memory does not grow with queries times history.

    Args:
        queries: uint8 codes, as ``Retriever.encode`` gives them.
        query_labels: A label for each query.
        history: The codes that are searched.
        history_labels: A label for each of those.
        k: How many of the nearest items count for precision and recall.

    Returns:
        "map", "precision" and "recall", and "distinct", which is the number of different codes in
        the history over its size.

    Example:
        >>> retrieval_scores(retriever.encode(new), truth, retriever.encode(past), died, k=10)
    """
    queries, query_labels = _labelled("queries", queries, query_labels)
    history, history_labels = _labelled("history", history, history_labels)
    if queries.shape[1] != history.shape[1]:
        raise ValueError(
            f"queries have {8 * queries.shape[1]} bits and history has {8 * history.shape[1]}"
        )
    pieces = []
    for rows in _pieces(len(queries), len(history)):
        distances = hamming_distances(queries[rows], history)
        pieces.append(_scores(distances, query_labels[rows, None] == history_labels, k))
    scores = dict(zip(("map", "precision", "recall"), map(_mean, np.hstack(pieces)), strict=True))
    return scores | {"distinct": len(np.unique(history, axis=0)) / len(history)}
