"""Series to search, and a slow search that is written from the definition alone."""

import warnings

import numpy as np
import pandas as pd


def walks(rng, series, steps, variables):
    return rng.normal(size=(series, steps, variables)).cumsum(1).astype(np.float32)


def z_normalised(x):
    spread = np.nanstd(x, -1, keepdims=True)
    return (x - np.nanmean(x, -1, keepdims=True)) / np.where(spread > 0, spread, np.inf)


def profile(query, series, scale):
    """The distance from ``query`` [L, D] to each run of ``series`` [T, D]."""
    query = query.T.astype(float)
    runs = np.lib.stride_tricks.sliding_window_view(series.astype(float), query.shape[1], 0)
    if scale is None:
        squares = (z_normalised(runs) - z_normalised(query)) ** 2
    else:
        squares = ((runs - query) / scale[:, None]) ** 2
    cells, shared = np.isfinite(query).sum(), np.isfinite(squares).sum((1, 2))
    distances = np.sqrt(np.nansum(squares, (1, 2)) * cells / shared)
    return np.where(2 * shared >= cells, distances, np.nan)


def brute_force(queries, history, k=10, metric="euclidean", collapse=True):
    """Hits for an array of queries in a Panel whose steps are numbered from 0."""
    length, hits = queries.shape[1], []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about runs that are all gaps
        scale = np.nanstd(history.values.astype(float), 0)
        scale = np.where(scale > 0, scale, 1) if metric == "euclidean" else None
        for number, query in enumerate(queries):
            runs = [
                (distance, history.ids[row], start)
                for row in np.flatnonzero(history.lengths >= length)
                for start, distance in enumerate(profile(query, history[row].values, scale))
                if distance == distance
            ]
            chosen = []
            for distance, id, start in sorted(runs):
                if len(chosen) == k:
                    break
                if not (collapse and any(id == i and abs(start - s) < length for i, s in chosen)):
                    chosen.append((id, start))
                    hits.append((number, len(chosen), id, start, start + length - 1, distance))
    return pd.DataFrame(hits, columns=["query", "rank", "id", "start", "end", "distance"])


def assert_same_hits(hits, expected):
    """Equal tables, up to each query's first pair of runs that only rounding tells apart."""
    for number in set(hits["query"]) | set(expected["query"]):
        ours, theirs = (table[table["query"] == number] for table in (hits, expected))
        for hit, truth in zip(ours.to_numpy(), theirs.to_numpy(), strict=False):
            assert abs(hit[-1] - truth[-1]) <= 1e-9 * truth[-1] + 1e-12, (ours, theirs)
            if tuple(hit[:-1]) != tuple(truth[:-1]):
                break
        else:
            assert len(ours) == len(theirs), (ours, theirs)


def recall(hits, truth, within=6):
    """The share of the true hits that one of ``hits`` starts within so many steps of."""
    pairs = truth.merge(hits, on=["query", "id"], suffixes=("", "_hit"))
    near = pairs[(pairs["start"] - pairs["start_hit"]).abs() <= within]
    return len(near.drop_duplicates(["query", "rank"])) / len(truth)
