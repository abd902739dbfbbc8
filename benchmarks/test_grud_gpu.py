"""GRU-D on a GPU through ``pytsm.nn.GRUD``, beside cuDNN's GRU and the plain-torch loop."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

import pytsm
from benchmarks.gpu import DEVICE, DRY_RUN, kernel_microseconds, needs_gpu, race_on_gpu
from pytsm.timing import dense, series, training_step

pytestmark = needs_gpu

# The steps of a stay in PhysioNet 2012's set A, at these shares of the stays.
SHARES = [0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999, 1]
STEPS = [1, 46, 52, 57, 62, 67, 72, 78, 84, 92, 104, 116, 129, 141, 168, 203]

# batch, steps (None: PhysioNet's), hidden, autocast
CASES = [
    *((batch, None, size, None) for batch in (32, 128, 1024) for size in (64, 96, 128)),
    *((batch, 48, size, None) for batch in (1, 32, 128, 1024) for size in (64, 128)),
    (64, 1000, 64, None),
    (8192, 24, 16, None),
    *((64, None, size, None) for size in (160, 256, 512, 1024)),
    (128, None, 128, torch.float16),
    (128, None, 128, torch.bfloat16),
]


def physionet_lengths(batch):
    """Real stays' if the data is at hand, else drawn from their quantiles; and which it was."""
    generator = np.random.default_rng(0)
    if "PYTSM_DATA" in os.environ and not DRY_RUN:
        folder = Path(os.environ["PYTSM_DATA"], "physionet2012")
        stays, _ = pytsm.datasets.read_physionet2012(folder, "a")
        return generator.choice(stays.lengths, batch), "PhysioNet"
    return np.interp(generator.random(batch), SHARES, STEPS).round(), "PhysioNet's quantiles"


def problem(batch, steps, size):
    """A layer, its arguments, and what the lengths are."""
    lengths, kind = (np.full(batch, steps), f"all {steps}") if steps else physionet_lengths(batch)
    lengths = torch.as_tensor(lengths).long()
    x, times = series(batch, int(lengths.max()), 37)
    arguments = x.to(DEVICE), times.to(DEVICE), lengths.to(DEVICE)
    return pytsm.nn.GRUD(37, size, device=DEVICE), arguments, kind


def replayed(step):
    """``step`` as a CUDA graph, which leaves only the GPU's own time."""
    if DRY_RUN:
        return step
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        step()
    return graph.replay


@pytest.mark.parametrize("case", [(2, None, 8, None)] if DRY_RUN else CASES, ids=str)
def test_training_step(benchmark, report, case):
    batch, steps, size, dtype = case
    layer, arguments, kind = problem(batch, steps, size)
    gru, padded = dense(torch.nn.GRU, arguments[0], size)
    both = torch.randn(*arguments[0].shape[:2], gru.input_size, device=DEVICE)
    packed = torch.nn.utils.rnn.pack_padded_sequence(both, arguments[2].cpu(), True, False)

    def loop():
        with pytsm.backend("reference"):
            return layer(*arguments)[0]

    def step(module, forward):
        return training_step(module, torch.autocast(DEVICE, dtype)(forward) if dtype else forward)

    with torch.no_grad():
        torch.testing.assert_close(layer(*arguments)[0], loop(), rtol=0, atol=1e-4)
    calls = {
        "pytsm": step(layer, lambda: layer(*arguments)[0]),
        "padded": step(gru, padded),
        "packed": step(gru, lambda: gru(packed)[0].data),
        "loop": step(layer, loop),
    }
    seconds = race_on_gpu(benchmark, calls)
    report(
        "GRU-D on the GPU, forward plus backward, 37 variables",
        batch=batch,
        lengths=kind,
        hidden=size,
        dtype=str(dtype or torch.float32).removeprefix("torch."),
        ms=1e3 * seconds["pytsm"],
        **{
            f"nn.GRU {way}": f"{seconds[way] / seconds['pytsm']:.1f}x"
            for way in ("padded", "packed")
        },
        **{"plain torch": f"{seconds['loop'] / seconds['pytsm']:.0f}x"},
    )


@pytest.mark.parametrize("size", [8] if DRY_RUN else [64, 128, 256])
def test_where_the_time_goes(benchmark, report, size):
    layer, arguments, _ = problem(2 if DRY_RUN else 128, None, size)
    step = training_step(layer, lambda: layer(*arguments)[0])
    kernels = kernel_microseconds(step)
    seconds = race_on_gpu(benchmark, {"the whole step": step, "as a CUDA graph": replayed(step)})
    for part, microseconds in ({name: 1e6 * s for name, s in seconds.items()} | kernels).items():
        report("GRU-D on the GPU, batch 128, by kernel", hidden=size, part=part, us=microseconds)
