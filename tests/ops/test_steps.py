import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ragged_cases import check_steps, check_unread_bad_steps


@given(
    lengths=st.lists(st.integers(0, 5), max_size=4),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.int64]),
)
def test_the_kernel_matches_the_reference(lengths, dtype):
    check_steps(lengths, dtype)


@given(lengths=st.lists(st.integers(-2, 5), min_size=1, max_size=4), count=st.integers(0, 14))
def test_unread_bad_lengths_make_faults_but_no_bad_index(lengths, count):
    check_unread_bad_steps(lengths, count)
