import pytest
import torch

import pytsm
from pytsm.nn.hitanet import HiTANet

HISTORIES = [[["a", "b"], [], ["c"]], [], [["b", "c", "d"]]]


def batch(histories=HISTORIES):
    visits = pytsm.Visits.from_lists(histories).select(list("abcd"))
    return tuple(torch.from_numpy(array) for array in visits.batch()[:4])


@pytest.fixture
def model():
    return HiTANet(4, 3, width=8, heads=2, time_features=3, query_size=3)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_visit_is_the_sum_of_its_codes(model, backend):
    torch.nn.init.normal_(model.embedding.bias)
    _, _, times, lengths = inputs = batch()
    counts = torch.zeros(3, 3, 4)
    counts[0, 0, :2] = counts[0, 2, 2] = counts[2, 0, 1:] = 1
    x = counts @ model.embedding.weight + model.embedding.bias
    pooled, weights = model.attention.explain(x, times, lengths)
    with pytsm.backend(backend):
        torch.testing.assert_close(model(*inputs), (model.head(pooled), weights))


def test_second_derivatives_through_the_reference(model):
    model, inputs = model.double(), batch()

    def logits(weight):
        return torch.func.functional_call(model, {"embedding.weight": weight}, inputs)[0]

    with pytsm.backend("reference"):
        assert torch.autograd.gradgradcheck(logits, model.embedding.weight, fast_mode=True)


def test_compiles_and_runs_on_the_meta_device(model):
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for inputs in (batch(), batch([*HISTORIES, [["a"]] * 7])):
        torch.testing.assert_close(compiled(*inputs), model(*inputs))
    assert model.to("meta")(*(tensor.to("meta") for tensor in batch()))[0].shape == (3, 3)


def test_bad_input_is_named(model):
    codes, offsets, times, lengths = batch()
    with pytest.raises(ValueError, match=r"codes must lie in 0\.\.3, but one is 4"):
        model(codes + 1, offsets, times, lengths)
    with pytest.raises(ValueError, match="offsets must rise"):
        model(codes, offsets[:-1], times, lengths)
    with pytest.raises(ValueError, match="lengths add up to 9 visits, but 4 are given"):
        model(codes, offsets, times)
