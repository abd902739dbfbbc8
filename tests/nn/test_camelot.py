import copy
import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from pytsm.nn.camelot import CAMELOT
from pytsm.nn.camelot_losses import (
    cluster_balance_loss,
    cluster_outcome_loss,
    cluster_separation_loss,
)
from pytsm.nn.least_squares import LeastSquaresAttention
from pytsm.ops.filling import fill_forward

nan = torch.nan


def series(batch=4, steps=8, variables=3):
    x = torch.randn(batch, steps, variables)
    return x.masked_fill(torch.rand(x.shape) < 0.3, nan), torch.linspace(1, steps, batch).long()


def gradients(model, run, *inputs):
    return torch.autograd.grad(run(*inputs)[1].square().sum(), model.attention.parameters())


def total_loss(model, x, lengths):
    logits, y = model(x, lengths).cluster_logits, torch.arange(len(x)) % 2
    outcome = cluster_outcome_loss(logits, model.cluster_outcomes(), y, torch.tensor([0.7, 0.3]))
    return outcome + cluster_balance_loss(logits) + cluster_separation_loss(model.clusters)


@pytest.fixture(params=["lstm", "grud"])
def model(request):
    return CAMELOT(3, 16, n_clusters=4, width=8, encoder=request.param)


def test_filling_never_looks_ahead():
    x = torch.tensor([nan, 1, nan, 3, nan]).view(1, 5, 1)
    assert_close(fill_forward(x).flatten(), torch.tensor([nan, 1, 1, 3, 3]), equal_nan=True)


def test_step_weights_are_renormalised_over_real_steps():
    layer = LeastSquaresAttention(3, 5, max_steps=4)
    layer.step_logits.data = torch.tensor([1.0, 3, 4, 9]).log()
    out = layer(torch.randn(2, 3, 5), torch.randn(2, 3, 3), torch.tensor([2, 0]))
    assert_close(out.pooled[0], 0.25 * out.fitted[0, 0] + 0.75 * out.fitted[0, 1])
    assert not out.pooled[1].any()
    assert not out.coefficients[0, 2].any()


@pytest.mark.parametrize("padding", [nan, 1e30])
def test_a_row_equals_its_solo_run_and_padding_gets_no_gradient(model, padding):
    x, lengths = series()
    past = torch.arange(8) >= lengths[:, None]
    x = x.masked_fill(past[..., None], padding).requires_grad_()
    logits, maps = model(x, lengths).cluster_logits, model.attention_map(x, lengths)
    for row, length in enumerate(lengths):
        solo = x[row : row + 1, :length]
        assert_close(model(solo).cluster_logits[0], logits[row])
        assert_close(model.attention_map(solo)[0], maps[row, :length], rtol=1e-3, atol=1e-3)
    (gradient,) = torch.autograd.grad(logits.sum(), x)
    assert gradient.isfinite().all()
    assert not gradient[past].any()


def test_the_prediction_is_the_clusters_own(model):
    out = model(*series())
    assert_close(out.outcome_logits, model.predictor(model.clusters)[out.cluster_logits.argmax(1)])


def test_the_losses_reach_every_parameter(model):
    total_loss(model, *series()).backward()
    assert [name for name, p in model.named_parameters() if not p.grad.any()] == []


def test_any_module_can_be_the_encoder():
    class Running(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.nan_to_num().cumsum(1))

    model = CAMELOT(3, 8, width=5, encoder=Running(3, 5))
    total_loss(model, *series()).backward()
    assert model.encoder.weight.grad.any()


def test_more_steps_and_variables_than_width_with_constant_and_absent_ones():
    model = CAMELOT(9, 20, width=4)
    x, lengths = series(5, 20, 9)
    x[..., 0], x[..., 1], x[0] = 1.0, nan, nan
    total_loss(model, x, lengths).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert_close(model.attention_map(x, lengths).sum((1, 2)), torch.ones(5))


def test_the_papers_map_normalises_over_steps_and_over_variables():
    model = CAMELOT(3, 4, width=8).double()
    x = torch.randn(1, 4, 3, dtype=torch.float64)
    _, fitted, coefficients = model.attend(x)
    vector = model.clusters[model(x).cluster_logits.argmax()]
    basis = fitted[0]
    gram = basis @ basis.T + 1e-3 * basis.square().sum(1).mean() * torch.eye(4)
    steps = torch.linalg.solve(gram, basis @ vector).abs().softmax(0)
    assert_close(model.attention_map(x)[0], steps[:, None] * coefficients[0].abs().softmax(1))


