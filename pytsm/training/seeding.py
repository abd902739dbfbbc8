"""Repeatable random numbers that leave the caller's generators as they were."""

import contextlib
import os
import threading
from collections.abc import Iterator

import torch

# torch's generators belong to the process, so seeded blocks in different threads take turns.
_turn = threading.RLock()


def _new_lock() -> None:
    global _turn
    _turn = threading.RLock()


os.register_at_fork(after_in_child=_new_lock)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch on the CPU and on ``device``, and restores both afterwards."""
    on_cpu = device.type == "cpu"
    kind = "cuda" if on_cpu else device.type
    with _turn, torch.random.fork_rng([] if on_cpu else [device], device_type=kind):
        torch.default_generator.manual_seed(seed)
        if not on_cpu:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


def draw_seed() -> int:
    """A seed from torch's CPU generator."""
    return int(torch.randint(2**31, ()))
