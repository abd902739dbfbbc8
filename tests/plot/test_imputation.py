import io

import numpy as np
import pandas as pd
import pytest

import pytsm
from pytsm.missingness import fill, hide


def test_a_series_shows_its_own_values_fills_and_hidden_values():
    x = np.random.default_rng(0).normal(size=(3, 20, 1))
    times = pd.date_range("2024-03-01", periods=20, freq="h", tz="Europe/Paris")
    truth = pytsm.Panel.from_array(x, times, variables=["$cost_$"])
    hidden = hide(truth, 0.4, random_state=0)
    filled = fill(hidden, "linear")
    figure = pytsm.plot.imputations(hidden, filled, truth=truth, draws=[filled, truth], row=1)
    lines = {line.get_label(): line.get_ydata() for line in figure.axes[0].lines}
    np.testing.assert_array_equal(lines["filled"], filled[1].values[:, 0])
    np.testing.assert_array_equal(
        np.fmax(lines["observed"], lines["hidden"]), truth[1].values[:, 0]
    )
    figure.savefig(io.BytesIO())


def test_a_table_shows_histograms_of_columns_with_gaps():
    table = pd.DataFrame({"whole": [1.0, 2, 3, 4], "gappy": [1, np.nan, 3, 3], "text": [*"abab"]})
    (ax,) = pytsm.plot.imputations(table, fill(table, "median")).axes
    assert ax.get_title("left") == "gappy"
    assert [bars.get_data().values.tolist() for bars in ax.patches] == [[1 / 3, 2 / 3], [0, 1]]
    with pytest.raises(ValueError, match="no gaps"):
        pytsm.plot.imputations(table[["whole"]], table[["whole"]])
