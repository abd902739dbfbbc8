"""TimeAwareAttention's result at every step."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import pytsm
from pytsm.nn.transformer import sinusoids
from tests.nn.test_attention import batch, make
from tests.ragged_cases import assert_near, check_causal_layer

VARIANTS = [{}, {"time_bias": True, "num_layers": 2}, {"local_time": False}, {"global_time": False}]


def by_the_formula(layer, x, times):
    """One history's last step, and its weights, as the manual writes them."""
    gaps = functional.pad(times.diff(), (1, 0)) / 4
    h = x + layer.summary + sinusoids(len(x), 12, x.dtype, x.device)
    if layer.visit_time:
        h = h + layer.visit_time(gaps)
    for block in layer.layers:
        h = block(h, torch.tensor([0, len(x)]), times / 4)
    local = layer.local(h)[:, 0].softmax(0)
    by_age, fused = 0 * local, local
    if layer.key_time:
        fades = (layer.query(h).relu() * layer.key_time(gaps).relu()).sum(1) * (1 + gaps) / 7**0.5
        by_age = fades.cumsum(0).softmax(0)
        za, zb = layer.gate(h[-1]).softmax(0)
        fused = za * local + zb * by_age
    return fused @ h, torch.stack([local, by_age, fused], 1)


@pytest.mark.parametrize("options", VARIANTS)
def test_each_step_is_the_formula_on_the_history_up_to_it(options):
    layer, (x, times, lengths) = make(causal=True, **options), batch([6, 0, 3], 7)
    exact, out = copy.deepcopy(layer).double(), layer.steps(x, times, lengths)
    layout = layer.lay_out(times, lengths)
    pooled, weights = layer.attend_last(layout.pack(x), layout)
    for row, length in enumerate(lengths):
        assert not out[row, length:].any()
        assert not weights[row, length:].any()
        for stop in range(1, length + 1):
            expected = by_the_formula(exact, x[row, :stop].double(), times[row, :stop].double())
            assert_near(out[row, stop - 1], expected[0], 1e-5)
        if length:
            assert torch.equal(pooled[row], out[row, length - 1])
            assert_near(weights[row, :length], expected[1], 1e-5)
    assert not pooled[1].any()


@pytest.mark.parametrize("options", VARIANTS)
def test_every_gradient_is_the_references(options):
    check_causal_layer([70, 0, 3], **options)


@given(
    last=st.sampled_from([0, 1, 15, 47, 48, 64, 68]),
    filler=st.sampled_from([torch.nan, torch.inf, -torch.inf, 1e20, 2e37, 5.0]),
    delay=st.sampled_from([0.0, 3.0, 1e30]),
    options=st.sampled_from(VARIANTS),
    backend=st.sampled_from(["auto", "reference"]),
)
def test_a_step_depends_on_nothing_after_it(last, filler, delay, options, backend):
    layer, (x, times, _) = make(causal=True, **options), batch([70, 70])
    other_x, other_times = x.detach().clone(), times.clone()
    other_x[:, last + 1 :] = filler
    other_times[:, last + 1 :] += delay
    with pytsm.backend(backend):
        out, other = layer.steps(x, times), layer.steps(other_x, other_times)
    assert torch.equal(out[:, : last + 1], other[:, : last + 1])
    assert not torch.equal(out[:, last + 1], other[:, last + 1])


@pytest.mark.parametrize("filler", [torch.nan, torch.inf])
def test_a_non_finite_visit_spoils_later_steps_but_no_earlier_gradient(filler):
    layer, (x, times, _) = make(causal=True, time_bias=True), batch([6, 6])
    dirty = x.detach().clone()
    dirty[0, 4, 3] = filler
    gradients = []
    for visits in (x, dirty.requires_grad_()):
        out = layer.steps(visits, times)
        gradients.append(torch.autograd.grad(out[:, :4].sin().sum(), [visits, *layer.parameters()]))
    assert out.isnan().any(2).tolist() == [[False] * 4 + [True] * 2, [False] * 6]
    torch.testing.assert_close(*gradients)
    assert not gradients[0][0][:, 4:].any()


def test_compiles_once_and_there_a_bad_time_spoils_only_later_steps():
    layer = make(causal=True, time_bias=True)
    compiled = torch.compile(layer.steps, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True), torch.no_grad():
        torch.compiler.reset()
        for x, times, lengths in (batch([8, 2]), batch([5, 5, 5, 0])):
            clean = layer.steps(x, times, lengths)
            torch.testing.assert_close(compiled(x, times, lengths), clean)
        times[:3, 3] = torch.tensor([torch.nan, torch.inf, -1])
        out = compiled(x, times, lengths)
    torch.testing.assert_close(out[:, :3], clean[:, :3])
    assert out[:3, 3:].isnan().all()


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(("lengths", "longest"), [([0, 0], 3), ([0, 0], 0), ([], 3)])
def test_no_visits_give_zeros(backend, lengths, longest):
    layer, (x, times, lengths) = make(causal=True), batch(lengths, longest)
    with pytsm.backend(backend):
        layout = layer.lay_out(times, lengths)
        results = layer.steps(x, times, lengths), *layer.attend_last(layout.pack(x), layout)
    assert [result.shape for result in results] == [x.shape, (len(x), 12), (*times.shape, 3)]
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_and_half_weights_survive_a_huge_gap(dtype):
    layer, (x, times, lengths) = make(causal=True), batch([5, 3])
    times[:, 2:] += 1e6
    expected = layer.steps(x, times, lengths)
    with torch.autocast("cpu", dtype):
        assert_near(layer.steps(x, times, lengths), expected, 4 * torch.finfo(dtype).eps)
    half = layer.to(dtype).steps(x.to(dtype), times, lengths)
    assert_near(half, expected, 4 * torch.finfo(dtype).eps)


def test_the_clocks_origin_does_not_matter():
    layer, x, times = (
        make(causal=True, time_bias=True),
        torch.randn(1, 3, 12),
        torch.tensor([0, 1, 3]),
    )
    assert torch.equal(layer.steps(x, times + 1_700_000_000), layer.steps(x, times))


def test_a_layer_that_is_not_causal_is_refused():
    with pytest.raises(ValueError, match="causal=True"):
        make().steps(*batch([3]))
