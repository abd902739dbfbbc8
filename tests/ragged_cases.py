"""Inputs for the attention and pooling ops, and their comparison with the float64 reference."""

import contextlib
import copy
from unittest import mock

import torch

from pytsm.nn.attention import TimeAwareAttention
from pytsm.ops.attention import ragged_attention
from pytsm.ops.pooling import time_aware_pooling

# The largest error allowed, as a share of a tensor's largest value.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
CONSTANTS = ("offsets", "times", "ages", "causal")


def offsets_of(lengths):
    return torch.tensor([0, *lengths]).cumsum(0)


def attention_inputs(lengths, heads=2, dim=8, timed=False, causal=False, dtype=torch.float32):
    rows = sum(lengths)
    inputs = {"qkv": torch.randn(rows, 3, heads, dim).to(dtype), "offsets": offsets_of(lengths)}
    if timed:
        inputs |= {"times": torch.rand(rows).cumsum(0) / 4, "decay": torch.rand(heads) - 0.1}
    return inputs | {"causal": causal}


def pooling_inputs(lengths, width=8, key_size=5, features=6, dtype=torch.float32):
    rows, batch = sum(lengths), len(lengths)
    return {
        "hidden": torch.randn(rows, width).to(dtype),
        "offsets": offsets_of(lengths),
        "ages": 2 * torch.rand(rows),
        "query": torch.rand(batch, key_size),
        "gate": torch.randn(batch, 2),
        "local_weight": torch.randn(width) / width**0.5,
        "time_weight": torch.randn(features),
        "time_bias": torch.randn(features),
        "key_weight": torch.randn(key_size, features) / features**0.5,
        "key_bias": torch.randn(key_size),
    }


OPS = {
    "attention": (ragged_attention, attention_inputs),
    "pooling": (time_aware_pooling, pooling_inputs),
}


def prepared(inputs, device="cpu", wide=False):
    """Copies on a device, with gradients wanted wherever the kernels give them."""
    copies = dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor):
            value = value.double() if wide and value.is_floating_point() else value
            copies[name] = value.detach().to(device).requires_grad_(name not in CONSTANTS)
    return copies


def results_and_gradients(op, inputs):
    """Every result, and every gradient of a fixed random function of the results."""
    results = op(**inputs)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(0)
    upstream = [torch.randn(r.shape, generator=generator).bfloat16().to(r) for r in results]
    leaves = {name: value for name, value in inputs.items() if name not in CONSTANTS}
    gradients = torch.autograd.grad(results, list(leaves.values()), upstream)
    named = {f"result {place}": result.detach() for place, result in enumerate(results)}
    return named | dict(zip(leaves, gradients, strict=True))


@contextlib.contextmanager
def poisoned_buffers():
    """Fills new buffers with NaN, so that a cell which a kernel skips is seen."""

    def poisoned(make):
        def make_and_fill(*arguments, **options):
            buffer = make(*arguments, **options)
            return buffer.fill_(torch.nan) if buffer.is_floating_point() else buffer

        return make_and_fill

    with (
        mock.patch("torch.empty_like", poisoned(torch.empty_like)),
        mock.patch("torch.Tensor.new_empty", poisoned(torch.Tensor.new_empty)),
    ):
        yield


def assert_near(actual, expected, tolerance, name=""):
    actual, expected = actual.detach(), expected.detach()
    scale = max(1.0, float(expected.abs().max())) if expected.numel() else 1.0
    torch.testing.assert_close(
        actual.cpu().double(),
        expected.cpu().double(),
        rtol=0,
        atol=tolerance * scale,
        msg=lambda message: f"{name}: {message}",
    )


def check_op(name, lengths, device="cpu", **options):
    """The op's kernel gives the values and all the gradients of the reference in float64."""
    torch.manual_seed(0)
    op, make = OPS[name]
    inputs = make(lengths, **options)
    expected = results_and_gradients(op, prepared(inputs, wide=True))
    with poisoned_buffers(), mock.patch(f"pytsm.ops.{name}.reference", side_effect=AssertionError):
        actual = results_and_gradients(op, prepared(inputs, device))
    dtype = options.get("dtype", torch.float32)
    assert actual["result 0"].dtype is dtype
    for key in expected:
        assert_near(actual[key], expected[key], TOLERANCES[dtype], key)


def with_gradients(function, layer, x, *rest):
    """A layer's two results, then the gradients of ``x`` and of every parameter."""
    pooled, weights = function(x, *rest)
    loss = pooled.float().sin().sum() + weights.float().square().sum()
    return pooled, weights, *torch.autograd.grad(loss, [x, *layer.parameters()])


def check_layer(lengths, device="cpu", **options):
    """The same for the whole layer."""
    torch.manual_seed(0)
    layer, lengths = TimeAwareAttention(8, 2, **options), torch.tensor(lengths)
    shape = len(lengths), int(lengths.max()) + 1
    x, times = torch.randn(*shape, 8, requires_grad=True), torch.rand(shape).cumsum(1)
    exact = copy.deepcopy(layer).double()
    expected = with_gradients(exact, exact, x.double(), times, lengths)
    given = (tensor.to(device) for tensor in (x, times, lengths))
    for pair in zip(with_gradients(layer.to(device), layer, *given), expected, strict=True):
        assert_near(*pair, TOLERANCES[torch.float32])
