import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pytsm import Panel
from pytsm.estimators.camelot.grid import Grid
from pytsm.estimators.camelot.rows import GridRows
from pytsm.training.inputs import ScaledRows


def panel_at(*rows):
    """Each value is its time."""
    lengths = [len(row) for row in rows]
    times = np.array([np.pad(row, (0, max(lengths) - len(row)), "edge") for row in rows])
    return Panel.from_array(times[..., None].astype(float), times, lengths)


def on_grid(grid, panel):
    inputs = ScaledRows(panel, panel.static, 1.0, torch.device("cpu"))
    return GridRows.on(grid, inputs).batch(np.arange(len(panel)))


@pytest.mark.parametrize(
    ("times", "options", "step", "length"),
    [
        ([0], {}, 1, 1),
        (np.arange(10), {}, 1, 10),
        (np.arange(13), {}, 1, 13),
        (np.arange(14), {}, 2, 7),
        (np.arange(48), {}, 4, 12),
        (0.1 * np.arange(8), {}, 0.1, 8),
        ([0, 0.01, 48], {}, 4, 12),
        ([0, 0.01, 48], {"length": 6}, 8, 6),
        ([0, 0.01, 48], {"step": 5}, 5, 10),
        (np.arange(10), {"step": 1, "length": 30}, 1, 30),
    ],
)
def test_the_fitted_grid(times, options, step, length):
    grid = Grid.fit(panel_at(times), **options)
    assert (grid.step, grid.length) == (pytest.approx(step), length)


def test_bins_hold_means_and_the_last_one_takes_its_end():
    panel = panel_at([0, 1, 4, 9, 12], [0, 5])
    batch = on_grid(Grid.fit(panel, 4), panel)
    np.testing.assert_array_equal(batch.x[..., 0], [[0.5, 4, 10.5], [0, 5, np.nan]])
    assert batch.lengths.tolist() == [3, 2]


def test_one_long_series_does_not_squeeze_the_others_into_one_bin():
    grid = Grid.fit(panel_at(*[[0, 0.01, 12]] * 30, [0, 90]))
    assert (grid.step, grid.length) == (1, 90)


@pytest.mark.parametrize("options", [{}, {"length": 12}, {"step": 4}])
@pytest.mark.parametrize("odd", [[0, 1, 9, 8800], [-8760, 0, 1, 9], [0, 1, 9, 2e7]])
def test_a_mistyped_year_does_not_set_the_grid_and_its_series_is_named(odd, options):
    ordinary = [[0, 0.01, 48]] * 7
    panel = panel_at(*ordinary, odd)
    grid = Grid.fit(panel, **options)
    assert grid == Grid.fit(panel_at(*ordinary), **options) and grid.step == 4
    with pytest.warns(UserWarning, match="the series 7 last up to .* mistyped"):
        batch = on_grid(grid, panel)
    np.testing.assert_array_equal(batch.x[7, :3, 0], [0.5, np.nan, 9])


def test_several_odd_series_are_named_but_many_long_ones_are_refused():
    ordinary = [[0, 0.01, 48]] * 30
    grid = Grid.fit(panel := panel_at([0, 800], [0, 90_000], *ordinary))
    assert (grid.step, grid.length) == (4, 12)
    with pytest.warns(UserWarning, match="the series 0, 1 last"):
        on_grid(grid, panel)
    with pytest.raises(ValueError, match=r"panel\.until"):
        on_grid(grid, panel_at(*[[0, 800]] * 10, *ordinary))


def test_a_long_series_does_not_set_the_grid_through_its_many_rows():
    ordinary = [np.arange(0, 49, 2)] * 7
    hours = panel_at(*ordinary, np.arange(0, 800, 2)).each_step()
    grid = Grid.fit(hours)
    assert grid == Grid.fit(panel_at(*ordinary))
    with pytest.warns(UserWarning, match="the series 7 last up to .* the latest stretch"):
        batch = on_grid(grid, hours)
    np.testing.assert_array_equal(batch.x[-1, [0, -1], 0], [753, 797])
    with pytest.raises(ValueError, match="a lookback"):
        on_grid(grid, hours[-9:])


def test_datetimes_get_a_round_step():
    times = np.datetime64("2020-01-01T03:07") + np.array([0, 1, 47 * 60], "m8[m]")
    assert Grid.fit(Panel.from_array(np.zeros((1, 3, 1)), times)).step == 4 * 3600


def test_where_durations_vary_the_last_bin_takes_in_a_somewhat_longer_series():
    grid = Grid.fit(panel_at([0, 1, 8], [0, 5]), 4)
    batch = on_grid(grid, panel_at([0, 5, 11], [0, 6]))
    np.testing.assert_array_equal(batch.x[..., 0], [[0, 8], [0, 6]])
    with pytest.raises(ValueError, match=r"reaches to 12.*panel\.until"):
        on_grid(grid, panel_at([0, 13]))


def test_a_longer_series_is_refused_with_the_remedy():
    grid = Grid.fit(panel_at(np.arange(10)))
    with pytest.raises(ValueError, match=r"series 1 last up to 10.*panel\.windows"):
        on_grid(grid, panel_at(np.arange(10), np.arange(11)))
    with pytest.raises(ValueError, match="give a longer step"):
        Grid.fit(panel_at([0, 1]), 1e-9)


@given(
    st.lists(st.lists(st.integers(0, 500), min_size=1, max_size=9), min_size=1, max_size=4),
    st.sampled_from([1, 0.1, 1 / 60, 1e4]),
    st.sampled_from([0, 1.7e9]),
    st.none() | st.integers(1, 20),
)
def test_a_fitted_grid_holds_its_own_series(rows, unit, origin, length):
    panel = panel_at(*(origin + unit * np.sort(row) for row in rows))
    grid = Grid.fit(panel, length=length)
    batch = on_grid(grid, panel)
    assert batch.x.shape[1] <= grid.length <= (length or 97)
    assert batch.x[np.arange(len(rows)), batch.lengths - 1].isfinite().all()
