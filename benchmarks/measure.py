"""Times pytsm beside its peers, and measures peak memory."""

import ctypes
import re
import statistics
from pathlib import Path

import torch

from pytsm.cli.contests import time_in_turns


def race(benchmark, contenders, seconds=0.3, turns=3):
    """The median time in seconds of each call in ``{name: call}``; the first is pytsm's.

    pytest-benchmark records pytsm's call, with the rest as extra information.
    """
    samples = time_in_turns(contenders, seconds, turns)
    ours = next(iter(contenders))
    benchmark.pedantic(contenders[ours], rounds=max(1, len(samples[ours]) // turns))
    medians = {name: statistics.median(times) for name, times in samples.items()}
    benchmark.extra_info.update(medians)
    return medians


def stepper(forward, leaves, train=True):
    """A call that runs ``forward``, and with ``train`` also backward from a dense gradient."""
    if not train:
        return torch.no_grad()(forward)
    leaves, upstream = list(leaves), torch.randn_like(forward())
    return lambda: torch.autograd.grad(forward(), leaves, upstream, allow_unused=True)


def _status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_memory(call):
    """How many bytes the process's resident memory rose by during ``call()``. Linux only."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_bytes("VmRSS")
    call()
    return _status_bytes("VmHWM") - before
