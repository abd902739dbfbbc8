"""Every fused op on tensors whose memory does not simply hold their values."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import grad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import pytsm
from pytsm import ops
from pytsm.nn import GRUD, TimeAwareAttention
from pytsm.ops import backends
from pytsm.ops.fused import in_plain_memory
from pytsm.ops.linear import linear
from tests.grud_cases import random_inputs

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def grud_case():
    inputs = random_inputs(2, 3, 3, 4)._replace(lengths=torch.tensor([3, 2]))
    return lambda x: ops.grud.grud(inputs._replace(x=x)).output, torch.randn(2, 3, 3)


def attention_case():
    offsets = torch.tensor([0, 2, 5])
    return lambda qkv: ops.ragged_attention(qkv, offsets), torch.randn(5, 3, 2, 4)


def pooling_case():
    offsets = torch.tensor([0, 2, 5])
    rest = [torch.randn(shape) for shape in (5, (2, 3), (2, 2), 4, 6, 6, (3, 6), 3)]
    return lambda hidden: ops.time_aware_pooling(hidden, offsets, *rest)[0], torch.randn(5, 4)


def least_squares_case():
    rest = torch.randn(5, 3), torch.randn(3, 4), torch.randn(3, 4)
    return lambda states: ops.least_squares_attention(states, *rest)[0], torch.randn(5, 4)


def linear_case():
    weight = torch.randn(128, 128) / 16
    return lambda x: linear(x, weight), torch.randn(128, 128)


@pytest.fixture(params=[grud_case, attention_case, pooling_case, least_squares_case, linear_case])
def case(request):
    """A function of one tensor that runs a kernel, and a tensor for it."""
    return request.param()


def assert_as_reference(call):
    found = call()
    with pytsm.backend("reference"):
        assert_close(found, call(), **CLOSE)


# Each gives an unusual tensor, and a plain one with the same values.
UNUSUAL = {
    "zero": lambda t: (torch._efficientzerotensor(t.shape), torch.zeros_like(t)),
    "negated": lambda t: (torch._neg_view(t), -t),
    "sparse": lambda t: (t.to_sparse(), t),
}


@pytest.mark.parametrize("kind", UNUSUAL)
def test_unusual_inputs_and_gradients(case, kind):
    run, x = case
    unusual, plain = UNUSUAL[kind](x)
    assert not in_plain_memory([unusual])
    assert in_plain_memory([plain, None])
    assert_close(run(unusual), run(plain), **CLOSE)
    output = run(x.requires_grad_())
    gradients = UNUSUAL[kind](torch.randn_like(output))
    assert_close(*(grad(output, x, each, retain_graph=True) for each in gradients), **CLOSE)


def test_a_penalty_on_the_gradient_of_an_absolute_value(case):
    """The derivative of ``sign`` reaches the op as a zero tensor without memory."""
    run, x = case

    def penalty_gradient():
        (slope,) = grad((run(x.requires_grad_()) * x.mean()).abs().sum(), x, create_graph=True)
        return grad(slope.square().mean(), x)

    assert_as_reference(penalty_gradient)


def test_batched_gradients(case):
    run, x = case
    output = run(x.requires_grad_())
    upstream = torch.randn(3, *output.shape)
    one_by_one = torch.stack([grad(output, x, each, retain_graph=True)[0] for each in upstream])
    assert_close(grad(output, x, upstream, is_grads_batched=True)[0], one_by_one, **CLOSE)


def test_functional_and_traced_calls(case):
    run, x = case
    assert_close(torch.func.functionalize(run)(x), run(x), **CLOSE)
    graph = make_fx(run, _error_on_data_dependent_ops=False)(torch.zeros_like(x))
    assert_close(graph(x), run(x), **CLOSE)


def test_fake_tensors():
    layer, x = GRUD(3, 4), torch.randn(2, 5, 3)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert layer(x)[0].shape == (2, 5, 4)


@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True}], ids=str)
def test_vectorized_jacobian_of_grud(options):
    layer, x = GRUD(3, 4, **options), torch.randn(2, 3, 3)
    x[0, 1] = torch.nan

    def run(x):
        output, state = layer(x, lengths=[3, 2])
        return output, state.hidden, state.last

    jacobian = torch.autograd.functional.jacobian
    wanted = jacobian(run, x)
    for strategy in ("reverse-mode", "forward-mode"):
        assert_close(jacobian(run, x, vectorize=True, strategy=strategy), wanted, **CLOSE)


def test_gradient_penalty_on_the_attention_layer():
    layer, times = TimeAwareAttention(16).eval(), torch.rand(2, 5).cumsum(1)
    x = torch.randn(2, 5, 16, requires_grad=True)

    def penalty_gradient():
        (slope,) = grad(layer(x, times)[0].abs().sum(), x, create_graph=True)
        return grad(slope.square().sum(), x)

    assert_as_reference(penalty_gradient)


def test_a_binding_refuses_a_tensor_without_memory():
    x = torch._efficientzerotensor((4, 16))
    buffers = {"x": x, "weight": torch.zeros(16, 16), "out": torch.empty(4, 16)}
    with pytest.raises(ValueError, match="'x' has no memory"):
        backends.module("baseline").linear_forward(buffers, 4, 16, 16, 1)
