"""The compiled GRU-D cell against the reference, and the reference against the equations."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pytsm
from pytsm.nn.grud import VARIANTS
from pytsm.ops import backends
from pytsm.ops.grud import grud
from pytsm.ops.grud_reference import reference
from tests.grud_cases import assert_matches_reference, random_inputs, results_and_gradients

NAN = math.nan


def test_reference_follows_the_papers_equations():
    given_ = random_inputs(1, 7, 2, 3, state=False, dropout=False)
    p = given_._make(None if t is None else t.double() for t in given_)
    times = torch.tensor([0, 0.1, 0.6, 1.6, 2.2, 2.5, 3.1], dtype=torch.float64)
    x = [[47, 49, NAN, 40, NAN, 43, 55], [NAN, 15, 14, NAN, NAN, NAN, 15]]
    x = torch.tensor(x, dtype=torch.float64).T / 50
    deltas = [[0, 0.1, 0.5, 1.5, 0.6, 0.9, 0.6], [0, 0.1, 0.5, 1.0, 1.6, 1.9, 2.5]]
    output = reference(p._replace(x=x[None], times=times[None], lengths=None), False).output[0]

    h, last = torch.zeros(3, dtype=torch.float64), p.mean
    w, v, u, b = (weight.chunk(3) for weight in (p.weight_ih, p.weight_mh, p.weight_hh, p.bias))
    for t, delta in enumerate(torch.tensor(deltas, dtype=torch.float64).T):
        m, value = 1 - x[t].isnan().double(), x[t].nan_to_num()
        gx = torch.exp(-torch.relu(p.decay_x_weight * delta + p.decay_x_bias))
        h = h * torch.exp(-torch.relu(p.decay_h_weight @ delta + p.decay_h_bias))
        filled = m * value + (1 - m) * (gx * last + (1 - gx) * p.mean)
        r, z = (torch.sigmoid(w[i] @ filled + v[i] @ m + u[i] @ h + b[i]) for i in (0, 1))
        h = (1 - z) * h + z * torch.tanh(w[2] @ filled + v[2] @ m + u[2] @ (r * h) + b[2])
        last = m * value + (1 - m) * last
        torch.testing.assert_close(output[t], h, rtol=0, atol=1e-12)


@pytest.mark.parametrize("size", [1, 7, 65, 257])
def test_awkward_sizes(instruction_set, size):
    for batch, steps, extras in itertools.product((1, 5), (1, 9), (False, True)):
        assert_matches_reference(random_inputs(batch, steps, 3, size, "decay", *[extras] * 3))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("threads", [1, 3])
def test_variants_over_many_slabs_and_chunks(instruction_set, variant, threads, set_threads):
    set_threads(threads)
    assert_matches_reference(random_inputs(150, 11, 19, 33, variant), variant == "forward")


@pytest.mark.parametrize("variant", ["decay", "simple"])
@pytest.mark.parametrize("sizes", [(60, 9, 37, 64), (7, 30, 150, 85), (2, 70, 65, 325)])
def test_mostly_missing_values_beside_a_full_stretch(instruction_set, variant, sizes):
    """The mask's products are sparse in some chunks and dense in others."""
    inputs = random_inputs(*sizes, variant)
    inputs.x[torch.rand_like(inputs.x) < 0.8] = NAN
    inputs.x[:, 3:6] = 0.5
    assert_matches_reference(inputs)


@pytest.mark.parametrize("threads", [2, 3, 9])
@pytest.mark.parametrize("sizes", [(1, 1, 5, 330), (3, 40, 70, 451)])
def test_threads_that_share_a_wide_cell_change_no_bit(instruction_set, sizes, threads, set_threads):
    inputs = random_inputs(*sizes, ragged=sizes[0] > 1)
    inputs.x[torch.rand_like(inputs.x) < 0.8] = NAN
    set_threads(1)
    alone = results_and_gradients(grud, inputs)
    set_threads(threads)
    torch.testing.assert_close(results_and_gradients(grud, inputs), alone, rtol=0, atol=0)
    assert_matches_reference(inputs)


@pytest.mark.parametrize("sizes", [(7, 1, 21, 270), (39, 1, 999, 37)])
def test_one_step_of_several_rows_on_large_weights(instruction_set, sizes):
    assert_matches_reference(random_inputs(*sizes, ragged=False))


def test_one_long_row_among_short_ones(instruction_set):
    inputs = random_inputs(4, 250, 5, 16)._replace(lengths=torch.tensor([2, 250, 0, 97]))
    assert_matches_reference(inputs)


@given(
    sizes=st.tuples(st.integers(0, 20), st.integers(0, 12), st.integers(1, 70), st.integers(1, 70)),
    variant=st.sampled_from(list(VARIANTS)),
    extras=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    hidden=st.sampled_from([0, 0.9]),
    seed=st.integers(0, 1000),
)
def test_any_shape(instruction_set, sizes, variant, extras, hidden, seed):
    inputs = random_inputs(*sizes, variant, *extras, seed)
    inputs.x[torch.rand_like(inputs.x) < hidden] = NAN
    assert_matches_reference(inputs, variant == "forward")


