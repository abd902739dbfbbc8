"""Splits rows into training and validation, and into batches of similar length."""

import numpy as np
import pandas as pd

_POOL = 8  # batches that are sorted together: more saves padding, fewer keeps batches random
_FREE_STEPS = 4096  # padding in a batch of fewer steps than this costs nothing worth saving


def _cut(rows: np.ndarray, lengths: np.ndarray, max_steps: float) -> list[np.ndarray]:
    """Halves a batch, sorted longest first, while it is too large or mostly padding."""
    padded = len(rows) * int(lengths[rows[0]])
    if len(rows) == 1 or padded <= min(max_steps, max(_FREE_STEPS, 4 * int(lengths[rows].sum()))):
        return [rows]
    half = len(rows) // 2
    return _cut(rows[:half], lengths, max_steps) + _cut(rows[half:], lengths, max_steps)


def sorted_batches(
    rows: np.ndarray, lengths: np.ndarray, size: int, max_steps: float = np.inf
) -> list[np.ndarray]:
    """``rows``, longest first, in even batches of at most ``size`` rows and ``max_steps`` steps."""
    if not len(rows):
        return []
    rows = rows[np.argsort(-lengths[rows], kind="stable")]
    parts = np.array_split(rows, -(-len(rows) // size))
    return [batch for part in parts for batch in _cut(part, lengths, max_steps)]


def shuffled_batches(
    rows: np.ndarray,
    size: int,
    rng: np.random.Generator,
    lengths: np.ndarray | None = None,
    max_steps: float = np.inf,
) -> list[np.ndarray]:
    """One epoch of ``rows``. With ``lengths`` (of all rows), a batch's rows are of like length."""
    batches = np.array_split(rng.permutation(rows), -(-len(rows) // size))
    if lengths is None:
        return batches
    pools = [np.concatenate(batches[i : i + _POOL]) for i in range(0, len(batches), _POOL)]
    batches = [batch for pool in pools for batch in sorted_batches(pool, lengths, size, max_steps)]
    return [batches[i] for i in rng.permutation(len(batches))]


def validation_splits(
    groups: np.ndarray,
    fraction: float,
    rng: np.random.Generator,
    strata: np.ndarray | None = None,
    count: int = 1,
) -> list[tuple[np.ndarray, np.ndarray]]:
    """``count`` pairs of training and validation rows that share no group (series).

    Each stratum (class) gives ``fraction`` of its groups to validation, and keeps at least one for
    training; so with very few groups validation is empty. A group belongs to the rarest stratum
    among its rows. The validation parts overlap as little as they can.

    scikit-learn's StratifiedGroupKFold takes a Python step for each group and fold.
    """
    group, names = pd.factorize(np.asarray(groups), use_na_sentinel=False)
    stratum = np.zeros(len(names), np.int64)
    if strata is not None:
        codes = pd.factorize(strata)[0]
        rarity = np.argsort(np.argsort(-np.bincount(codes), kind="stable"))
        np.maximum.at(stratum, group, rarity[codes])
    order = rng.permutation(len(names))
    order = order[np.argsort(stratum[order], kind="stable")]
    sizes = np.bincount(stratum)
    place = np.empty(len(names), np.int64)  # a group's random place within its stratum
    place[order] = np.arange(len(names)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    taken = np.minimum(np.round(fraction * sizes).astype(np.int64), sizes - 1)[stratum]
    held = [((place - i * taken) % sizes[stratum] < taken)[group] for i in range(count)]
    return [(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in held]
