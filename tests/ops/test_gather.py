import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pytsm
from pytsm.ops import backends
from pytsm.ops.gather import gather
from pytsm.training.inputs import ScaledRows


@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 60), st.integers(1, 50)),
    kind=st.sampled_from(["float64", "int64", "datetime64[ms]"]),
    windows=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_batches_equal_the_panels_own(instruction_set, shape, kind, windows, seed):
    rng = np.random.default_rng(seed)
    times = (1_700_000_000_000 + rng.integers(1, 9999, shape[:2]).cumsum(1)).astype(kind)
    lengths = rng.integers(shape[1] + 1, size=shape[0])
    panel = pytsm.Panel.from_array(rng.normal(size=shape), times, lengths)
    panel = panel.windows(3, 2) if windows else panel
    inputs = ScaledRows(panel, panel.static, 0.7, torch.device("cpu"))
    rows = rng.permutation(len(panel))[: rng.integers(len(panel) + 1)]
    with pytsm.backend("reference"):
        wanted = inputs.batch(rows)
    torch.testing.assert_close(
        vars(inputs.batch(rows)), vars(wanted), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(("first", "length"), [(-1, 2), (4, 2), (0, -1)])
def test_a_row_outside_the_table_is_refused(first, length):
    stored = np.zeros((5, 2), np.float32), np.zeros(5), np.array([first]), np.array([length])
    with pytest.raises(ValueError, match="outside"):
        gather(backends.cpu_kernels(), 1.0, *stored, 1.0)
