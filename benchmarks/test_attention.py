"""TimeAwareAttention and its ops on the CPU, beside torch's transformer layer and attention."""

import time

import numpy as np
import pytest
import torch
from torch.nn import functional

from benchmarks.attention_contests import (
    HEADS,
    layer_calls,
    milliseconds_and_ratios,
    op_calls,
    steps_calls,
)
from benchmarks.measure import peak_memory, race
from benchmarks.padded_hitanet import ragged_lengths, visits
from pytsm.nn.attention import TimeAwareAttention
from pytsm.nn.linear import Linear
from pytsm.timing import stepper

# lengths, width
BATCHES = {
    "50 x 17 on average, up to 51": (ragged_lengths(50, 17, 51), 256),
    "50 x 51": ([51] * 50, 256),
    "500 x 17 on average, up to 51": (ragged_lengths(500, 17, 51), 256),
    "1 x 17": ([17], 256),
    "1 x 5": ([5], 32),
    "37 x 83": ([83] * 37, 100),
    "2 x 2000": ([2000] * 2, 64),
    "1 x 600 and 31 x 9": ([600] + [9] * 31, 64),
    "8 x 30": ([30] * 8, 1024),
}


@pytest.mark.parametrize("train", [True, False], ids=["train", "predict"])
@pytest.mark.parametrize("name", BATCHES)
def test_layer(benchmark, report, name, train):
    lengths, width = BATCHES[name]
    seconds = race(benchmark, layer_calls(lengths, width, train), seconds=0.15)
    title = f"TimeAwareAttention, {'forward and backward' if train else 'forward'}"
    report(title, batch=name, width=width, **milliseconds_and_ratios(seconds))


@pytest.mark.parametrize("train", [True, False], ids=["train", "predict"])
@pytest.mark.parametrize("name", ["50 x 17 on average, up to 51", "37 x 83", "2 x 2000"])
def test_steps(benchmark, report, name, train):
    lengths, width = BATCHES[name]
    seconds = race(benchmark, steps_calls(lengths, width, train), seconds=0.15)
    title = f"TimeAwareAttention.steps, {'forward and backward' if train else 'forward'}"
    report(title, batch=name, width=width, **milliseconds_and_ratios(seconds))


@pytest.mark.parametrize("shape", [(50, 18, 64), (64, 75, 16), (8, 500, 64), (1, 4000, 32)])
def test_attention(benchmark, report, shape):
    batch, steps, dim = shape
    seconds = race(benchmark, op_calls([steps] * batch, dim, train=True), seconds=0.15)
    rate = 7 * 2 * batch * steps**2 * HEADS * dim / seconds["pytsm"] / 1e9  # seven products
    row = milliseconds_and_ratios(seconds) | {"GFLOP/s": rate}
    report("Attention, forward and backward, 4 heads", **{"batch, steps, head": shape}, **row)


@pytest.mark.parametrize(
    "shape", [(18, 256, 1024), (900, 256, 1024), (4800, 148, 32), (333, 77, 1001)]
)
def test_linear(benchmark, report, shape):
    layer, x = Linear(*shape[1:]), torch.randn(shape[:2], requires_grad=True)
    leaves = [x, *layer.parameters()]
    contenders = {
        "pytsm": stepper(lambda: layer(x), leaves),
        "torch": stepper(lambda: functional.linear(*leaves), leaves),
    }
    seconds = race(benchmark, contenders, seconds=0.1)
    row = milliseconds_and_ratios(seconds) | {"GFLOP/s": 6e-9 * np.prod(shape) / seconds["pytsm"]}
    report("Dense layer, forward and backward", **{"rows, in, out": shape}, **row)


@pytest.mark.parametrize("steps", [2_000, 20_000])
def test_one_long_history(report, steps):
    layer, inputs = TimeAwareAttention(256, time_bias=True), visits([steps], 256)
    layer(*visits([3], 256))[0].sum().backward()
    start = time.perf_counter()
    peak = peak_memory(lambda: layer(*inputs)[0].square().sum().backward())
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())
    seconds = time.perf_counter() - start
    report("One history, forward and backward", steps=steps, seconds=seconds, MB=peak / 1e6)
