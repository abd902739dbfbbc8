import numpy as np
import pytest

from pytsm.ops.filters import (
    BANK_WIDTH,
    FILTERS,
    TAPS,
    THRESHOLDS,
    Banks,
    filters,
    filters_reference,
)
from pytsm.ops.running import StoredRows
from tests.running_cases import Table, random_rows


def compute(function, stored, banks):
    features = np.full((len(stored.firsts), 3 + len(banks.reads) * BANK_WIDTH), -7, np.float32)
    function(stored, banks, features, 3)
    assert np.all(features[:, :3] == -7)
    return features[:, 3:]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("missing", [0, 0.6])
def test_kernel_equals_reference(instruction_set, sparse, missing):
    rng = np.random.default_rng(0)
    banks = Banks(
        np.array([17, 2]),
        np.array([0.5, -1], np.float32),
        np.array([0, 1, 1, 0]),
        np.array([1, 3, 9, 10**12]),
        np.array([0, 27, 4, 0]),
        rng.choice(np.float32([-1, 1]), (4, TAPS, FILTERS)),
        rng.normal(size=(4, THRESHOLDS, FILTERS)).astype(np.float32),
    )
    stored = random_rows(0, sparse=sparse, missing=missing)
    expected = compute(filters_reference, stored, banks)
    np.testing.assert_array_equal(compute(filters, stored, banks), expected)


@pytest.mark.parametrize("function", [filters, filters_reference])
def test_a_filter_for_rises_counts_them(function):
    table = np.array([[11], [12], [np.nan], [11], [15]], np.float32)
    rows = np.zeros(3, np.int64), np.array([5, 3, 0]), np.zeros(3)
    weights = np.zeros((1, TAPS, FILTERS), np.float32)
    weights[:, 0], weights[:, 1] = 1, -1
    thresholds = np.zeros((1, THRESHOLDS, FILTERS), np.float32)
    banks = Banks(
        np.array([0]),
        np.float32([10]),
        np.array([0]),
        np.array([1]),
        np.array([0]),
        weights,
        thresholds,
    )
    shares = compute(function, StoredRows(Table(table), 1, np.arange(5), 1.0, *rows), banks)
    np.testing.assert_allclose(shares[:, 0], [3 / 5, 2 / 3, np.nan])