def test_repeats_exactly(set_threads):
    set_threads(4)
    inputs = random_inputs(40, 20, 17, 48)
    first = results_and_gradients(grud, inputs)
    for _ in range(5):
        torch.testing.assert_close(results_and_gradients(grud, inputs), first, rtol=0, atol=0)


def test_thread_count_may_change_before_backward(set_threads):
    def run(inputs, forward_fill):
        set_threads(3)
        outputs = grud(inputs, forward_fill)
        set_threads(1)
        return outputs

    inputs = random_inputs(40, 20, 17, 48)
    torch.testing.assert_close(
        results_and_gradients(run, inputs), results_and_gradients(grud, inputs)
    )


def test_no_grad_stores_only_the_results(monkeypatch):
    calls = []
    kernels = backends.module(backends.choose("cpu"))
    monkeypatch.setattr(kernels, "grud_forward", lambda buffers, *_: calls.append(buffers) or True)
    inputs = random_inputs(2, 5, 3, 4)
    inputs.weight_ih.requires_grad_()
    with torch.no_grad():
        assert grud(inputs, sequence=False).output.numel() == 0
    assert [(buffers["saved"], buffers["output"]) for buffers in calls] == [(None, None)]


@pytest.mark.parametrize(
    "sizes", [(150, 11, 19, 33), (1, 9, 4, 257), (5, 1, 64, 64), (1, 1, 3, 40)]
)
@pytest.mark.parametrize("variant", ["decay", "simple", "mean"])
def test_bfloat16_products_stay_within_their_rounding(sizes, variant):
    inputs = random_inputs(*sizes, variant, ragged=sizes[0] > 1)
    wanted = results_and_gradients(grud, inputs)
    found = results_and_gradients(torch.autocast("cpu", torch.bfloat16)(grud), inputs)
    for name, tensor in wanted.items():
        # A few of the hidden decay's relus switch, which moves its gradients further.
        tolerance = 0.1 if "decay_h" in name else 0.02
        assert (found[name] - tensor).norm() <= tolerance * tensor.norm(), name


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("x", (1, 2, 0), math.inf, "x is infinite at row 1, step 2, variable 0"),
        ("x", (2, 0, 2), -math.inf, "x is infinite at row 2, step 0, variable 2"),
        ("times", (1, 3), 0, "times runs backwards at row 1, step 3"),
        ("time", (2,), 5000, "times runs backwards at row 2, step 0"),
        ("times", (0, 1), NAN, "times is not finite at row 0, step 1"),
        ("times", (0, 3), math.inf, "times is not finite at row 0, step 3"),
        ("lengths", (1,), 5, "lengths is not between 0 and the number of steps at row 1"),
        ("lengths", (2,), -1, "lengths is not between 0 and the number of steps at row 2"),
    ],
)
def test_bad_values(backend, name, place, value, message):
    inputs = random_inputs(3, 4, 3, 5)._replace(lengths=torch.tensor([4, 4, 4]))
    getattr(inputs, name)[place] = value
    with pytsm.backend(backend), pytest.raises(ValueError, match=message):
        grud(inputs)
    # Where values cannot be read without synchronising, the bad row alone turns to NaN.
    assert reference(inputs, False).hidden.isnan().any(1).tolist() == [
        i == place[0] for i in range(3)
    ]


@pytest.mark.parametrize("name", ["times", "gap", "mean", "keep"])
def test_gradients_that_only_the_reference_gives(name):
    inputs = random_inputs(3, 4, 3, 5)
    leaf = getattr(inputs, name).requires_grad_()
    found, wanted = (
        torch.autograd.grad(run(inputs, False).output.sum(), leaf) for run in (grud, reference)
    )
    assert wanted[0].abs().sum() > 0
    torch.testing.assert_close(found, wanted)


def test_second_derivatives():
    def curvature(run):
        inputs = random_inputs(3, 4, 3, 5)
        weight = inputs.weight_ih.requires_grad_()
        inputs = inputs._replace(x=inputs.x + weight[0])  # one input computed from another
        (slope,) = torch.autograd.grad(
            run(inputs, False).output.square().sum(), weight, create_graph=True
        )
        return slope, *torch.autograd.grad(slope.square().sum(), weight)

    torch.testing.assert_close(curvature(grud), curvature(reference), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("extras", [False, True])
def test_opcheck(extras):
    inputs = random_inputs(3, 4, 3, 5, "decay", *[extras] * 3)
    for tensor in (inputs.x, inputs.weight_hh, inputs.decay_x_weight):
        tensor.nan_to_num_().requires_grad_()
    torch.library.opcheck(torch.ops.pytsm.grud, (*inputs, False, True, False, True, "baseline"))
