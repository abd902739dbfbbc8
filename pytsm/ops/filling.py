"""Carries observed values forward in time."""

import numpy as np
import torch
from torch import Tensor


def latest_steps(seen: Tensor) -> Tensor:
    """For a bool mask [B,T,D], the last step up to each one that is ``seen``, or 0 if none is."""
    steps = torch.arange(seen.shape[1], device=seen.device, dtype=torch.int32)[:, None]
    return (steps * seen).cummax(1).values.long()  # int32 takes half the time


def fill_forward(x: Tensor) -> Tensor:
    """Each NaN of ``x`` [B,T,D] takes its variable's last value before it, if there is one."""
    return x.gather(1, latest_steps(x == x))


def latest_lines(seen: np.ndarray) -> np.ndarray:
    """Like :func:`latest_steps`, for a NumPy table [lines, D]. It gives -1 where none is seen."""
    return np.maximum.accumulate(np.where(seen, np.arange(len(seen))[:, None], -1))