def test_attributions_add_up_to_the_change_in_the_clusters_logit(model):
    x, lengths = series()
    with torch.inference_mode():
        attribution = model.attribution(x, lengths, points=64)
    logits, baseline = (model(values, lengths).cluster_logits for values in (x, 0 * x))
    change = logits - baseline
    want = (change - change.mean(1, keepdim=True)).gather(1, logits.argmax(1, keepdim=True))
    assert_close(attribution.sum((1, 2)), want[:, 0], rtol=0.02, atol=1e-4)
    assert not attribution[x.isnan()].any()


def test_compiled_and_exported_at_8_steps_runs_at_13(model):
    short, long = series(4, 8), series(5, 13)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*short)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(gradients(model, compiled, *long), gradients(model, model, *long))
    batch, steps = torch.export.Dim("batch"), torch.export.Dim("steps", max=16)
    exported = torch.export.export(model, short, dynamic_shapes=({0: batch, 1: steps}, {0: batch}))
    assert_close(tuple(exported.module()(*long)), tuple(model(*long)))


def test_checkpointing_copies_strides_and_eval_mode_change_nothing(model):
    x, lengths = series()
    want = gradients(model, model, x, lengths)

    def checkpointed(*inputs):
        return checkpoint(model, *inputs, use_reentrant=False)

    assert_close(gradients(model, checkpointed, x, lengths), want)
    twin = copy.deepcopy(model).eval()
    assert_close(gradients(twin, twin, x.mT.contiguous().mT, lengths), want)


def test_autocast_and_float64_agree_with_float32(model):
    x, lengths = series()
    want = model(x, lengths).embedding
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(model(x, lengths).embedding.float(), want, rtol=0.02, atol=0.02)
        total_loss(model, x, lengths).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert_close(model.double()(x.double(), lengths).embedding.float(), want)


def test_second_derivatives_agree_with_float64(model):
    def curvature(model, x):
        x = x.clone().requires_grad_()
        energy = model(x).embedding.square().sum()
        (slope,) = torch.autograd.grad(energy, x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model.attention.weight)[0]

    x = series()[0]
    single = curvature(model, x)
    assert_close(single, curvature(model.double(), x.double()).float(), rtol=1e-3, atol=1e-6)


def test_meta_device(model):
    out = model.to("meta")(*(tensor.to("meta") for tensor in series()))
    assert [part.shape for part in out] == [(4, 8), (4, 4), (4, 2)]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((torch.zeros(2, 17, 3),), "more than max_steps=16; crop"),
        ((torch.zeros(2, 5, 4),), "3 variables"),
        ((torch.zeros(5, 3),), r"\[batch, steps, variables\]"),
        ((torch.zeros(2, 5, 3), torch.tensor([1])), "lengths must be 2 integers"),
    ],
)
def test_bad_inputs_are_named(inputs, message):
    with pytest.raises(ValueError, match=message):
        CAMELOT(3, 16)(*inputs)


def test_outcome_loss_is_the_weighted_expectation_and_learns_unweighted_rates():
    prior, y = torch.tensor([0.8, 0.2]), torch.tensor([0, 0, 0, 0, 1])
    outcomes = torch.tensor([[0.8, 0.2], [0.5, 0.5]]).log()  # weighted: 0.5 and 0.8 of class 1
    loss = cluster_outcome_loss(torch.tensor([[1.0, 3.0]]).log(), outcomes, y[-1:], prior)
    assert loss.item() == pytest.approx(-0.8 * (0.25 * math.log(0.5) + 0.75 * math.log(0.8)))
    rates = outcomes[:1].requires_grad_()
    cluster_outcome_loss(torch.zeros(5, 1), rates, y, prior).backward()
    assert_close(rates.grad, torch.zeros(1, 2))


def test_balance_loss_is_not_fooled_by_undecided_rows():
    undecided = torch.tensor([1e-3, 0, 0]).repeat(30, 1).requires_grad_()
    assert cluster_balance_loss(torch.eye(3).repeat(10, 1)).item() == pytest.approx(-math.log(3))
    loss = cluster_balance_loss(undecided)
    assert loss > -0.3
    loss.backward()
    assert (undecided.grad[:, 0] > 0).all()


def test_separation_loss_is_bounded():
    opposite = torch.tensor([[1.0, 0], [-1, 0]])
    assert cluster_separation_loss(opposite) == cluster_separation_loss(1e6 * opposite) == -4
    assert cluster_separation_loss(torch.ones(3, 2)) == cluster_separation_loss(opposite[:1]) == 0
