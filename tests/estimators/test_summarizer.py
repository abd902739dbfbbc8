import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline

import pytsm

TABLE = pd.DataFrame(
    {
        "id": ["a", "a", "a", "b"],
        "time": pd.Timestamp("2024-01-01") + pd.to_timedelta([0, 1, 7, 2], unit="h"),
        "hr": [60, 90, 72, np.nan],
        "sbp": [120, np.nan, np.nan, 100],
        "age": [50, 50, 50, 70],
    }
)
PANEL = pytsm.read_panel(TABLE, id="id", time="time", static=["age"])


def test_features_are_named_and_know_nothing_of_the_future():
    table = pytsm.Summarizer(windows=["6h"]).fit_transform(PANEL.each_step())
    assert list(table.index) == list(zip(TABLE["id"], TABLE["time"], strict=True))
    np.testing.assert_array_equal(table["hr_max"], [60, 90, 90, np.nan])
    np.testing.assert_array_equal(table["hr_max_6h"], [60, 90, 72, np.nan])
    np.testing.assert_array_equal(table["sbp_since_last"], [0, 3600, 7 * 3600, 0])
    np.testing.assert_array_equal(table["age"], TABLE["age"])


def test_new_rows_are_matched_by_name():
    summarizer = pytsm.Summarizer(statistics=["mean"]).fit(PANEL)
    expected = summarizer.transform(PANEL)
    assert list(expected)[:2] == ["hr_mean", "sbp_mean"]
    pd.testing.assert_frame_equal(summarizer.transform(PANEL.select(["sbp", "hr"])), expected)
    assert summarizer.transform(PANEL[:0]).shape == (0, expected.shape[1])
    with pytest.raises(ValueError, match="datetimes"):
        summarizer.transform(np.zeros((1, 3, 2)))


def test_codes_are_counted():
    summarizer = pytsm.Summarizer().fit(pytsm.Visits.from_lists([[["a"], ["b"]]], [[0, 9]]))
    table = summarizer.transform(pytsm.Visits.from_lists([[["new", "b"], ["b"]]], [[0, 4]]))
    assert table[["a_count", "b_count", "b_since_first"]].to_numpy().tolist() == [[0, 2, 4]]


def test_shapes_let_a_linear_model_tell_rhythms_apart():
    rng, y = np.random.default_rng(0), np.arange(60) % 2
    x = np.sin(np.arange(80) * (0.7 + 0.2 * y[:, None]) + 7 * rng.random((60, 1)))[..., None]
    pipeline = make_pipeline(pytsm.Summarizer(statistics=[]), RidgeClassifier())
    assert pipeline.set_output(transform="pandas").fit(x[:20], y[:20]).score(x[20:], y[20:]) == 1


@pytest.mark.parametrize(
    "options", [{"statistics": ["median"]}, {"windows": [-1]}, {"windows": "6h"}, {"shapes": 10}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        pytsm.Summarizer(**options).fit(PANEL)
