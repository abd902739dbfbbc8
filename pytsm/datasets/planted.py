"""A simulated cohort with known groups, for checking clusters and importance maps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from pytsm.data.panel import Panel

_HOURS = 48.0
_EPISODE_HOURS = 12.0
_STEPS = 48


class PlantedCohort(NamedTuple):
    """What :func:`simulate_groups` returns."""

    panel: Panel
    outcome: pd.Series  # 0 or 1, by id
    group: pd.Series  # by id
    episodes: pd.DataFrame  # a row for each group: variable, start, end, shift, risk


def simulate_groups(
    n: int = 1000,
    risks: Sequence[float] = (0.1, 0.5, 0.9),
    n_variables: int = 8,
    shift: float = 3.0,
    missing: float = 0.4,
    seed: int = 0,
) -> PlantedCohort:
    """``n`` series of up to 48 hours at irregular times, in one group for each of ``risks``.

    A value is its series' own level, a slow drift and noise, with a standard deviation of 1 in
    all. Each group has one variable that moves by ``shift``, up or down, during its own 12 hours.
    Nothing else tells the groups apart, and the outcome depends on the group alone.

    Args:
        n: The number of series.
        risks: Each group's chance of the outcome.
        n_variables: The number of variables.
        shift: How far a group's own variable moves, in standard deviations.
        missing: The share of values that are left out.
        seed: The same seed gives the same cohort.

    Returns:
        The series, their outcomes, and the truth about their groups.

    Example:
        >>> cohort = pytsm.datasets.simulate_groups(300)
    """
    risk = np.asarray(risks, float)
    if risk.ndim != 1 or not 1 <= len(risk) <= n_variables or not np.all((risk >= 0) & (risk <= 1)):
        raise ValueError(f"risks must be 1 to n_variables={n_variables} numbers between 0 and 1")
    if not 0 <= missing < 1:
        raise ValueError(f"missing must be at least 0 and below 1, not {missing}")
    rng = np.random.default_rng(seed)
    group = rng.permutation(n) % len(risk)
    columns = rng.permutation(n_variables)[: len(risk)]
    starts = np.linspace(4, _HOURS - _EPISODE_HOURS - 4, len(risk)).round()
    shifts = shift * (-1.0) ** np.arange(len(risk))

    times = np.sort(rng.uniform(0, _HOURS, (n, _STEPS)), axis=1)
    times[:, 0] = 0
    level, phase = rng.normal(size=(2, n, 1, n_variables))
    drift = np.sqrt(2) * np.sin(times[..., None] / 6 + np.pi * phase)
    x = (level + drift + rng.normal(size=drift.shape)) / np.sqrt(3)
    since = times - starts[group, None]
    during = (since >= 0) & (since < _EPISODE_HOURS)
    x[np.arange(n), :, columns[group]] += shifts[group, None] * during
    x[rng.random(x.shape) < missing] = np.nan

    panel = Panel.from_array(x, times, lengths=rng.integers(_STEPS - 4, _STEPS + 1, n))
    ids = pd.Index(panel.ids, name="id")
    episodes = {
        "variable": [panel.variables[column] for column in columns],
        "start": starts,
        "end": starts + _EPISODE_HOURS,
        "shift": shifts,
        "risk": risk,
    }
    return PlantedCohort(
        panel,
        pd.Series(rng.binomial(1, risk[group]), ids, name="outcome"),
        pd.Series(group, ids, name="group"),
        pd.DataFrame(episodes).rename_axis("group"),
    )
