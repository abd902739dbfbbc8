import numpy as np
import pandas as pd
import pytest

import pytsm

VALUES = np.random.default_rng(0).normal(size=(2, 30, 2))


@pytest.mark.parametrize(
    "times", [np.arange(30) * 60, pd.date_range("2024", periods=30, freq="min", tz="CET")]
)
def test_each_column_shows_its_window(times):
    panel = pytsm.Panel.from_array(VALUES, times, ids=["$a", "b$"], variables=["u", "v"])
    windows = panel.windows(10, 5)
    found = windows[[6, 2]].spans().assign(query=1, rank=[1, 2], distance=[0, 3])
    for history in panel, windows:
        figure = pytsm.plot.hits(windows, found, history, query=1, variables=["v"])
        shown = [ax.lines[-1].get_ydata() for ax in figure.axes]
        expected = [VALUES[0, 5:15, 1], VALUES[1, 5:15, 1], VALUES[0, 10:20, 1]]
        np.testing.assert_allclose(shown, expected, rtol=1e-6)
    figure.draw_without_rendering()
    with pytest.raises(ValueError, match="history lacks series 'b"):
        pytsm.plot.hits(windows, found, panel[0], query=1)
    with pytest.raises(ValueError, match="variables names 'w'"):
        pytsm.plot.hits(windows, found, panel, variables=["w"])
