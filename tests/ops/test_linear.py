import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from pytsm.nn.linear import Linear
from pytsm.ops import backends
from pytsm.ops.linear import linear
from tests.ragged_cases import assert_near, poisoned_buffers

sizes = st.sampled_from([1, 5, 16, 65, 257, 300])


@given(
    rows=st.sampled_from([0, 1, 7, 129, 500]),
    inputs=sizes,
    outputs=sizes,
    biased=st.booleans(),
    frozen=st.sampled_from([None, 0, 1, 2]),
    threads=st.integers(1, 3),
)
def test_the_kernel_matches_torch(
    instruction_set, set_threads, rows, inputs, outputs, biased, frozen, threads
):
    set_threads(threads)
    shapes = [(rows, inputs), (outputs, inputs), (outputs,)][: 2 + biased]
    given = [torch.randn(shape).requires_grad_(i != frozen) for i, shape in enumerate(shapes)]
    leaves, upstream = [t for t in given if t.requires_grad], torch.randn(rows, outputs)
    with poisoned_buffers():
        out = torch.ops.pytsm.linear(*given[:2], given[2] if biased else None, instruction_set)
        actual = out, *torch.autograd.grad(out, leaves, upstream)
    set_threads(1)
    out = functional.linear(*(t.double() for t in given))
    expected = out, *torch.autograd.grad(out, leaves, upstream.double())
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours.detach(), theirs.detach(), 1e-5)


def test_opcheck():
    given = [torch.randn(shape, requires_grad=True) for shape in [(2, 3, 5), (4, 5), (4,)]]
    torch.library.opcheck(torch.ops.pytsm.linear, (*given, backends.choose("cpu")))


def test_the_module_stands_in_for_torchs():
    ours, theirs = Linear(128, 256), torch.nn.Linear(128, 256)
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(50, 4, 128).transpose(0, 1).requires_grad_()

    def curvature(layer):
        (slope,) = torch.autograd.grad(layer(x).relu_().square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), layer.weight)[0]

    torch.testing.assert_close(ours(x), theirs(x))
    assert_near(curvature(ours), curvature(theirs), 1e-5)
    with torch.autocast("cpu"):
        assert torch.equal(ours(x), theirs(x))
    assert torch.equal(ours.double()(x.double()), theirs.double()(x.double()))


def test_a_wrong_shape_gets_torchs_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        linear(torch.ones(500, 100), torch.ones(200, 101))
