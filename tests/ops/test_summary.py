import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pytsm
from pytsm.nn.summary import summarize
from pytsm.ops import backends
from pytsm.ops.summary import summary, summary_reference

NAN = float("nan")
BACKENDS = ["reference", *backends.instruction_sets()]


@pytest.mark.parametrize("backend", BACKENDS)
def test_statistics_skip_missing_values_and_padding(backend):
    x = torch.tensor([[[NAN, NAN], [1, NAN], [NAN, NAN], [7, NAN], [4, NAN], [1e30, 1e30]]])
    with pytsm.backend(backend):
        result = summary(x, torch.tensor([5]), segments=2)
    assert result[0, :, 0].tolist() == [4, 4, 1, 7, 6, 4.5, 3, -3, 1.5]
    assert result[0, :, 1].tolist() == [0] * 9


@pytest.mark.parametrize("backend", backends.instruction_sets())
@given(st.integers(0, 40), st.integers(0, 60), st.integers(1, 40), st.floats(0, 1))
def test_kernel_matches_float64(backend, batch, steps, variables, missing):
    rng = np.random.default_rng(0)
    x = torch.tensor(rng.normal(100, 1, (batch, steps, variables))).float()
    x[torch.tensor(rng.random(x.shape) < missing)] = NAN
    for lengths in None, torch.tensor(rng.integers(0, steps + 1, batch)):
        with pytsm.backend(backend):
            result = summary(x, lengths, 1 + steps % 7)
        expected = summary_reference(x.double(), lengths, 1 + steps % 7).float()
        torch.testing.assert_close(result, expected, atol=2e-5, rtol=1e-6)  # float32 near 100


def test_features_of_constant_and_absent_variables_have_finite_gradients():
    x = torch.tensor([[[2.0, NAN, 1], [2, NAN, 3]]], requires_grad=True)
    features = summarize(x)
    features.sum().backward()
    assert features.isfinite().all()
    assert x.grad.isfinite().all()
    assert x.grad[..., 2].all()


def test_op_is_registered_correctly():
    arguments = torch.randn(2, 5, 3), torch.tensor([5, 2]), 2, BACKENDS[-1]
    torch.library.opcheck(torch.ops.pytsm.summary, arguments, test_utils="test_faketensor")
