"""``nn.GAIN`` against its equations, and under the tools that torch's own layers work with."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pytsm
from pytsm.nn.gain import GAIN
from pytsm.nn.gain_generators import TableGenerator
from pytsm.nn.gain_series import SeriesGenerator

KINDS = ["published", "table", "series"]


def make(kind, **options):
    """Columns: a number, three classes, a number. All weights are random."""
    if kind != "published":
        generator = {"table": TableGenerator, "series": SeriesGenerator}[kind](5, 12, dropout=0.2)
        options |= {"generator": generator, "hide_rate": 0.3}
    layer = GAIN(3, categories=[0, 3, 0], **options)
    for name, parameter in layer.named_parameters():
        if "output" in name or "bias" in name:
            torch.nn.init.normal_(parameter, 0, 0.3)
    return layer


def batch(kind, rows=4, steps=6, dtype=torch.float32):
    x = torch.rand(rows, steps, 3, dtype=dtype)
    x[..., 1] = (3 * x[..., 1]).floor()
    x[torch.rand(x.shape) < 0.3] = torch.nan
    if kind != "series":
        return (x,)
    return x, torch.rand(rows, steps, dtype=dtype).cumsum(1), torch.randint(1, steps + 1, (rows,))


def with_gradients(layer, output):
    weights = [p for name, p in layer.named_parameters() if "generator" in name]
    return output, torch.autograd.grad(output.square().sum(), weights)


@pytest.mark.parametrize("form", ["paper", "code"])
def test_losses_and_gradients_follow_the_equations(form, monkeypatch):
    layer = make("published", hint=form, alpha=7).double().eval()
    x = batch("published", dtype=torch.float64)[0].flatten(0, 1)
    m = (~x.isnan()).double()
    hint, asked = layer.draw_hint(m)
    monkeypatch.setattr(layer, "draw_hint", lambda mask: (hint, asked))

    def network(layers, h):
        return layers[2](layers[1](layers[0](h).relu()).relu())

    x0, wide = x.nan_to_num(), m[:, [0, 1, 1, 1, 2]]
    true = torch.cat([x0[:, :1], F.one_hot(x0[:, 1].long(), 3), x0[:, 2:]], 1)
    out = network(layer.generator.layers, torch.cat([wide * true + (1 - wide) * 0.005, wide], 1))
    xg = torch.cat([out[:, :1].sigmoid(), out[:, 1:4].softmax(1), out[:, 4:].sigmoid()], 1)
    p = network(layer.discriminator, torch.cat([wide * true + (1 - wide) * xg, hint], 1)).sigmoid()
    l_d = -((m * p.log() + (1 - m) * (1 - p).log()) * asked).sum() / asked.sum()
    l_g = -((1 - m) * p.log() * asked).sum() / asked.sum()
    misses = torch.where(torch.tensor([1, 0, 0, 0, 1]) > 0, (xg - true) ** 2, -true * xg.log())
    l_m = (wide * misses).sum() / m.sum()

    losses = layer.losses(x)
    assert_close(tuple(losses[1:]), (l_d, l_g, l_m))
    for part, own in ((layer.discriminator, l_d), (layer.generator, l_g + 7 * l_m)):
        weights = list(part.parameters())
        assert_close(
            *(torch.autograd.grad(v, weights, retain_graph=True) for v in (losses[0], own))
        )


def test_hints():
    mask = (torch.rand(4000, 5) < 0.7).float()
    hint, asked = GAIN(5).draw_hint(mask)
    assert (asked.sum(1) == 1).all() and asked.mean(0).min() > 0.17
    assert_close(hint, torch.where(asked > 0, 0.5, mask))
    hint, asked = GAIN(5, hint="code", hint_rate=0.6).draw_hint(mask)
    assert asked.all() and (hint <= mask).all()
    assert hint.sum() / mask.sum() == pytest.approx(0.6, abs=0.02)


@pytest.mark.parametrize("kind", KINDS)
def test_fills_only_gaps_and_every_weight_learns(kind):
    layer, given = make(kind), batch(kind, 16)[:2]
    filled, seen = layer.eval()(*given), ~given[0].isnan()
    assert torch.equal(filled[seen], given[0][seen])
    assert filled.isfinite().all() and set(filled[..., 1].flatten().tolist()) <= {0, 1, 2}
    layer.train().losses(*given).total.backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in layer.parameters())


@pytest.mark.parametrize("padding", [torch.nan, 1e30])
def test_a_series_depends_on_neither_padding_nor_origin(padding):
    layer, (x, times, _) = make("series").eval(), batch("series", 4, 50)
    lengths, times = torch.tensor([1, 3, 50, 0]), times.double()
    past = torch.arange(50) >= lengths[:, None]
    x[past], times[past] = padding, padding
    filled = layer(x, times + 1.7e9, lengths)
    assert not filled[past].any() and layer.losses(x, times, lengths).total.isfinite()
    for row, length in enumerate(lengths[:3]):
        alone = layer(x[row, None, :length], times[row, :length])
        assert_close(filled[row, :length], alone[0], rtol=1e-4, atol=1e-4)


def test_a_fresh_series_generator_interpolates_in_time():
    layer = GAIN(1, generator=SeriesGenerator(1), hide_rate=0.2)
    x = torch.tensor([torch.nan, 0, torch.nan, 4, torch.nan]).view(1, 5, 1)
    filled = layer(x, torch.tensor([0.0, 1, 2, 5, 9]))
    assert_close(filled.flatten(), torch.tensor([0.0, 0, 1, 4, 4]), rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_compiles_once_and_exports_for_all_sizes(kind):
    torch.compiler.reset()
    layer, first, second = make(kind).eval(), batch(kind, 4, 8), batch(kind, 7, 113)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*first)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(*(with_gradients(layer, run(*second)) for run in (compiled, layer)))
    sizes = {0: torch.export.Dim("rows"), 1: torch.export.Dim("steps")}
    shapes = (sizes, sizes, {0: sizes[0]})[: len(first)]
    program = torch.export.export(layer, first, dynamic_shapes=shapes)
    assert_close(program.module()(*second), layer(*second))


def test_the_losses_compile():
    torch.compiler.reset()
    losses = torch.compile(make("table").losses, fullgraph=True, dynamic=True, backend="eager")
    assert losses(*batch("table")).total.isfinite()


@pytest.mark.parametrize("kind", KINDS)
def test_autocast_checkpoint_copies_and_strides(kind):
    layer, (x, *rest) = make(kind).eval(), batch(kind)
    wanted = with_gradients(layer, layer(x, *rest))
    assert_close(with_gradients(layer, checkpoint(layer, x, *rest, use_reentrant=False)), wanted)
    assert_close(copy.deepcopy(layer)(x.mT.contiguous().mT, *rest), wanted[0])
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert_close(layer(x, *rest)[..., ::2], wanted[0][..., ::2], rtol=0.05, atol=0.05)
            assert layer.losses(x, *rest).total.isfinite()


@pytest.mark.parametrize("kind", KINDS)
def test_meta_device(kind):
    with torch.device("meta"):
        layer = make(kind)
    given = batch(kind)
    assert layer(*(t.to("meta") for t in given)).shape == given[0].shape
    layer.to_empty(device="cpu").apply(lambda m: getattr(m, "reset_parameters", list)())
    assert layer(*given).isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
def test_first_and_second_derivatives_in_float64(kind):
    layer, (x, *rest) = make(kind).double().eval(), batch(kind, 2, 3, torch.float64)
    numbers = torch.tensor([1.0, 0, 1])

    def run(change):
        return layer(x + change * numbers, *rest)

    change = torch.zeros_like(x, requires_grad=True)
    with pytsm.backend("reference"):
        assert torch.autograd.gradcheck(run, change, fast_mode=True)
        assert torch.autograd.gradgradcheck(run, change, fast_mode=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GAIN(3, categories=[0, 2]), "categories"),
        (lambda: GAIN(3, hint="none"), "hint"),
        (lambda: GAIN(3, generator=TableGenerator(3)), "hide_rate"),
        (lambda: GAIN(3, generator=TableGenerator(4), hide_rate=0.2), "input_size=3"),
        (lambda: GAIN(3)(torch.zeros(2, 4)), "shape"),
        (lambda: GAIN(3)(torch.zeros(2, 4, 3), torch.zeros(2, 4)), "SeriesGenerator"),
        (lambda: make("series")(torch.zeros(2, 3)), "series, steps"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
