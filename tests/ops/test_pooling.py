import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pytsm.ops.pooling import time_aware_pooling
from tests.ragged_cases import check_op, pooling_inputs


@given(
    lengths=st.lists(st.sampled_from([0, 1, 2, 17, 48, 49, 130]), max_size=4),
    width=st.sampled_from([1, 7, 32, 67]),
    key_size=st.sampled_from([1, 5, 16, 67]),
    features=st.sampled_from([1, 6, 16, 67]),
)
def test_the_kernel_matches_the_reference(instruction_set, lengths, width, key_size, features):
    check_op("pooling", lengths, width=width, key_size=key_size, features=features)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    check_op("pooling", [7, 20], dtype=dtype)


def test_weights_sum_to_one_even_when_scores_are_extreme():
    inputs = pooling_inputs([4, 60, 0])
    for name in ("hidden", "query", "gate", "ages"):
        inputs[name] *= 1e4
    pooled, weights = time_aware_pooling(**inputs)
    for rows in (slice(0, 4), slice(4, 64)):
        torch.testing.assert_close(weights[rows].sum(0), torch.ones(3))
    assert pooled.isfinite().all()
    assert not pooled[2].any()


@pytest.mark.parametrize("name", [name for name in pooling_inputs([1]) if name != "offsets"])
def test_a_wrong_shape_is_named(name):
    inputs = pooling_inputs([3, 2])
    with pytest.raises(ValueError, match=f"^{name} must"):
        time_aware_pooling(**inputs | {name: inputs[name][None]})
