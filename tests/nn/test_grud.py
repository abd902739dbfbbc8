"""What ``nn.GRUD`` promises about rows, time and state."""

import io
import math

import pytest
import torch
from torch.testing import assert_close

import pytsm
from pytsm.nn import GRUD
from pytsm.nn.grud import VARIANTS
from tests.grud_cases import gappy

NAN = math.nan
SHAPES = [{}, {"num_layers": 3}, {"bidirectional": True}, {"num_layers": 2, "bidirectional": True}]


@pytest.fixture(params=["auto", "reference"], autouse=True)
def backend(request):
    with pytsm.backend(request.param):
        yield


def probe(variant, weight):
    """A one-unit layer whose output is tanh(0.1 * the input of `weight`)."""
    layer = GRUD(1, 1, variant=variant).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.zero_()
    layer.mean += 4
    layer.bias[1] = 100
    getattr(layer, weight)[2] = 0.1
    return layer


@pytest.mark.parametrize(
    ("variant", "filled"), [("decay", 7), ("mean", 4), ("forward", 10), ("simple", 4)]
)
def test_filled_value(variant, filled):
    layer = probe(variant, "weight_ih")
    if variant == "decay":
        layer.decay_x_weight += math.log(2)
    output, _ = layer(torch.tensor([[[NAN], [10], [NAN]]]))
    assert_close(10 * output.atanh().flatten(), torch.tensor([4.0, 10, filled]))


def test_gaps_count_time_since_the_last_observation():
    x = torch.tensor([[[1], [NAN], [1], [NAN], [NAN]]])
    output, state = probe("simple", "weight_dh")(x, torch.tensor([0, 0.5, 2, 5, 6]))
    assert_close(10 * output.atanh().flatten(), torch.tensor([0, 0.5, 2, 3, 4]))
    assert (state.gap.item(), state.time.item(), state.last.item()) == (4, 6, 1)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("padding", [NAN, 1e30, math.inf])
def test_a_row_ignores_its_batch_and_padding(shape, padding):
    layer, lengths = GRUD(3, 8, **shape), [1, 3, 50, 0]
    x, times = gappy(4, 50, 3)
    for row, length in enumerate(lengths):
        x[row, length:], times[row, length:] = padding, -padding
    output, state = layer(x.requires_grad_(), times, lengths)
    (output.sum() + state.hidden.sum()).backward()
    for row, length in enumerate(lengths):
        solo, solo_state = layer(x[row, None, :length], times[row, None, :length])
        assert_close(output[row, :length], solo[0])
        assert_close([t[row] for t in state], [t[0] for t in solo_state], equal_nan=True)
        assert not output[row, length:].any()
        assert not x.grad[row, length:].any()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


def test_zero_is_an_observation():
    layer = GRUD(3, 8)
    zeros, missing = layer(torch.tensor([[[0.0] * 3], [[NAN] * 3]]))[0]
    assert (zeros - missing).abs().max() > 0.01


def test_mask_hides_values():
    layer, x, mask = GRUD(3, 8), torch.randn(2, 5, 3), torch.rand(2, 5, 3) > 0.5
    wanted = layer(x.masked_fill(~mask, NAN))
    assert_close(layer(x.masked_fill(~mask, math.inf), mask=mask), wanted)
    assert_close(layer(x, mask=mask.float()), wanted)


@pytest.mark.parametrize(
    ("origin", "dtype"),
    [
        (1_700_000_000, torch.float64),
        (1_700_000_000, torch.int32),
        (17 * 10**17, torch.int64),
        (200, torch.uint8),
    ],
)
def test_the_origin_of_the_clock_does_not_matter(origin, dtype):
    layer, (x, _) = GRUD(3, 8, bidirectional=True), gappy(2, 3, 3)
    times = torch.tensor([0, 1, 3])
    assert_close(
        layer(x, (origin + times).to(dtype))[0], layer(x, times.float())[0], rtol=0, atol=0
    )


@pytest.mark.parametrize("clock", ["float", "nanoseconds", "none"])
@pytest.mark.parametrize("layers", [1, 2])
def test_streaming_equals_one_call(clock, layers):
    layer, (x, times) = GRUD(3, 8, num_layers=layers), gappy(2, 100, 3)
    times = {"float": times, "nanoseconds": 17 * 10**17 + (3 * times).long(), "none": None}[clock]
    outputs, state = [], None
    for piece in (slice(0, 0), slice(0, 1), slice(1, 10), slice(10, 100)):
        output, state = layer(x[:, piece], None if times is None else times[:, piece], state=state)
        outputs.append(output)
        torch.save(state, file := io.BytesIO())
        state = torch.load(io.BytesIO(file.getvalue()))
    assert_close((torch.cat(outputs, 1), state), layer(x, times))


