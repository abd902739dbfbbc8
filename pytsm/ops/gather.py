"""Copies rows of a stored table of steps into a padded batch. ``Panel.batch`` is the reference."""

from types import ModuleType

import numpy as np
import torch
from torch import Tensor


def gather(
    kernels: ModuleType,
    time_scale: float,
    table: np.ndarray,
    ticks: np.ndarray,
    firsts: np.ndarray,
    lengths: np.ndarray,
    ticks_per_unit: float,
) -> tuple[Tensor, Tensor, np.ndarray]:
    """Values [B,T,D], elapsed times [B,T] and lengths of the rows ``first:first + length``."""
    shape = len(lengths), int(lengths.max(initial=1)), table.shape[1]
    x = torch.empty(shape, dtype=torch.float32, device="cpu")
    times = torch.empty(shape[:2], dtype=torch.float64, device="cpu")
    table, ticks = np.ascontiguousarray(table), np.ascontiguousarray(ticks)
    buffers = {"table": table, "ticks": ticks, "firsts": firsts, "lengths": lengths}
    run = kernels.gather_int64 if ticks.dtype.kind == "i" else kernels.gather_float64
    units = ticks_per_unit, time_scale
    run(buffers | {"x": x, "times": times}, len(table), *shape, *units, torch.get_num_threads())
    return x, times, lengths
