import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pytsm
from pytsm.ops import backends
from pytsm.ops.collapse import collapse, collapse_reference


@pytest.mark.parametrize("backend", ["reference", *backends.instruction_sets()])
def test_only_kept_hits_of_the_same_series_hide_others(backend):
    # Touches the first; overlaps only the hidden second; another series; padding; inside; past k.
    groups = np.array([[0, 0, 0, 1, 2, 0, 3, 4]])
    starts = np.array([[0, 10, 11, 0, 0, 3, 0, 0]])
    ends = np.array([[10, 20, 21, 10, 0, 4, 1, 1]])
    with pytsm.backend(backend):
        kept = collapse(groups, starts, ends, groups != 2, k=4)
    assert np.flatnonzero(kept).tolist() == [0, 2, 3, 6]


@given(st.integers(0, 90), st.integers(1, 90), st.integers(1, 30))
def test_kernel_matches_the_reference(queries, candidates, k):
    rng, shape = np.random.default_rng(k), (queries, candidates)
    groups, starts = rng.integers(-1, 2, shape), rng.integers(-50, 50, shape)
    arguments = groups, starts, starts + rng.integers(0, 15, shape), rng.random(shape) < 0.9, k
    np.testing.assert_array_equal(collapse(*arguments), collapse_reference(*arguments))
