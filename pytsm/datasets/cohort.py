"""A simulated cohort of coded visits whose risk depends on when a code occurred."""

import numpy as np
import pandas as pd

from pytsm.data.visits import Visits

_CODES = 300
_RECENT_DAYS = 120


def simulate_visits(n: int = 2000, seed: int = 0) -> tuple[Visits, pd.Series]:
    """``n`` patients with 4 to 30 dated visits each, and whether each one relapses.

    Nine in ten have the code ``"trigger"`` at one visit. A relapse is likely if that was within
    about 120 days of the last visit, and unlikely otherwise. All other codes are noise. The pace of
    visits differs a hundredfold between patients, so their order says little about their dates.

    Args:
        n: The number of patients.
        seed: The same seed gives the same cohort.

    Returns:
        The Visits, and the outcomes by id.

    Example:
        >>> visits, relapsed = pytsm.datasets.simulate_visits(500)
    """
    if n < 1:
        raise ValueError(f"n must be at least 1, not {n}")
    rng = np.random.default_rng(seed)
    lengths = rng.integers(4, 31, n)
    frequencies = 1 / np.arange(5, _CODES + 5)
    names = np.array([f"c{code:03}" for code in range(_CODES)], object)
    sizes = rng.integers(1, 6, lengths.sum())
    noise = rng.choice(names, sizes.sum(), p=frequencies / frequencies.sum())
    code_sets = iter(np.split(noise, sizes.cumsum()[:-1]))

    histories, dates, ages = [], [], np.full(n, np.inf)
    for patient, length in enumerate(lengths):
        history = [list(next(code_sets)) for _ in range(length)]
        days = np.ceil(rng.exponential(2 * 100 ** rng.random(), length)).astype(np.int64).cumsum()
        if rng.random() < 0.9:
            visit = rng.integers(length - 1)
            history[visit].append("trigger")
            ages[patient] = days[-1] - days[visit]
        histories.append(history)
        dates.append(np.datetime64("2024-12-31") - rng.integers(365) - (days[-1] - days))

    risk = 0.02 + 0.96 / (1 + (ages / _RECENT_DAYS) ** 8)
    ids = pd.Index(np.arange(n), name="id")
    relapsed = pd.Series((rng.random(n) < risk).astype(np.int64), ids, name="relapsed")
    return Visits.from_lists(histories, dates, ids), relapsed
