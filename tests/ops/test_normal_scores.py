import numpy as np
import pytest

from pytsm.ops.normal_scores import KNOTS, Curves, normal_scores, normal_scores_reference


@pytest.mark.parametrize(("rows", "columns", "folded"), [(0, 3, 1), (131, 37, 19), (5, 16, 0)])
def test_kernel_equals_reference(instruction_set, rows, columns, folded):
    rng = np.random.default_rng(0)
    knots = np.sort(rng.integers(-8, 8, (KNOTS, columns)), axis=0).astype(np.float32)  # with ties
    curves = Curves(knots, np.cbrt(knots), rng.random(folded, np.float32))
    table = rng.choice(
        np.float32([np.nan, -np.inf, 3e38, *np.arange(-9, 9, 0.25)]), (rows, columns)
    )
    scores = normal_scores(table, curves)
    assert scores.shape == (rows, columns + folded)
    np.testing.assert_allclose(scores, normal_scores_reference(table, curves), atol=1e-5)
    assert not scores[:, :columns][np.isnan(table)].any()
