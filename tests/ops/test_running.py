import numpy as np
import pytest

from pytsm.ops.running import OVERALL, WINDOWED, StoredRows, running, running_reference
from tests.running_cases import Table, random_rows

SPANS = np.array([2.0, 11.0])
KINDS = len(OVERALL) + len(SPANS) * len(WINDOWED)


def compute(function, stored, chosen=None):
    chosen = np.arange(stored.variables * KINDS) if chosen is None else chosen
    features = np.full((len(stored.firsts), len(chosen) + 1), -7, np.float32)
    function(stored, SPANS, *np.divmod(chosen, KINDS), features)
    assert np.all(features[:, -1] == -7)
    return features[:, :-1]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_kernel_equals_reference(instruction_set, sparse, whole):
    stored = random_rows(1, sparse=sparse, whole=whole)
    some = np.flatnonzero(np.random.default_rng(0).random(stored.variables * KINDS) < 0.08)
    for chosen in (None, some):
        expected = compute(running_reference, stored, chosen)
        np.testing.assert_allclose(compute(running, stored, chosen), expected, 1e-5, 1e-6)


@pytest.mark.parametrize("function", [running, running_reference])
def test_worked_example(function):
    table = np.array([[1], [np.nan], [5], [3], [100]], np.float32)
    one = np.ones(1, np.int64)
    stored = StoredRows(
        Table(table), 1, np.array([0, 1, 4, 8, 10]), 1.0, 0 * one, 4 * one, one * 1.0
    )
    overall = [3, 3, 1, 3, 1, 5, 1, -2, 2, 0.25, 9]
    recent, longer = [1, 3, 3, 3, 3], [3, 3, 1, 5, np.nan]
    np.testing.assert_allclose(compute(function, stored)[0], overall + recent + longer)


def test_a_long_series_is_shared_between_threads(set_threads):
    stored = random_rows(2, steps=40, variables=2, rows=20_000)
    stored.firsts[:] = 0
    set_threads(1)
    alone = compute(running, stored)
    set_threads(3)
    np.testing.assert_array_equal(compute(running, stored), alone)


def test_large_values_keep_their_spread():
    stored = random_rows(3, missing=0)
    stored.cells.table[:] += 1e6
    np.testing.assert_allclose(
        compute(running, stored), compute(running_reference, stored), 1e-6, 1e-6
    )


def test_rows_outside_the_storage_are_refused(instruction_set):
    stored = random_rows(4)
    with pytest.raises(ValueError, match="outside the steps"):
        compute(running, stored._replace(lengths=stored.lengths + 1))
