"""Inputs for the attention and pooling ops, and their comparison with the float64 reference."""

import contextlib
import copy
from unittest import mock

import torch

from pytsm.nn.attention import TimeAwareAttention
from pytsm.ops import steps
from pytsm.ops.attention import ragged_attention
from pytsm.ops.pooling import time_aware_pooling
from pytsm.ops.running_pooling import running_pooling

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


def running_pooling_inputs(lengths, width=8, dtype=torch.float32):
    rows = sum(lengths)
    return {
        "hidden": torch.randn(rows, width).to(dtype),
        "offsets": offsets_of(lengths),
        "scores": 3 * torch.randn(rows),
        "fades": torch.rand(rows) ** 4,
        "shares": torch.rand(rows),
    }


OPS = {
    "attention": (ragged_attention, attention_inputs),
    "pooling": (time_aware_pooling, pooling_inputs),
    "running_pooling": (running_pooling, running_pooling_inputs),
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


def check_causal_layer(lengths, device="cpu", **options):
    """The same for a result at every step."""
    torch.manual_seed(0)
    layer, lengths = TimeAwareAttention(8, 2, causal=True, **options), torch.tensor(lengths)
    shape = len(lengths), int(lengths.max()) + 1
    x, times = torch.randn(*shape, 8, requires_grad=True), torch.rand(shape).cumsum(1)

    def run(layer, x, *rest):
        out = layer.steps(x, *rest)
        return out, *torch.autograd.grad(out.sin().sum(), [x, *layer.parameters()])

    expected = run(copy.deepcopy(layer).double(), x.double(), times, lengths)
    given = (tensor.to(device) for tensor in (x, times, lengths))
    for pair in zip(run(layer.to(device), *given), expected, strict=True):
        assert_near(*pair, TOLERANCES[torch.float32])


def check_no_leak_from_later_values(step, device="cpu", **options):
    """In causal attention, an infinite value spoils its own step and the later ones alone."""
    inputs = prepared(attention_inputs([70], causal=True, **options), device)
    with torch.no_grad():
        clean = ragged_attention(**inputs)
        inputs["qkv"][step, 2] = torch.inf
        dirty = ragged_attention(**inputs)
    assert torch.equal(dirty[:step], clean[:step])
    assert not dirty[step:].isfinite().any()


def check_steps(lengths, dtype, device="cpu"):
    """The kernel that finds the real steps gives the reference's arrays."""
    lengths = torch.tensor(lengths, dtype=torch.int64)
    times = (9 * torch.rand(max([5, *lengths]), len(lengths))).cumsum(0).to(dtype).T
    expected = steps.reference(times, lengths, torch.float32, int(lengths.sum()))
    actual = steps.lay_out_steps(times.to(device), lengths, torch.float32)
    assert not expected.faults.any()
    if actual.faults is None:
        expected = expected._replace(faults=None)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def check_unread_bad_steps(lengths, count, device="cpu"):
    """Where values cannot be read, bad lengths and times make faults but no bad index."""
    batch, fitting = len(lengths), [min(max(length, 0), 3) for length in lengths]
    times, lengths = torch.ones(batch, 3, device=device), torch.tensor(lengths, device=device)
    times[0, 2] = 0
    with mock.patch.object(steps, "can_read", return_value=False):
        found = steps.lay_out_steps(times, lengths, torch.float32, count)
    bad = [a != b or count != sum(fitting) for a, b in zip(lengths.tolist(), fitting, strict=True)]
    bad[0] |= fitting[0] == 3
    assert (found.faults is None and not any(bad)) or found.faults.isnan().tolist() == bad
    sizes = {"owners": batch, "places": 3 * batch, "positions": 4}
    for name, size in (sizes | dict.fromkeys(("order", "inverse"), count + batch)).items():
        assert all(0 <= index < size for index in getattr(found, name)), name