def test_gradients_flow_through_the_state():
    layer, (x, times) = GRUD(3, 8, num_layers=2), gappy(2, 10, 3)
    leaves = [x.requires_grad_(), *layer.parameters()]
    streamed = layer.final(x[:, 4:], times[:, 4:], state=layer.final(x[:, :4], times[:, :4]))
    assert_close(
        *(torch.autograd.grad(s.hidden.sum(), leaves) for s in (streamed, layer(x, times)[1]))
    )


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_initial_state_and_final(shape):
    layer, (x, times) = GRUD(3, 8, **shape), gappy(2, 6, 3)
    start = layer.initial_state(2)
    with torch.no_grad():
        assert_close(layer.final(x, times, state=start), layer(x, times)[1])
    hidden = torch.randn(2, layer.output_size, requires_grad=True)
    layer(x, times, state=start._replace(hidden=hidden))[0].sum().backward()
    assert hidden.grad.all()


def test_the_reverse_direction_reads_time_backwards():
    both, one, (x, times) = GRUD(3, 8, bidirectional=True), GRUD(3, 8), gappy(2, 6, 3)
    weights = both.state_dict()
    one.load_state_dict(
        {name: weights.get(f"{name}_reverse", weights[name]) for name in one.state_dict()}
    )
    output, state = both(x, times)
    assert_close(output[..., 8:], one(x.flip(1), -times.flip(1))[0].flip(1))
    assert_close(state.hidden, torch.cat([output[:, -1, :8], output[:, 0, 8:]], 1))


def test_dropout_keeps_one_mask_for_a_sequence():
    layer = probe("mean", "weight_ih")
    layer.dropout = 0.25
    seen = 10 * layer(torch.ones(400, 5, 1))[0].atanh()[..., 0]
    kept = seen[:, :1] > 0.5
    assert_close(seen, (kept / 0.75).expand(-1, 5))
    assert 0.65 < kept.float().mean() < 0.85
    assert_close(10 * layer.eval()(torch.ones(4, 5, 1))[0].atanh(), torch.ones(4, 5, 1))


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_parameter_learns_from_the_start(variant):
    layer = GRUD(3, 8, variant=variant, num_layers=2, bidirectional=True)
    layer(*gappy(8, 9, 3))[0].sum().backward()
    assert all(parameter.grad.all() for parameter in layer.parameters())


def test_nan_in_a_lower_layer_is_not_taken_for_missing_values():
    layer = GRUD(3, 8, num_layers=2)
    torch.nn.init.constant_(layer.bias, NAN)
    assert layer(*gappy(2, 6, 3))[0].isnan().all()


def test_inputs_stay_as_they_were():
    layer, (x, times) = GRUD(3, 8), gappy(2, 6, 3)
    given = (x, times + 100, torch.tensor([2, 6]), layer.final(x, times))
    before = torch.utils._pytree.tree_map(torch.clone, given)
    layer(*given)[0].sum().backward()
    assert_close(given, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": torch.zeros(5, 3)}, ValueError, r"x must have shape \[batch, steps, variables\]"),
        ({"x": torch.zeros(2, 5, 4)}, ValueError, r"x must have shape \[2, 5, 3\]"),
        ({"x": torch.zeros(2, 5, 3).double()}, TypeError, "x is torch.float64"),
        ({"x": torch.zeros(2, 5, 3).long()}, TypeError, "x is torch.int64"),
        ({"x": torch.zeros(2, 5, 3).numpy()}, TypeError, "x must be a tensor"),
        ({"x": torch.zeros(2, 5, 3, device="meta")}, ValueError, "x is on meta"),
        ({"times": torch.zeros(5, 2)}, ValueError, r"times must have shape \[2, 5\]"),
        ({"times": torch.tensor([0, 1, 3, 2, 4])}, ValueError, "backwards at row 0, step 3"),
        ({"lengths": [1.0, 2.0]}, TypeError, "lengths must be integers"),
        ({"lengths": [1]}, ValueError, r"lengths must have shape \[2\]"),
        ({"mask": torch.ones(2, 5)}, ValueError, "mask must have x's shape"),
        ({"state": torch.zeros(2, 8)}, TypeError, "state must be a GRUDState"),
        ({"state": GRUD(3, 8).initial_state(3)}, ValueError, r"hidden must have shape \[2, 8\]"),
        ({"state": GRUD(3, 8, num_layers=2).initial_state(2)}, ValueError, "other layers"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        GRUD(3, 8)(**{"x": torch.zeros(2, 5, 3)} | arguments)
