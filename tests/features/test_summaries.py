import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytsm.data import Panel, Visits
from pytsm.features.summaries import KINDS, Summaries


def fitted(data, **options):
    return Summaries.fit(data, KINDS, most_shapes=128, **options)


def random_series(seed, missing, steps=24):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(5, steps, 3)).astype(np.float32)
    x[rng.random(x.shape) < missing] = np.nan
    return x, np.cumsum(rng.uniform(0.1, 2, (5, steps)), axis=1)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.sampled_from([0, 0.05, 0.7]), st.floats(0, 25))
def test_a_row_depends_on_neither_its_future_nor_other_rows(seed, missing, now):
    x, times = random_series(seed, missing)
    panel = Panel.from_array(x, times)
    summaries = fitted(panel)
    expected = summaries.transform(panel.at(range(5), now))

    future = times > now
    other = Panel.from_array(np.where(future[..., None], 9, x), times + 3 * future)
    among_others = other.at(np.tile(range(5), 3), np.repeat([now, now + 5, now / 2], 5))
    np.testing.assert_array_equal(summaries.transform(among_others)[:5], expected)


@pytest.mark.parametrize("missing", [0, 0.5])
def test_each_step_and_at_agree_on_any_origin_of_the_clock(missing):
    x, times = random_series(0, missing)[0], np.arange(24) * 0.1
    panel = Panel.from_array(x, times)
    summaries = fitted(panel, windows=[0.3])
    late = Panel.from_array(x, times + 1e5)
    rows = late.at(np.repeat(range(5), 24), np.tile(times + 1e5, 5))
    np.testing.assert_allclose(
        summaries.transform(rows), summaries.transform(panel.each_step()), 1e-5, 1e-5
    )


def test_codes_are_described_by_how_often_and_when():
    visits = Visits.from_lists([[["a"], ["a", "b"], ["b"]], [["b"]]], [[0, 10, 30], [5]])
    summaries = fitted(visits, windows=[15])
    features = summaries.transform(visits.at([0, 1], [32, 1]))
    table = dict(zip(summaries.names, features.T, strict=True))
    assert not any("mean" in name or name.endswith("a_last") for name in table)
    np.testing.assert_array_equal(table["a_count"], [2, 0])
    np.testing.assert_array_equal(table["a_since_last"], [22, np.nan])
    np.testing.assert_array_equal(table["b_count_15"], [1, 0])
    np.testing.assert_array_equal(table["row_duration"], [32, 0])


def test_the_commonest_variables_get_the_room():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 10, 300)).astype(np.float32)
    x[..., :-2][rng.random((40, 10, 298)) > 0.01] = np.nan
    summaries = fitted(Panel.from_array(x), most_statistics=100)
    assert len(summaries.statistics) == 100
    assert len(summaries.names) == len(summaries.sources) == summaries.width
    assert {"x299_trend", "x298_last"} <= set(summaries.names)
