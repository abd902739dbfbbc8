"""The one way to draw a dropout mask."""

import pytest
import torch

from pytsm.nn.dropout import Dropout, dropout_mask, using_generator


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.999])
def test_the_rate_is_exact_between_256ths(rate):
    masks = torch.stack([dropout_mask((3, 333), rate, torch.zeros(())) for _ in range(1000)])
    assert masks.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert (masks == 0).double().mean() == pytest.approx(
        rate, abs=0.005 * min(rate, 1 - rate) ** 0.4
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 0), (2, 3, 9)])
def test_rates_of_0_and_1(shape, dtype):
    x = torch.ones(shape, dtype=dtype)
    torch.testing.assert_close(dropout_mask(shape, 0, x), x)
    torch.testing.assert_close(Dropout(1.0)(x), 0 * x)
    assert Dropout(1.0).eval()(x) is x


def test_a_generator_of_ones_own_leaves_the_global_one_alone():
    def draw():
        with using_generator(torch.Generator().manual_seed(5)):
            return Dropout(0.5)(torch.ones(100))

    before = torch.get_rng_state()
    assert torch.equal(draw(), draw())
    assert torch.equal(torch.get_rng_state(), before)
