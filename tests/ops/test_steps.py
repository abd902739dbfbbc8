import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pytsm.ops import steps


@given(
    lengths=st.lists(st.integers(0, 5), max_size=4),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.int64]),
)
def test_the_kernel_matches_the_reference(lengths, dtype):
    lengths = torch.tensor(lengths, dtype=torch.int64)
    times = (9 * torch.rand(5, len(lengths))).cumsum(0).to(dtype).T
    actual = steps.real_steps(times, lengths, torch.float32)
    expected = steps.reference(times, lengths, torch.float32, None)
    assert actual.faults is None
    assert not expected.faults.any()
    torch.testing.assert_close(actual, expected._replace(faults=None), rtol=0, atol=0)


@given(lengths=st.lists(st.integers(-2, 5), min_size=1, max_size=4), count=st.integers(0, 14))
def test_unread_bad_lengths_make_faults_but_no_bad_index(lengths, count):
    batch, fitting = len(lengths), [min(max(length, 0), 3) for length in lengths]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(steps, "can_read", lambda tensor: False)  # as on a GPU
        found = steps.real_steps(torch.ones(batch, 3), torch.tensor(lengths), torch.float32, count)
    bad = [a != b or count != sum(fitting) for a, b in zip(lengths, fitting, strict=True)]
    assert found.faults.isnan().tolist() == bad
    sizes = {"owners": batch, "places": 3 * batch, "positions": 4}
    for name, size in (sizes | dict.fromkeys(("order", "inverse"), count + batch)).items():
        assert all(0 <= index < size for index in getattr(found, name)), name
