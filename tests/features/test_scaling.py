import numpy as np
import pytest
import torch

from pytsm import Panel
from pytsm.features.scaling import RobustScaler, Scaling
from pytsm.training.inputs import ScaledRows
from tests.estimator_contract import small_cohort


def batch(scaling, X):
    return ScaledRows.of(scaling, X, torch.device("cpu")).batch(np.arange(len(X)))


def test_wild_values_do_not_move_the_scale():
    values = np.random.default_rng(0).normal(7.4, 0.1, 5000).astype(np.float32)
    scaler = RobustScaler.fit([np.append(values, np.float32([735, -3e38, 3e38]))])
    assert (scaler.center[0], scaler.spread[0]) == pytest.approx((7.4, 0.1), abs=0.01)
    assert np.abs(scaler.transform(np.float32([[735], [-3e38], [3e38]]))).max() < 15
    np.testing.assert_allclose(
        scaler.inverse(scaler.transform(values[:, None]))[:, 0], values, 1e-6
    )


def test_rare_constant_tiny_and_absent_columns():
    columns = [[0] * 99 + [1], [0, 0], [5, 5], [1e-30, 3e-30], []]
    scaler = RobustScaler.fit([np.float32(column) for column in columns])
    scaled = scaler.transform(np.float32([1, 1, 10, 1e-30, 1]))
    assert np.all((np.abs(scaled[:4]) > 0.5) & (np.abs(scaled[:4]) < 4))
    assert np.isnan(scaled[4])


def test_units_and_the_clocks_origin_do_not_matter():
    x = np.random.default_rng(0).normal(size=(5, 6, 2))
    hours = np.array([0, 1, 2, 5, 6, 9])
    dates = np.datetime64("2020-01-01") + hours.astype("timedelta64[h]")
    panels = [
        Panel.from_array(x, hours),
        Panel.from_array(1000 * x + 50, 1_700_000_000 + 3600 * hours),
        Panel.from_array(x, dates),
    ]
    first, *others = (batch(Scaling.fit(panel), panel) for panel in panels)
    for other in others:
        torch.testing.assert_close(vars(other), vars(first))


def test_variables_are_matched_by_name():
    panel, _ = small_cohort()
    scaling = Scaling.fit(panel)
    shuffled = panel.select(["c", "a", "b"], static=panel.static_names[::-1])
    torch.testing.assert_close(
        vars(batch(scaling, shuffled)), vars(batch(scaling, panel)), equal_nan=True
    )
    assert batch(scaling, panel[:9].select(["a", "c"])).x[..., 1].isnan().all()
    with pytest.warns(UserWarning, match="lacks the variables 'b'.* has 'bb'"):
        batch(scaling, panel[:9].with_values(panel[:9].values, ["a", "bb", "c"]))


def test_unknown_static_features_are_flagged():
    panel = Panel.from_array(np.ones((3, 2, 1)), static=[[1, 2], [np.nan, 4], [3, 9]])
    scaling = Scaling.fit(panel)
    static = batch(scaling, panel).static
    assert static.shape == (3, scaling.static_size) == (3, 3)
    assert static[1].tolist() == [0, 0, 1]


def test_data_of_another_kind_is_refused():
    x = np.ones((2, 3, 2))
    scaling = Scaling.fit(Panel.from_array(x))
    for other in (x[..., :1], Panel.from_array(x[..., :1])):
        with pytest.raises(ValueError, match=r"1 (columns|variables)"):
            batch(scaling, other)
    with pytest.raises(ValueError, match="times that are numbers"):
        batch(scaling, Panel.from_array(x, np.arange(3).astype("datetime64[D]")))
    with pytest.raises(ValueError, match="lacks the static features 'static0'"):
        batch(Scaling.fit(Panel.from_array(x, static=[[1], [2]])), x)
    with pytest.raises(ValueError, match="no steps"):
        Scaling.fit(Panel.from_array(x, lengths=[0, 0]))
