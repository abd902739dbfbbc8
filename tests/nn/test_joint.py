import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from pytsm.nn.joint import JointBinaryEmbedding, correlations
from pytsm.nn.lstm import LSTM


def gappy(batch=4, steps=8, variables=3):
    torch.manual_seed(0)
    x = torch.randn(batch, steps, variables)
    return x.masked_fill(torch.rand_like(x) < 0.3, torch.nan)


def test_correlations_match_pandas_on_pairwise_observed_steps():
    x = gappy(6, 9, 6).double() + 4000
    x[:, :, 0], x[:, :, 1] = 4000.1, torch.nan
    x[0, :, 2] = torch.where(x[0, :, 3].isnan(), 7, 0.3)  # constant only where 3 is observed
    expected = [pd.DataFrame(row.numpy()).corr().fillna(0) for row in x]
    np.testing.assert_allclose(correlations(x), expected, atol=1e-9)


def test_lstm_is_torchs():
    ours, theirs, x = LSTM(3, 5), torch.nn.LSTM(3, 5, batch_first=True), torch.randn(2, 7, 3)
    ours.weights.data = torch.nn.utils.parameters_to_vector(theirs.parameters())
    torch.testing.assert_close(ours(x), theirs(x)[0])


@pytest.mark.parametrize("padding", [torch.nan, 1e30])
def test_a_row_ignores_its_batch_and_padding(padding):
    layer, x, lengths = JointBinaryEmbedding(3, 5, 16).eval(), gappy(), [1, 3, 8, 0]
    for row, length in enumerate(lengths):
        x[row, length:] = padding
    codes = layer(x.requires_grad_(), torch.tensor(lengths))
    codes.sum().backward()
    assert codes.isfinite().all()
    for row, length in enumerate(lengths[:3]):
        torch.testing.assert_close(codes[row], layer(x[row : row + 1, :length])[0])
        assert not x.grad[row, length:].any()


def test_a_mask_equals_nan():
    layer, x = JointBinaryEmbedding(3).eval(), gappy()
    torch.testing.assert_close(layer(x.nan_to_num(9), mask=~x.isnan()), layer(x))


def test_codes_are_centred_on_the_training_mean():
    layer, x = JointBinaryEmbedding(3, 5, 16), gappy(64)
    layer.cnn.eval()  # batch norm has running statistics of its own
    with torch.no_grad():
        for _ in range(80):
            trained = layer(x)
        torch.testing.assert_close(layer.eval()(x), trained, atol=1e-4, rtol=0)
    assert trained.atanh().mean(0).abs().max() < 1e-5


def test_traced_at_one_length_runs_at_another():
    layer, lengths = JointBinaryEmbedding(3, 5, 16).eval(), torch.tensor([8, 2, 5, 1])
    shapes = ({1: torch.export.Dim.DYNAMIC}, None)
    exported = torch.export.export(layer, (gappy(), lengths), dynamic_shapes=shapes).module()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(gappy(), lengths)
    x = gappy(steps=13)
    torch.testing.assert_close(exported(x, lengths), layer(x, lengths))
    with torch.compiler.set_stance("fail_on_recompile"):
        ours = torch.autograd.grad(compiled(x, lengths).sum(), layer.lstm.weights)
    torch.testing.assert_close(
        ours, torch.autograd.grad(layer(x, lengths).sum(), layer.lstm.weights)
    )


def test_works_like_a_torch_layer():
    layer, x = JointBinaryEmbedding(3, 5, 16).eval(), gappy()
    expected = layer(x)
    torch.testing.assert_close(copy.deepcopy(layer)(x.mT.contiguous().mT), expected)
    torch.testing.assert_close(checkpoint(layer, x, use_reentrant=False), expected)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(layer(x).float(), expected, atol=0.02, rtol=0)
    with torch.device("meta"):
        assert JointBinaryEmbedding(3, bits=8)(torch.empty(2, 4, 3)).shape == (2, 8)
    assert torch.autograd.gradgradcheck(
        layer.double(), x[:1].double().nan_to_num().requires_grad_(), fast_mode=True
    )


def test_bad_sizes_are_refused():
    with pytest.raises(ValueError, match="1 to 256 variables"):
        JointBinaryEmbedding(1000)
    with pytest.raises(ValueError, match=r"\[batch, steps, 4\]"):
        JointBinaryEmbedding(4)(gappy())
    with pytest.raises(ValueError, match="lengths"):
        JointBinaryEmbedding(3)(gappy(), torch.tensor([1]))
