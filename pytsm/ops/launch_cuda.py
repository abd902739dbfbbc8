"""Starts the CUDA module's kernels where torch would start its own."""

from typing import Any

import torch
from torch import Tensor

from pytsm.ops import backends


def launch(function: str, buffers: dict[str, Any], *settings: object) -> None:
    """Calls ``function`` on the buffers' GPU and on torch's current stream there. Never waits."""
    devices = {buffer.get_device() for buffer in buffers.values() if isinstance(buffer, Tensor)}
    if len(devices) != 1:
        places = (f"{name} on {b.device}" for name, b in buffers.items() if isinstance(b, Tensor))
        raise ValueError(f"all tensors must be on one GPU, but found {', '.join(places)}")
    device = devices.pop()
    with torch.cuda.device(device):
        stream = torch.cuda.current_stream(device).cuda_stream
        getattr(backends.module("cuda"), function)(buffers, device, stream, *settings)
