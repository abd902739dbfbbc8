"""Cohorts, origins, occurrences, timed labels and MEDS."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import pytsm
from pytsm.data import match_labels, read_labels, read_panel, read_visits, stream_panels
from pytsm.features.scaling import Scaling

NAN = np.nan
EVENTS = """id,time,variable,value
7,2024-03-01 06:00,HR,70
7,2024-03-02 08:00,HR,80
7,2024-03-02 08:01,HR,90
9,,HR,1
8,2024-03-05 12:00,pH,7.5
"""
ADMITTED = pd.Series(pd.to_datetime(["2024-03-01 08:00", "2024-03-05 00:00", None]), [7, 8, 3])


def test_a_day_after_admission_keeps_the_patient_without_events(file):
    options = {"ids": [8, 3, 7], "origin": ADMITTED}
    for panel in read_panel(file(EVENTS), **options), *stream_panels(file(EVENTS), **options):
        assert panel.ids.tolist() == [8, 3, 7] and panel.lengths.tolist() == [1, 0, 3]
        assert (panel.times / np.timedelta64(1, "m")).tolist() == [720, -120, 1440, 1441]
        assert panel.at(panel.ids, "24h").lengths.tolist() == [1, 0, 2]
    visits = read_visits(file(EVENTS), code="variable", **options)
    assert visits.at([7, 3], "24h").lengths.tolist() == [2, 0]


def test_an_origin_among_numbers_and_zones(file):
    origin = pd.Series({"a": 0.5})
    assert read_panel(file("id,time,x\na,2,1\n"), origin=origin).times.tolist() == [1.5]
    path, origin = file("id,time,x\na,2024-03-31 04:00,1\n"), pd.Series({"a": "2024-03-31 01:00"})
    panel = read_panel(path, origin=origin, timezone="Europe/Berlin")
    assert panel.times[0] == np.timedelta64(2, "h") and panel.timezone is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ids": [7, 8], "origin": ADMITTED[:1]}, "line 6.*'8' has no time in origin"),
        ({"ids": [7], "origin": pd.Series([ADMITTED[7]] * 9)}, "row numbers"),
        ({"ids": [7], "origin": ADMITTED.set_axis([7, 7, 3])}, "id 7 two times"),
        ({"ids": [7], "origin": pd.Series({7: 1.0})}, "origin does not fit"),
        ({"ids": [7], "origin": pd.Series({7: pd.Timestamp("1700")})}, "292 years"),
        ({"ids": ["007", "8"]}, "leading zeros"),
        ({"ids": ["a", "b"]}, "spell them alike"),
        ({"ids": [7, None]}, "no missing one"),
    ],
)
def test_a_cohort_that_does_not_fit_is_refused(file, options, message):
    with pytest.raises(ValueError, match=message):
        read_panel(file(EVENTS), **options)


def test_static_features_follow_the_cohort(file):
    path = file("id,time,x,age\n1,0,1,50\n2,0,1,60\n")
    assert_array_equal(read_panel(path, static=["age"], ids=[5, 2]).static, [[NAN], [60]])
    ages = pd.DataFrame({"id": [1, 2, 5], "age": [50, 60, 70]})
    assert read_panel(path, columns=["x"], static=ages, ids=[5, 2]).static.tolist() == [[70], [60]]


def test_labels_with_times(file):
    panel = read_panel(file(EVENTS), skip_incomplete=True)
    path = file("id;when;sick\n7;13.03.2024 08:00;1\n7;01.03.2024 08:00;0\n", "labels.csv")
    y = read_labels(path, time="when")
    assert y.index.names == ["id", "time"] and y.name == "sick"
    assert match_labels(panel.at(7, ["2024-03-01 08:00", "2024-03-13 08:00"]), y).tolist() == [0, 1]
    path = file("id,time,sick\n7,1,1\n7,,0\n,2,1\n,,\n")
    with pytest.raises(ValueError, match=r"line 4.*skip_incomplete="):
        read_labels(path, time="time")
    assert read_labels(path, time="time", skip_incomplete=True).to_dict() == {(7, 1): 1}


def test_an_occurrence_is_never_a_one_among_values(file):
    path = file("id,time,variable,value\n1,0,K,4\n1,1,K,\n1,1,flu,\n1,1,flu,\n")
    for panel in read_panel(path, occurrences=True), *stream_panels(path, occurrences=True):
        assert panel.variables == ("K", "K:occurred", "flu")
        assert_array_equal(panel.values, [[4, NAN, NAN], [NAN, 1, 1]])
    chosen = read_panel(path, "id", "time", "variable", "value", ["flu", "K"], occurrences=True)
    assert_array_equal(chosen.values, [[NAN, 4], [1, NAN]])
    assert read_panel(path, occurrences=True, repeats="sum").values[1, 2] == 2
    assert read_panel(path).lengths.tolist() == [1]


def test_many_codes_without_values_need_a_choice(file):
    codes = "".join(f"1,{n},code{n},\n" for n in range(30))
    path = file(f"id,time,variable,value\n1,0,HR,60\n1,1,HR,61\n{codes}")
    for read in read_panel, lambda path: list(stream_panels(path)):
        with pytest.raises(ValueError, match=r"30 codes.*occurrences=True"):
            read(path)
    assert read_panel(path, occurrences=False).counts().sum() == 2
    assert read_panel(path, occurrences=True).counts().sum() == 32
    one_patient = pd.DataFrame({"id": 1, "time": [0, 1], "HR": 60} | dict.fromkeys(range(30), NAN))
    assert read_panel(one_patient.melt(["id", "time"])).counts().sum() == 2


@pytest.fixture
def meds(tmp_path):
    day = pd.Timestamp("2024-01-01")
    schema = pa.schema(
        {
            "subject_id": pa.int64(),
            "time": pa.timestamp("us"),
            "code": pa.string(),
            "numeric_value": pa.float32(),
            "text_value": pa.large_string(),
        }
    )
    shards = {
        "train/0": [
            (1, None, "GENDER//F", None, None),
            (1, None, "HEIGHT", 170, None),
            (1, None, "RACE", None, "other"),
            (1, pd.Timestamp("1804-01-01"), "MEDS_BIRTH", None, None),
            (1, pd.Timestamp("2104-01-01"), "LAB//K", 4, None),
        ],
        "held_out/0": [(2, None, "GENDER//M", None, None), (2, day, "LAB//K", None, "lysed")],
    }
    for name, rows in shards.items():
        (path := tmp_path / "data" / f"{name}.parquet").parent.mkdir(parents=True)
        pq.write_table(pa.table(list(map(list, zip(*rows, strict=True))), schema=schema), path)
    (tmp_path / "metadata").mkdir()
    splits = pd.DataFrame({"subject_id": [1, 2, 3], "split": ["train", "held_out", "held_out"]})
    splits.to_parquet(tmp_path / "metadata" / "subject_splits.parquet")
    labels = {"subject_id": [2, 1], "prediction_time": day, "boolean_value": [True, False]}
    pd.DataFrame(labels | {"float_value": NAN}).to_parquet(tmp_path / "labels.parquet")
    return tmp_path


def test_meds_events_static_rows_and_splits(meds):
    panel = pytsm.read_meds(meds).by_id([1, 2])
    assert panel.variables == ("LAB//K", "LAB//K:occurred", "MEDS_BIRTH")
    assert_array_equal(panel.values, [[NAN, NAN, 1], [4, NAN, NAN], [NAN, 1, NAN]])
    assert panel.static_names == ("GENDER//F", "GENDER//M", "HEIGHT", "RACE=other")
    assert_array_equal(panel.static, [[1, 0, 170, 1], [0, 1, NAN, 0]])
    assert round(panel.elapsed()[1] / 86400 / 365.25) == 300
    assert pytsm.read_meds_splits(meds).to_dict() == {1: "train", 2: "held_out", 3: "held_out"}
    held_out = pytsm.read_meds(meds, "held_out")
    assert held_out.lengths.tolist() == [1, 0] and held_out.variables == panel.variables
    assert held_out.static_names == panel.static_names
    with pytest.raises(ValueError, match="'train', 'held_out'"):
        pytsm.read_meds(meds, "test")


def test_meds_labels_and_predictions(meds):
    y = pytsm.read_meds_labels(meds / "labels.parquet")
    assert match_labels(pytsm.read_meds(meds).at([1, 2], "2024-01-01"), y).tolist() == [False, True]
    pytsm.write_meds_predictions(meds / "out.parquet", y, [[0.25, 0.75], [1, 0]])
    table = pq.read_table(meds / "out.parquet")
    assert dict(zip(table.column_names, map(str, table.schema.types), strict=True)) == {
        "subject_id": "int64",
        "prediction_time": "timestamp[us]",
        "boolean_value": "bool",
        "predicted_boolean_value": "bool",
        "predicted_boolean_probability": "float",
    }
    assert list(table.to_pylist()[0].values()) == [2, pd.Timestamp("2024"), True, True, 0.75]
    with pytest.raises(ValueError, match="shape"):
        pytsm.write_meds_predictions(meds / "out.parquet", y, [0.5])


def test_the_mimic_demo_keeps_every_code(public_data):
    path = public_data / "mimic_iv_demo_meds.parquet"
    panel = pytsm.read_meds(path)
    assert len(panel) == 100 and panel.static.sum(axis=0).tolist() == [43, 57]
    events = pd.read_parquet(path).dropna(subset="time")
    events["code"] = events["code"].str.strip()
    assert {name.removesuffix(":occurred") for name in panel.variables} == set(events["code"])
    events = events.assign(value=events["value"].isna()).drop(columns="table").drop_duplicates()
    assert len(panel.measurements().values) == len(events)


def test_a_model_tells_occurrences_from_values_in_new_data(file):
    def read(rows):
        return read_panel(file(f"id,time,variable,value\n{rows}"), occurrences=True)

    scaling = Scaling.fit(read("1,0,K,4\n1,1,K,\n1,1,Na,140\n1,1,flu,\n"))
    with pytest.warns(UserWarning, match="flu:value"):
        matched = scaling.match(read("2,0,K,\n2,0,Na,\n2,0,flu,\n2,0,flu,39\n"))
    assert matched.variables == ("K", "K:occurred", "Na", "flu")
    assert_array_equal(matched.values, [[NAN, 1, NAN, 1]])
