"""Labels among the inputs, and new data that is not like the training data."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import pytsm
from pytsm import Panel
from pytsm.features.scaling import Scaling

VARIABLES = ["HR", "GCS", "Glucose"]


def stays(count, seed=0, lacking=(), static=None, scale=1, hours=1):
    rng = np.random.default_rng(seed)
    x = rng.normal([80, 12, 130], [10, 2, 25], (count, 24, 3)) * scale
    x[rng.random(x.shape) < 0.5] = np.nan
    x[rng.random(count) < 0.02, :, 1] = x[..., lacking] = np.nan
    return Panel.from_array(x, hours * np.arange(24), variables=VARIABLES, static=static)


def quick(**options):
    return pytsm.GRUDClassifier(hidden_size=4, n_members=1, max_epochs=1, **options)


@pytest.fixture(scope="module")
def scaling():
    return Scaling.fit(stays(300))


def test_a_variable_that_all_new_series_lack_is_refused():
    model, lacking = quick().fit(stays(300), np.arange(300) % 2), stays(1500, 1, lacking=[1])
    for X in (lacking, lacking[:30], lacking.select(["HR", "Glucose"]), np.asarray(lacking)):
        with pytest.raises(ValueError, match=r"lacks the variables 'GCS'.*allow_absent=\['GCS'\]"):
            model.predict_proba(X)
    first_hours = Panel.from_array(np.asarray(lacking)[:, :2], variables=VARIABLES)
    for X in (lacking[:29], lacking.until(1), lacking.windows(20), first_hours):
        assert len(model.predict(X)) == len(X)
    assert len(model.set_params(allow_absent=["gcs"]).predict(lacking)) == 1500


@given(st.integers(1, 999), st.sampled_from([1, 3, 30, 200]))
def test_data_like_the_training_data_passes_in_silence(scaling, seed, count):
    with warnings.catch_warnings(action="error"):
        assert len(scaling.match(stays(count, seed))) == count


@pytest.mark.parametrize("count", [1, 2000])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale": [1, 1, 1 / 18]}, r"'Glucose' runs from \d\.\d+ to .* ran from \d\d\.\d+ to 1"),
        ({"hours": 60}, "time between steps runs from 60 to 60 in X, and ran from 1 to 1"),
    ],
)
def test_another_unit_is_named_with_both_ranges(scaling, count, change, message):
    with pytest.warns(UserWarning, match=message):
        scaling.match(stays(count, 1, **change))


def test_a_static_feature_keeps_its_kind():
    def matched(fitted, given):
        panels = [stays(2, static=pd.DataFrame(columns)) for columns in (fitted, given)]
        return Scaling.fit(panels[0]).match(panels[1]).static.tolist()

    classes = {"unit=3": [1, 0], "unit=4": [0, 1]}
    for same in ({"unit": [4.0, 3.0]}, {"Unit=4.0": [1, 0], "Unit=3.0": [0, 1]}):
        assert matched(classes, same) == [[0, 1], [1, 0]]
    assert matched({"unit": [1, 2]}, classes) == [[3], [4]]
    with pytest.raises(ValueError, match="was a number in training, and X has 'ICU'"):
        matched({"unit": [1, 2]}, {"unit=ICU": [1, 0], "unit=3": [0, 1]})


def test_a_new_category_is_refused_or_taken_as_unknown():
    def wards(icu, values):
        return stays(
            4, static=pd.DataFrame({f"ward={icu}": values, "ward=ER": 1 - np.array(values)})
        )

    model = quick().fit(wards("ICU", [1, 1, 0, 0]), [0, 1, 0, 1])
    with pytest.raises(ValueError, match=r"'ward' has the classes 'MICU'.*unknown_categories"):
        model.predict(wards("MICU", [1, 0, 0, 0]))
    assert len(model.predict(wards("MICU", [1, 0, 0, 0])[1:])) == 3
    assert_array_equal(
        model.set_params(unknown_categories="ignore").predict_proba(wards("MICU", [1, 0, 0, 0])),
        model.predict_proba(wards("ICU", [np.nan, 0, 0, 0])),
    )


def test_a_label_among_the_inputs_is_refused():
    panel, died = stays(60), np.arange(60) % 2
    as_variable = panel.with_values(np.c_[panel.values, died.repeat(24)], [*VARIABLES, "flag"])
    as_static = stays(60, static=pd.DataFrame({"flag=no": 1 - died, "flag=yes": died}))
    for X in (as_variable, as_static, as_variable.each_step()):
        for y in (died, np.array(["lived", "died"])[died]):
            with pytest.raises(ValueError, match=r"'flag.*equals the label.*allow_label_input"):
                quick().fit(X, pd.Series(y))
    with pytest.raises(ValueError, match="'hr' has the name of the label"):
        quick().fit(panel, pd.Series(died, name="hr"))
    assert quick(allow_label_input=True).fit(as_variable, died).history_
    assert quick().fit(as_variable[:29], died[:29]).history_


def test_a_variable_may_be_forecast_from_its_own_past():
    panel = stays(60)
    later = pd.Series(np.nanmean(np.asarray(panel)[:, 12:, 0], axis=1), name="HR")
    assert pytsm.Regressor(n_members=1, max_epochs=1).fit(panel.until(11), later).history_


def test_a_static_code_that_nobody_has_is_zero():
    sex = pd.DataFrame({"GENDER//F": [1, 1, 0, 0], "GENDER//M": [0, 0, 1, 1]})
    model = quick().fit(stays(4, static=sex), [0, 1, 0, 1])
    women = stays(4, static=sex[["GENDER//F"]])[:2]
    assert_array_equal(model.predict_proba(women), model.predict_proba(stays(4, static=sex)[:2]))
