"""A simulated cohort of intensive care stays. It resembles real ones, and describes nobody."""

import numpy as np
import pandas as pd

from pytsm.data.panel import Panel

HOURS = 48
MAX_STEPS = 72

# Usual value, spread, which of three failing systems moves it and how far, chance of being
# measured at a step, and how much illness raises that chance.
VARIABLES = {
    "heart_rate": (84, 11, 0, 0.9, 0.90, 0.0),
    "blood_pressure": (82, 9, 0, -0.9, 0.80, 0.2),
    "resp_rate": (18, 3, 1, 0.9, 0.60, 0.2),
    "oxygen_saturation": (94, 1.2, 1, -0.8, 0.60, 0.2),
    "temperature": (37, 0.5, 0, 0.4, 0.30, 0.0),
    "urine": (110, 20, 2, -0.8, 0.40, 0.0),
    "glucose": (130, 22, 0, 0.0, 0.12, 0.0),
    "lactate": (2.2, 0.4, 0, 1.3, 0.03, 1.1),
    "ph": (7.39, 0.04, 1, -0.9, 0.06, 0.8),
    "creatinine": (1.3, 0.22, 2, 1.3, 0.07, 0.3),
    "white_cells": (11, 2, 2, 0.5, 0.06, 0.2),
    "platelets": (220, 40, 2, -0.4, 0.06, 0.0),
}


def simulate_icu(n: int = 1000, seed: int = 0) -> tuple[Panel, pd.Series]:
    """``n`` stays of up to 48 hours with 12 variables, and who died: about one in five.

    Circulation, breathing and the kidneys each drift over a stay. Death depends on their final
    state and on age. Sicker patients are seen more often, and get more tests of lactate and pH,
    so the gaps are informative. Glucose is noise. Times are hours since admission.

    Args:
        n: The number of stays.
        seed: The same seed gives the same cohort.

    Returns:
        The Panel, and the deaths by id.

    Example:
        >>> panel, died = pytsm.datasets.simulate_icu(500)
    """
    if n < 1:
        raise ValueError(f"n must be at least 1, not {n}")
    random = np.random.default_rng(seed)
    usual, spread, system, effect, chance, alarm = np.array(list(VARIABLES.values())).T
    age = np.clip(random.normal(64, 15, n), 18, 95).round()
    male, emergency = random.random((2, n)) < [[0.55], [0.6]]

    shared = random.normal(size=(2, n, 1, 1))
    start, drift = 0.5 * shared + 0.6 * random.normal(size=(2, n, 1, 3))
    start += 0.3 * emergency[:, None, None] - 0.18
    risk = 2.2 * (start + drift).mean(axis=(1, 2)) + 0.03 * (age - 64) - 2.2
    died = random.random(n) < 1 / (1 + np.exp(-risk))

    pace = 1.2 * np.exp(-0.2 * start.mean(axis=2))  # mean hours between steps
    minutes = np.ceil(random.gamma(2, 30 * pace, (n, MAX_STEPS))).cumsum(axis=1)
    times = (minutes - minutes[:, :1]) / 60
    lengths = (times <= random.uniform(HOURS / 2, 1.5 * HOURS, (n, 1)).clip(max=HOURS)).sum(axis=1)
    last = np.take_along_axis(times, lengths[:, None] - 1, axis=1)
    progress = (times / last.clip(min=1)).clip(max=1)[..., None]
    illness = (start + drift * progress).astype(np.float32)[..., system.astype(int)]

    shape = n, MAX_STEPS, len(VARIABLES)
    personal = random.normal(0, 0.4, (n, 1, len(VARIABLES)))
    x = usual + spread * (effect * illness + personal + 0.6 * random.normal(size=shape))
    x = np.maximum(x, 0.1 * usual).round(2)
    measured = random.random(shape) < chance * np.exp(alarm * illness)
    measured[..., 0] |= ~measured.any(axis=2)
    x[~measured] = np.nan

    static = pd.DataFrame({"age": age, "male": male, "emergency": emergency})
    panel = Panel.from_array(x, times, lengths, list(VARIABLES), static)
    return panel, pd.Series(died.astype(np.int64), pd.Index(panel.ids, name="id"), name="died")
