import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytsm.ops.running_pooling import running_pooling
from tests.ragged_cases import assert_near, check_op, prepared, running_pooling_inputs


@given(
    lengths=st.lists(st.sampled_from([0, 1, 2, 17, 130]), max_size=4),
    width=st.sampled_from([1, 7, 32, 67]),
)
def test_the_kernel_matches_the_reference(instruction_set, lengths, width):
    check_op("running_pooling", lengths, width=width)


def test_a_long_sequence_with_extreme_scores_ends_on_the_exact_means():
    inputs = running_pooling_inputs([50_000])
    inputs["scores"] *= 30
    inputs["fades"] /= 1000
    hidden, _, scores, fades, shares = prepared(inputs, wide=True).values()
    weights = shares[-1] * scores.softmax(0) + (1 - shares[-1]) * fades.cumsum(0).softmax(0)
    assert_near(running_pooling(**inputs)[-1], weights @ hidden, 1e-5)


@pytest.mark.parametrize("name", ["hidden", "scores", "fades", "shares"])
def test_a_wrong_shape_is_named(name):
    inputs = running_pooling_inputs([3, 2])
    with pytest.raises(ValueError, match=f"^{name} must"):
        running_pooling(**inputs | {name: inputs[name][None]})
