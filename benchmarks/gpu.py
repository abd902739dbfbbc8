"""What the GPU benchmarks share. In a dry run they shrink, and run on the emulator."""

import os

import pytest
import torch

from benchmarks.measure import race
from pytsm.timing import finishing

DRY_RUN = "PYTSM_GPU_DRY_RUN" in os.environ
DEVICE = "cpu" if DRY_RUN else "cuda"
needs_gpu = pytest.mark.skipif(
    not (DRY_RUN or torch.cuda.is_available()), reason="needs a CUDA device"
)


@pytest.fixture(autouse=True)
def emulator():
    """A dry run loads this module as a plugin."""
    from tests.cuda.emulation import emulate

    with emulate():
        yield


def race_on_gpu(benchmark, contenders, seconds=0.3):
    """``race``, with each call timed on the host until the GPU has finished it."""
    if DRY_RUN:
        return race(benchmark, contenders, seconds=0.001, turns=1)
    return race(benchmark, finishing(contenders, torch.device(DEVICE)), seconds)


def kernel_microseconds(call, repeats=10):
    """The time that one call spends in each kernel, longest first."""
    with torch.profiler.profile() as profile:
        for _ in range(1 if DRY_RUN else repeats):
            call()
        if not DRY_RUN:
            torch.cuda.synchronize()
    on_gpu = (e for e in profile.key_averages() if e.device_type == torch.autograd.DeviceType.CUDA)
    times = {event.key[:60]: event.self_device_time_total / repeats for event in on_gpu}
    return dict(sorted(times.items(), key=lambda item: -item[1]))
