import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import pytsm
from pytsm.ops import backends
from pytsm.ops.least_squares import MIN_RIDGE, least_squares_attention


def make_inputs(cells, variables, width, dtype=torch.float32, missing=0.2):
    x = torch.randn(*cells, variables, dtype=dtype)
    x[torch.rand(x.shape) < missing] = torch.nan
    weight, bias = torch.randn(2, variables, width, dtype=dtype)
    return [torch.randn(*cells, width, dtype=dtype), x, weight, bias]


def outputs_and_gradients(inputs, dtype=torch.float32, ridge=0.01):
    inputs = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
    outputs = least_squares_attention(*inputs, ridge)
    upstream = [torch.arange(out.numel()).cos().view(out.shape).to(out) for out in outputs]
    return [*outputs, *torch.autograd.grad(outputs, inputs, upstream)]


def assert_matches_float64(inputs, ridge=0.01, tolerance=2e-4):
    exact = outputs_and_gradients(inputs, torch.float64, ridge)
    for got, want in zip(outputs_and_gradients(inputs, ridge=ridge), exact, strict=True):
        assert_close(got.double(), want, rtol=0, atol=tolerance * max(1, want.abs().max().item()))


@pytest.mark.parametrize(("variables", "width"), [(3, 8), (9, 4)])
def test_reference_solves_the_stated_regression(variables, width):
    states, x, weight, bias = make_inputs((5,), variables, width, torch.float64)
    fitted, coefficients = least_squares_attention(states, x, weight, bias, ridge=0.05)
    for cell, seen in enumerate(~x.isnan()):
        basis = torch.tanh(weight * x[cell, :, None] + bias)[seen].T
        shrink = (0.05 * width) ** 0.5 * torch.eye(int(seen.sum()), dtype=torch.float64)
        target = torch.cat([states[cell], states.new_zeros(len(shrink))])
        want = torch.linalg.lstsq(torch.cat([basis, shrink]), target).solution
        assert_close(coefficients[cell, seen], want)
        assert_close(fitted[cell], basis @ want)
        assert not coefficients[cell, ~seen].any()


@pytest.mark.parametrize(
    ("cells", "variables", "width"),
    [((), 1, 1), ((3, 7), 5, 9), ((2, 17), 41, 128), ((33,), 19, 6), ((5,), 300, 16), ((4,), 7, 7)],
)
def test_kernel_matches_float64(instruction_set, cells, variables, width):
    assert_matches_float64(make_inputs(cells, variables, width))


@given(st.integers(1, 40), st.integers(1, 14), st.integers(1, 14), st.sampled_from([0, 0.5, 1]))
def test_kernel_matches_float64_at_any_shape(cells, variables, width, missing):
    torch.manual_seed(cells)
    assert_matches_float64(make_inputs((cells,), variables, width, missing=missing))


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(("variables", "width"), [(40, 64), (64, 40)])
def test_singular_gram_matrices_stay_finite(backend, variables, width):
    states, x, weight, bias = make_inputs((6,), variables, width)
    x[0], x[1], x[2], x[3] = 0, 1, 1e30, torch.nan
    inputs = [states, x, weight[:1].expand_as(weight), bias[:1].expand_as(bias)]
    with pytsm.backend(backend):
        results = outputs_and_gradients(inputs, ridge=MIN_RIDGE)
    assert all(result.isfinite().all() for result in results)
    assert not results[0][3].any()


def test_a_cell_depends_on_no_other_cell_nor_on_the_threads(set_threads):
    inputs = make_inputs((50,), 6, 10)
    set_threads(1)
    alone = outputs_and_gradients(inputs)
    set_threads(3)
    assert_close(outputs_and_gradients(inputs), alone, rtol=1e-5, atol=1e-4)
    inputs[0][::2] = torch.nan
    fitted = least_squares_attention(*inputs)[0]
    assert fitted[::2].isnan().all()
    assert torch.equal(fitted[1::2], alone[0][1::2])


def test_any_strides_and_an_empty_batch():
    inputs = make_inputs((4, 5), 3, 6)
    strided = [tensor.mT.contiguous().mT for tensor in inputs]
    assert_close(outputs_and_gradients(strided), outputs_and_gradients(inputs), rtol=0, atol=0)
    empty = outputs_and_gradients(make_inputs((0, 5), 3, 6))
    assert empty[0].shape == (0, 5, 6)
    assert not empty[-1].any()


def test_backward_follows_the_backend_of_its_forward(instruction_set):
    inputs = [tensor.requires_grad_() for tensor in make_inputs((37,), 5, 8)]
    loss = least_squares_attention(*inputs)[1].square().sum()
    want = torch.autograd.grad(loss, inputs, retain_graph=True)
    with pytsm.backend("baseline"):
        assert_close(torch.autograd.grad(loss, inputs), want, rtol=0, atol=0)


def test_second_derivatives():
    def curvature(dtype):
        inputs = [tensor.detach().to(dtype).requires_grad_() for tensor in start]
        loss = least_squares_attention(*inputs)[0].square().sum()
        slopes = torch.autograd.grad(loss, inputs, create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), inputs)

    start = make_inputs((4,), 3, 5)
    got, want = curvature(torch.float32), curvature(torch.float64)
    assert_close(got, want, rtol=1e-3, atol=1e-3, check_dtype=False)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_autocast_solves_in_float32(backend):
    states, *rest = make_inputs((9,), 4, 8)
    with pytsm.backend(backend):
        want = least_squares_attention(states.bfloat16().float(), *rest)
        with torch.autocast("cpu", torch.bfloat16):
            assert_close(least_squares_attention(states.bfloat16(), *rest), want, rtol=0, atol=0)


def test_opcheck():
    inputs = [tensor.requires_grad_() for tensor in make_inputs((2, 9), 3, 5)]
    torch.library.opcheck(
        torch.ops.pytsm.least_squares, (*inputs, 0.1, True, backends.choose("cpu"))
    )


def test_meta_device():
    inputs = [tensor.to("meta") for tensor in make_inputs((2, 9), 3, 5)]
    assert [out.shape for out in least_squares_attention(*inputs)] == [(2, 9, 5), (2, 9, 3)]


def test_the_basis_is_not_saved_for_backward():
    inputs = [tensor.requires_grad_() for tensor in make_inputs((20, 12), 16, 64)]
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda t: t):
        least_squares_attention(*inputs)
    assert sum(sizes) < 20 * 12 * 16 * 64 / 4


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, torch.zeros(4, 7), r"states must be \[..., 5\]"),
        (1, torch.zeros(3, 3), r"x must be \[4, 3\]"),
        (1, torch.zeros(4, 3, dtype=torch.int64), "x must hold floats"),
        (3, torch.zeros(5), "weight and bias"),
        (4, 0.0, "ridge must be at least"),
    ],
)
def test_bad_arguments_are_named(position, value, message):
    arguments = [*make_inputs((4,), 3, 5), 0.01]
    arguments[position] = value
    with pytest.raises((ValueError, TypeError), match=message):
        least_squares_attention(*arguments)
