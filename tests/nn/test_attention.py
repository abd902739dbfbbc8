import copy

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import pytsm
from pytsm.nn.attention import TimeAwareAttention
from tests.ragged_cases import assert_near, with_gradients

VARIANTS = [
    {},
    {"time_bias": True, "causal": True, "num_layers": 2},
    {"local_time": False},
    {"global_time": False},
]


def make(**options):
    return TimeAwareAttention(12, 3, time_features=5, query_size=7, time_scale=4.0, **options)


def batch(lengths, steps=None):
    shape = len(lengths), max(lengths) if steps is None else steps
    x = torch.randn(*shape, 12, requires_grad=True)
    return x, torch.rand(shape).cumsum(1), torch.tensor(lengths, dtype=torch.int64)


def by_the_paper(layer, x, times):
    """One patient, from the paper's equations and torch's own transformer layer."""

    def embed(time, ages):
        features = 1 - torch.tanh((ages[:, None] * time.weight + time.bias) ** 2)
        return functional.linear(features, time.project.weight, time.project.bias)

    ages = functional.pad(times[-1] - times, (0, 1)) / 4
    v = torch.cat([x, layer.summary[None]])
    column = torch.arange(12, dtype=x.dtype)
    angles = torch.arange(len(v))[:, None] / 10000 ** (column // 2 * 2 / 12)
    v = v + torch.where(column % 2 == 0, angles.sin(), angles.cos())
    if layer.visit_time:
        v = v + embed(layer.visit_time, ages)
    names = {"qkv.": "self_attn.in_proj_", "mix.": "self_attn.out_proj."}
    names |= {
        "expand.": "linear1.",
        "contract.": "linear2.",
        "norm1.": "norm1.",
        "norm2.": "norm2.",
    }
    for block in layer.layers:
        mask = torch.zeros(3, len(v), len(v), dtype=x.dtype)
        if block.causal:
            mask = mask + torch.full_like(mask, -torch.inf).triu(1)
        if block.decay is not None:
            mask = mask - block.decay[:, None, None] * (ages[:, None] - ages).abs()
        weights = {
            theirs + kind: block.get_parameter(ours + kind)
            for ours, theirs in names.items()
            for kind in ("weight", "bias")
        }
        transformer = torch.nn.TransformerEncoderLayer(12, 3, 48, dropout=0.0)
        v = torch.func.functional_call(transformer, weights, (v, mask))
    h, summary = v[:-1], v[-1]
    alpha = layer.local(h)[:, 0].softmax(0)
    beta, fused = 0 * alpha, alpha
    if layer.key_time:
        keys = embed(layer.key_time, ages[:-1]).relu()
        beta = (keys @ layer.query(summary).relu() / 7**0.5).softmax(0)
        za, zb = layer.gate(summary).softmax(0)
        fused = za * alpha + zb * beta
    return (fused @ h)[None], torch.stack([alpha, beta, fused], 1)[None]


@pytest.mark.parametrize("options", VARIANTS)
def test_values_and_gradients_follow_the_paper(options):
    layer, (x, times, _) = make(**options), batch([9])
    exact = copy.deepcopy(layer).double()
    wide = x.double(), times.double()
    expected = with_gradients(lambda x, t: by_the_paper(exact, x[0], t[0]), exact, *wide)
    torch.testing.assert_close(with_gradients(exact.explain, exact, *wide), expected)
    for pair in zip(with_gradients(layer.explain, layer, x, times), expected, strict=True):
        assert_near(*pair, 1e-5)


@pytest.mark.parametrize("filler", [torch.nan, 1e30])
@pytest.mark.parametrize("options", VARIANTS[:2])
def test_a_row_is_the_same_alone_and_in_any_padded_batch(filler, options):
    layer, (x, times, lengths) = make(**options), batch([1, 3, 0, 50], 60)
    padding = torch.arange(60) >= lengths[:, None]
    x = x.detach().masked_fill(padding[..., None], filler).requires_grad_()
    pooled, weights, grad_x, *_ = with_gradients(
        layer, layer, x, times.masked_fill(padding, filler), lengths
    )
    assert not weights[padding].any()
    assert not grad_x[padding].any()
    for row, length in enumerate(lengths):
        alone = with_gradients(layer, layer, x[None, row, :length], times[None, row, :length])
        together = pooled[None, row], weights[None, row, :length], grad_x[None, row, :length]
        torch.testing.assert_close(alone[:3], together)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(("lengths", "steps"), [([0, 0], 3), ([0, 0], 0), ([], 3)])
def test_no_visits_give_zeros_and_every_parameter_a_gradient(backend, lengths, steps):
    layer = make(time_bias=True)
    with pytsm.backend(backend):
        results = with_gradients(layer, layer, *batch(lengths, steps))
    assert results[0].shape == (len(lengths), 12)
    assert not any(tensor.any() for tensor in results)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_the_clocks_origin_does_not_matter(dtype):
    layer, x, times = make(time_bias=True), torch.randn(1, 3, 12), torch.tensor([[0.0, 1, 3]])
    late = times.to(dtype) + 1_700_000_000
    torch.testing.assert_close(layer(x, late), layer(x, times), rtol=0, atol=0)


def test_only_the_full_ablation_is_blind_to_time():
    x, times, _ = batch([6])
    for local, glob in [(True, False), (False, True), (False, False)]:
        layer = make(local_time=local, global_time=glob)
        assert torch.equal(layer(x, times)[0], layer(x, 3 * times)[0]) == (not local and not glob)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_compiles_once_for_all_lengths(backend):
    layer = make(time_bias=True)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with pytsm.backend(backend), torch._dynamo.config.patch(error_on_recompile=True):
        torch.compiler.reset()
        for inputs in (batch([8, 2]), batch([13, 0, 5, 1]), batch([0, 1], 4)):
            expected = with_gradients(layer, layer, *inputs)
            torch.testing.assert_close(with_gradients(compiled, layer, *inputs), expected)

        # A compiled graph cannot raise, so a bad length or time spoils its own row alone.
        x, times, lengths = batch([4, 4, 4, 4, 4])
        lengths[0], lengths[1], times[2, 1], times[3, 1] = -1, 9, torch.nan, -5
        for result, clean in zip(compiled(x, times, lengths), layer(x[4:], times[4:]), strict=True):
            assert result[:4].isnan().all()
            torch.testing.assert_close(result[4:], clean)


def test_exports_with_dynamic_lengths():
    layer, any_size = make().eval(), torch.export.Dim.DYNAMIC
    shapes = {0: any_size, 1: any_size}, {0: any_size, 1: any_size}, {0: any_size}
    program = torch.export.export(layer, batch([8, 2]), dynamic_shapes=shapes)
    inputs = batch([13, 0, 5])
    torch.testing.assert_close(program.module()(*inputs), layer(*inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_and_half_weights_survive_a_huge_gap(dtype):
    layer, before = make(time_bias=True), torch.nn.Linear(12, 12)
    x, times, lengths = batch([5, 3])
    times[:, 2:] += 1e6
    expected = layer(before(x), times, lengths)[0]
    with torch.autocast("cpu", dtype):
        mixed = with_gradients(layer, layer, before(x), times, lengths)
    half = with_gradients(layer.to(dtype), layer, before(x).to(dtype), times, lengths)
    for results in (mixed, half):
        assert_near(results[0], expected, 4 * torch.finfo(dtype).eps)
        assert all(tensor.isfinite().all() for tensor in results)


def test_half_weights_keep_a_time_scale_in_seconds():
    in_days = TimeAwareAttention(12, time_scale=180, dtype=torch.float16)
    in_seconds = TimeAwareAttention(12, time_scale=180 * 86_400).half()
    in_seconds.load_state_dict(in_days.state_dict())
    x, days = torch.randn(2, 3, 12).half(), torch.tensor([0, 90, 400])
    torch.testing.assert_close(in_seconds(x, days * 86_400), in_days(x, days))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(reentrant):
    layer, inputs = make(dropout=0.3), batch([5, 2])
    gradients = []
    for function in (layer, lambda *given: checkpoint(layer, *given, use_reentrant=reentrant)):
        torch.manual_seed(1)
        function(*inputs)[0].sin().sum().backward()
        gradients.append([tensor.grad for tensor in (inputs[0], *layer.parameters())])
        inputs[0].grad = None
        layer.zero_grad()
    torch.testing.assert_close(*gradients)
    assert not torch.equal(layer(*inputs)[0], layer.eval()(*inputs)[0])


def test_the_meta_device_and_initialising_later():
    with torch.device("meta"):
        layer = make(time_bias=True)
        results = with_gradients(layer, layer, *batch([5, 2]))
    assert [result.shape for result in results[:3]] == [(2, 12), (2, 5), (2, 5, 12)]
    for module in layer.to_empty(device="cpu").modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert layer(*batch([5, 2]))[0].isfinite().all()


def test_any_strides():
    layer, (x, times, lengths) = make(), batch([5, 2, 4])
    flipped = [tensor.transpose(0, 1).contiguous().transpose(0, 1) for tensor in (x, times)]
    torch.testing.assert_close(layer(*flipped, lengths), layer(x, times, lengths))
    torch.testing.assert_close(layer(x, times[0]), layer(x, times[[0, 0, 0]]))


def test_second_derivatives():
    layer, (x, times, lengths) = make(time_bias=True), batch([3, 2])

    def curvature(layer, x):
        loss = layer(x, times, lengths)[0].sin().sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()])

    exact = copy.deepcopy(layer).double()
    for pair in zip(curvature(layer, x), curvature(exact, x.double()), strict=True):
        assert_near(*pair, 1e-4)
    assert torch.autograd.gradgradcheck(
        lambda x: exact(x, times, lengths), x.double(), fast_mode=True
    )


def test_seventy_thousand_rows_equal_two_halves():
    layer = TimeAwareAttention(4, 1, time_features=2, query_size=2)
    x, times = torch.randn(70_000, 2, 4), torch.rand(70_000, 2).cumsum(1)
    with torch.no_grad():
        halves = [layer(*half)[0] for half in zip(x.chunk(2), times.chunk(2), strict=True)]
        torch.testing.assert_close(layer(x, times)[0], torch.cat(halves))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 3, 5)}, r"x must have shape \[batch, steps, 12\]"),
        ({"x": torch.ones(2, 3, 12).double()}, "x is torch.float64"),
        ({"times": torch.ones(2, 4)}, r"times must have shape \[2, 3\]"),
        ({"times": None}, "times must be a tensor"),
        ({"times": torch.tensor([[0, 1, 2], [5, 4, 6]])}, "row 1 has 4 at step 1"),
        ({"times": torch.tensor([[0, torch.nan, 2], [0, 1, 2]])}, "row 0 has nan at step 1"),
        ({"times": torch.tensor([[-(2**63), 0, 2**62], [0, 1, 2]])}, "coarser unit"),
        ({"lengths": torch.tensor([3, 4])}, "row 1 has 4"),
        ({"lengths": torch.tensor([3.0, 2.0])}, "lengths must be integers"),
        ({"lengths": torch.tensor([3])}, r"lengths must have shape \[2\]"),
    ],
)
def test_bad_input_is_named(change, message):
    inputs = dict(zip(("x", "times", "lengths"), batch([3, 2]), strict=True))
    with pytest.raises((ValueError, TypeError), match=message):
        make()(**inputs | change)


@pytest.mark.parametrize("option", [{"heads": 5}, {"num_layers": 0}, {"time_scale": 0.0}])
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        TimeAwareAttention(12, **option)
