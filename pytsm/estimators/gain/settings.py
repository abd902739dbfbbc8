"""How GAINImputer trains, by variant and by the size of the data."""

from typing import Any

import numpy as np

_BATCH_CELLS = 1 << 19  # very wide series make smaller batches, to bound the memory
_PUBLISHED = {
    "hidden_size": None,  # as wide as the table
    "dropout": 0.0,
    "adversarial": True,
    "hide_rate": 0.0,
    "steps_per_epoch": 1000,
    "batch_size": 128,
    "learning_rate": 1e-3,
    "weight_decay": 0.0,
    "validation_fraction": 0.0,
}
_MASKED = {
    "hidden_size": 256,
    "adversarial": False,
    "weight_decay": 0.1,
    "validation_fraction": 0.1,
}


def default_settings(rows: int, columns: int, variant: str, timed: bool) -> dict[str, Any]:
    """Steps and batches both grow with the root of the rows, until batches reach their limit."""
    if variant != "masked":
        return dict(_PUBLISHED)
    root = rows**0.5
    if timed:
        return _MASKED | {
            "dropout": 0.1 if rows < 50_000 else 0.0,
            "hide_rate": 0.2,
            "steps_per_epoch": round(0.6 * root) + 5,
            "batch_size": int(min(np.clip(3.6 * root, 512, 2048), max(_BATCH_CELLS / columns, 64))),
            "learning_rate": 4e-3,
        }
    return _MASKED | {
        "dropout": 0.15 if rows < 10_000 else 0.0,
        "hide_rate": 0.25,
        "steps_per_epoch": round(0.42 * root * min(columns, 64) ** 0.5) + 15,
        "batch_size": int(np.clip(5.4 * root, 32, 1024)),
        "learning_rate": 8e-3,
        "n_knots": 4 if rows < 2000 else 8,
    }


def trapezoid(done: float) -> float:
    """A schedule: a short rise, a plateau, and a straight fall over the last 70% of the steps."""
    return min(done / 0.03, 1.0, (1 - done) / 0.7)
