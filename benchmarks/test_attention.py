"""TimeAwareAttention and its ops on the CPU, beside torch's transformer layer and attention."""

import time

import numpy as np
import pytest
import torch
from torch.nn import functional

from benchmarks.measure import peak_memory, race
from benchmarks.padded_hitanet import padded_hitanet, ragged_lengths, visits
from pytsm.nn.attention import TimeAwareAttention
from pytsm.nn.linear import Linear
from pytsm.ops.attention import ragged_attention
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


def milliseconds_and_ratios(seconds):
    ours, *peers = seconds
    row = {f"{ours}, ms": 1e3 * seconds[ours]}
    return row | {f"x {peer}": seconds[peer] / seconds[ours] for peer in peers}


@pytest.mark.parametrize("train", [True, False], ids=["train", "predict"])
@pytest.mark.parametrize("name", BATCHES)
def test_layer(benchmark, report, name, train):
    lengths, width = BATCHES[name]
    layer, inputs = TimeAwareAttention(width).train(train), visits(lengths, width)
    peer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True)
    # In inference torch's encoder drops the padding too.
    peer = peer if train else torch.nn.TransformerEncoder(peer, 1).eval()
    x, padding = inputs[0], torch.arange(max(lengths)) >= inputs[2][:, None]
    padding = padding if padding.any() else None
    with torch.no_grad():
        torch.testing.assert_close(
            layer(*inputs), padded_hitanet(layer, *inputs), rtol=0, atol=1e-4
        )
    ours, theirs = [x, *layer.parameters()], [x, *peer.parameters()]
    contenders = {
        "pytsm": stepper(lambda: layer(*inputs)[0], ours, train),
        "TransformerEncoderLayer": stepper(lambda: peer(x, None, padding), theirs, train),
        "same model, padded": stepper(lambda: padded_hitanet(layer, *inputs)[0], ours, train),
    }
    row = milliseconds_and_ratios(race(benchmark, contenders, seconds=0.15))
    title = "forward and backward" if train else "forward"
    report(f"TimeAwareAttention, {title}", batch=name, width=width, **row)


@pytest.mark.parametrize("shape", [(50, 18, 64), (64, 75, 16), (8, 500, 64), (1, 4000, 32)])
def test_attention(benchmark, report, shape):
    batch, steps, dim = shape
    qkv = torch.randn(batch * steps, 3, 4, dim, requires_grad=True)
    offsets, times = torch.arange(batch + 1) * steps, torch.rand(batch * steps)
    decay = torch.rand(4, requires_grad=True)
    apart = qkv.detach().unflatten(0, (batch, steps)).permute(2, 0, 3, 1, 4).contiguous()
    apart = [part.requires_grad_() for part in apart]
    expected = functional.scaled_dot_product_attention(*apart).transpose(1, 2).flatten(0, 1)
    torch.testing.assert_close(ragged_attention(qkv, offsets), expected)
    contenders = {
        "pytsm": stepper(lambda: ragged_attention(qkv, offsets), [qkv]),
        "with time bias": stepper(
            lambda: ragged_attention(qkv, offsets, times, decay), [qkv, decay]
        ),
        "SDPA": stepper(lambda: functional.scaled_dot_product_attention(*apart), apart),
    }
    seconds = race(benchmark, contenders, seconds=0.15)
    rate = 7 * 2 * batch * steps**2 * 4 * dim / seconds["pytsm"] / 1e9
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
