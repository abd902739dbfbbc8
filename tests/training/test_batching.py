import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pytsm.training.batching import shuffled_batches, sorted_batches, validation_splits


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=200), st.integers(1, 70))
def test_an_epoch_has_each_row_once(lengths, size):
    rows = np.arange(0, len(lengths), 2)
    for known in (np.array(lengths), None):
        batches = shuffled_batches(rows, size, np.random.default_rng(0), known)
        assert sorted(np.concatenate(batches)) == list(rows)
        assert all(1 <= len(batch) <= size for batch in batches)


def test_one_long_row_does_not_pad_the_rest():
    lengths = np.array([10] * 500 + [100_000])
    batches = shuffled_batches(np.arange(501), 64, np.random.default_rng(0), lengths)
    assert sum(len(rows) * lengths[rows].max() for rows in batches) <= 4 * lengths.sum()
    assert len(batches) <= 8 + 6  # halving 64 rows to set one apart


def test_a_budget_of_steps_bounds_a_batch():
    batches = sorted_batches(np.arange(100), np.full(100, 30), 64, max_steps=400)
    assert 6 < max(map(len, batches)) <= 13


@given(
    st.lists(st.tuples(st.integers(0, 30), st.integers(0, 2)), min_size=1, max_size=100),
    st.floats(0, 0.99),
)
def test_splits_share_no_group(rows, fraction):
    groups, strata = np.array(rows).T
    for training, validation in validation_splits(
        groups, fraction, np.random.default_rng(0), strata, count=3
    ):
        assert len(training)
        assert sorted([*training, *validation]) == list(range(len(rows)))
        assert not set(groups[training]) & set(groups[validation])


def test_splits_are_stratified_and_take_turns():
    strata = np.array([0] * 90 + [1] * 10 + [2])
    splits = validation_splits(np.arange(101), 0.2, np.random.default_rng(0), strata, count=5)
    assert all(np.bincount(strata[held], minlength=3).tolist() == [18, 2, 0] for _, held in splits)
    assert sorted(np.concatenate([held for _, held in splits])) == list(range(100))
