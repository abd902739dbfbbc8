"""Files that have two readings, and ordinary files in unusual forms."""

import datetime
import uuid
from decimal import Decimal
from functools import partial

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from pytsm.data import read_labels, read_panel, read_table, read_visits, stream_panels

NAN = np.nan


def streamed(source, **options):
    (panel,) = stream_panels(source, **options)
    return panel


@pytest.fixture(params=[read_panel, streamed])
def read(request):
    return request.param


def lines(text):
    return text.replace(" / ", "\n") + "\n"


def test_a_date_and_a_clock_time_in_two_columns(file, read):
    path = file(lines("Date,Time,co / 2024-03-13,08:00:00,1 / 2024-03-14,08:00:00,11"))
    for columns in None, ["co"]:
        with pytest.raises(ValueError, match=r"time=\["):
            read(path, id=None, columns=columns)
    assert read(path, id=None, time=["Date", "Time"]).elapsed().tolist() == [0, 86400]
    assert read(path, id=None, columns=["co"], repeats="mean").values.tolist() == [[6]]
    path = file(lines("Date;Time;co / 13/03/2024;08.00.00;1 / 13/03/2024;18.30.00;2"))
    with pytest.raises(ValueError, match=r"time=\['Date', 'Time'\]"):
        read(file(path.read_text().replace(".", ":"), "b.csv"), id=None, time="Date", columns="co")
    assert read(path, id=None, time=["Date", "Time"]).elapsed().tolist() == [0, 37800]
    path = file(lines("Date,Time,co / 2024-03-13,08:00,1 / 2024-03-14,09:00,2"))
    with pytest.raises(ValueError, match="unused column 'Date'"):
        read(path, id=None, columns=["co"])
    with pytest.raises(ValueError, match="unused column 'Date'"):
        read_visits(path, id=None, code="co")


@pytest.mark.parametrize("clock", [datetime.time(8, 30), pd.Timedelta("8.5h"), "8:30 am"])
def test_typed_parts_of_a_time(clock):
    frame = pd.DataFrame({"id": [1], "day": pd.Timestamp("2024-03-13"), "at": clock, "code": "x"})
    assert read_visits(frame, time=["day", "at"]).times[0] == np.datetime64("2024-03-13T08:30")


def test_files_without_ids_are_not_merged(file, read):
    paths = [file(lines(f"time,hr / 0,{hr}"), f"{name}.csv") for name, hr in [("a", 60), ("b", 90)]]
    with pytest.raises(ValueError, match=r"file_ids=True.*repeats="):
        read(paths, id=None)
    panel = read(paths, id=None, file_ids=True)
    assert panel.ids.tolist() == ["a", "b"] and panel.values.tolist() == [[60], [90]]
    assert read_labels(paths, label="hr", file_ids=True).to_dict() == {"a": 60, "b": 90}
    paths = [file(lines("time,hr / 0,60"), f"{id}/vitals.csv") for id in (7, 8)]
    assert read(paths, file_ids=True).ids.tolist() == [7, 8]
    assert read(paths, id=None).values.tolist() == [[60]]  # the files overlap, and agree


@pytest.mark.parametrize(("pairs", "others", "fine"), [(10, 0, 1), (11, 198, 1), (11, 197, 0)])
def test_how_many_repeats_are_averaged(read, pairs, others, fine):
    times = [*range(pairs + others), *range(pairs)]
    wide = pd.DataFrame({"id": 1, "time": times, "x": range(len(times))})
    for table in wide, wide.melt(["id", "time"]):
        if fine:
            assert read(table).values[0] == (pairs + others) / 2
        else:
            with pytest.raises(ValueError, match=r"22 rows.*repeats='mean'"):
                read(table)
    assert len(read(pd.concat([wide[:pairs]] * 9)).times) == pairs  # copies are harmless


@given(st.integers(0, 99), st.sampled_from(["mean", "last", "sum"]), st.booleans())
def test_repeats_merge_as_a_groupby_does(small_batches, seed, how, long):
    random = np.random.default_rng(seed)
    wide = pd.DataFrame(random.integers(0, 30, (1200, 3)), columns=["id", "time", "x"])
    panel = read_panel(wide.melt(["id", "time"]) if long else wide, ids=range(30), repeats=how)
    expected = wide.groupby(["id", "time"])["x"].agg(how)
    assert_array_equal(panel.values[:, 0], expected.to_numpy(np.float32))


def times_of(cells, **options):
    frame = pd.DataFrame({"time": cells, "x": range(len(cells))})
    return read_panel(frame, id=None, **options).times


@pytest.mark.parametrize(
    ("cells", "options", "last"),
    [
        (["21/06/29", "21/07/01"], {"time_format": "%y/%m/%d"}, "2021-07-01"),
        (["21/06/29", "21/07/01"], {"dayfirst": True}, "2029-06-21"),
        (["29/06/21", "30/06/21", "01/07/21"], {}, "2021-07-01"),
        (["29-06-21", "01-07-21"], {}, "2021-07-01"),
        (["3/13/24 12:30 AM"], {}, "2024-03-13T00:30"),
        (["Sunday, September 1st, 2024 at 9:30 p.m."], {}, "2024-09-01T21:30"),
        (["13.03.2024", "13.03.2024 24:00"], {}, "2024-03-14"),
        (["13/03/2024 08:00:00,25 GMT-0330"], {}, "2024-03-13T11:30:00.25"),
        (["2024 3 13 8"], {}, "2024-03-13T08"),
        (["20240313T0830"], {}, "2024-03-13T08:30"),
        (["01/01/2024 08:00"], {}, "2024-01-01T08:00"),
        ([1710316800], {"time_format": "unix"}, "2024-03-13T08:00"),
        (["1710316800.5"], {"time_format": "unix"}, "2024-03-13T08:00:00.5"),
        ([1710316800001], {"time_format": "unix_ms"}, "2024-03-13T08:00:00.001"),
    ],
)
def test_dates(cells, options, last):
    assert times_of(cells, **options)[-1] == np.datetime64(last)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["21/06/29", "21/06/30", "21/07/01"], "year first.*time_format="),
        (["21.01.01", "22.06.01", "23.12.01"], "year first"),
        (["23:59:00", "00:00:00"], "midnight.*time_format='duration'"),
        (["00:01", "00:00", "23:59"], "midnight"),
        ([datetime.time(18), datetime.time(7)], "midnight"),
        (["2024-01-01", "9999-12-31"], "out of range"),
        (["2024-01-01", "9999-12-31 23:59:59.9999999"], "out of range"),
        (["13/01/2024", "31/12/9999"], "out of range"),
        (["2024-01-01", "0001-01-01"], "out of range"),
        ([datetime.date(9999, 12, 31)], "out of range"),
    ],
)
def test_doubtful_times_are_refused(cells, message):
    with pytest.raises(ValueError, match=message):
        times_of(cells)


def test_durations(file):
    hours = np.timedelta64(1, "h")
    for cells in (
        ["-01:00:00", "24:00"],
        ["-1 days +23:00:00", "1 days"],
        ["-1 day, 23:00:00", "24:00"],
    ):
        assert (times_of(cells) / hours).tolist() == [-1, 24]
    assert (times_of(["23:00", "00:00"], time_format="duration") / hours).tolist() == [0, 23]
    assert (times_of(["02:00", "01:00"]) / hours).tolist() == [1, 2]
    by_variable = lines("id,time,variable,value / 1,00:00,a,1 / 1,23:00,a,2 / 1,00:00,b,3")
    assert read_panel(file(by_variable)).lengths.tolist() == [2]


def test_unix_times_make_windows():
    frame = pd.DataFrame({"id": 1, "time": 1710316800 + 3600 * np.arange(12), "x": 1})
    with pytest.raises(ValueError, match="time_format='unix'"):
        read_panel(frame).windows("6h")
    assert read_panel(frame, time_format="unix").windows("6h").lengths.tolist() == [6, 6]


def test_parquet_as_other_tools_write_it(tmp_path):
    path, key = tmp_path / "t.parquet", uuid.UUID(int=2**100)
    late = pa.array([datetime.datetime(2024, 1, 1), datetime.datetime(9999, 12, 31)])
    pq.write_table(
        pa.table({"time": late, "x": [1, 2]}), path, use_deprecated_int96_timestamps=True
    )
    with pytest.raises(ValueError, match=r"9999-12-31.*out of range"):
        read_panel(path, id=None)
    assert len(read_panel(path, id=None, missing="9999-12-31", skip_incomplete=True).times) == 1

    ids = pa.array([key.bytes], pa.binary(16))
    for column in ids, ids.cast(pa.uuid()) if hasattr(pa, "uuid") else ids:
        pq.write_table(pa.table({"id": column, "time": [0], "x": [1]}), path)
        assert read_panel(path).ids[0] == read_labels(path).index[0] == str(key)
        assert read_table(path)["id"][0] == str(key)

    frame = pd.DataFrame({"time": 0, "x": [1, 2]}, pd.RangeIndex(5, 9, 2, name="id"))
    frame.to_parquet(path)
    for source in path, pa.Table.from_pandas(frame):
        assert read_panel(source).ids.tolist() == [5, 7]
        assert read_labels(source, label="x").to_dict() == {5: 1, 7: 2}


def test_a_table_with_a_log_is_refused(file, tmp_path):
    file("{}", "lake/_delta_log/0.json")
    pd.DataFrame({"id": [1], "time": 0, "x": 1}).to_parquet(tmp_path / "lake" / "0.parquet")
    for source in "lake", "lake/*.parquet":
        with pytest.raises(ValueError, match="Delta"):
            read_panel(tmp_path / source)


@pytest.mark.parametrize(
    "cells",
    [
        pa.array([Decimal("7.350"), Decimal("1.500")]),
        pd.Series([Decimal("7.350"), 1.5], dtype=object),
        pd.Series([7.35, "1,5"], dtype=object),
    ],
)
def test_typed_numbers_are_never_parsed_as_text(cells):
    make = pa.table if isinstance(cells, pa.Array) else pd.DataFrame
    table = make({"id": [1, 2], "time": [0, 0], "x": cells, "age": cells})
    panel = read_panel(table, static=["age"], decimal=",")
    assert panel.values[0, 0] == panel.static[0, 0] == np.float32(7.35)
    assert read_labels(table, decimal=",")["x"].tolist() == [7.35, 1.5]


def test_spellings_of_one_name(file):
    text = "id,time,variable,value,ward / 21.0,0,heart rate,1,3 / 21,1,heart\xa0rate,2,3.0"
    panel = read_panel(file(lines(text)), static=["ward"], categorical=["ward"])
    assert (panel.ids.tolist(), panel.variables) == ([21], ("heart rate",))
    assert panel.static_names == ("ward=3",)
    assert read_labels(file(lines("id,y / 21.0,1 / 21,1"))).to_dict() == {21: 1}
    codes = read_visits(file(lines("id,time,code / 21.0,0,250 / 21,0,250.0")))
    assert len(codes) == 1 and codes.codes == ("250", "250.0")
    with pytest.raises(ValueError, match="last digits"):
        read_panel(file(lines("id,time,x / 2.02401E+17,0,1")))


def test_no_header_and_spaces(file):
    for text in "112 / 98 / 69", "p1,a,60 / p2,b,61", "2024-01-01,5 / 2024-01-02,6":
        with pytest.raises(ValueError, match="header="):
            read_table(file(lines(text)))
    path, steps = file(lines("112 / 98 / 69")), {"id": None, "time": None}
    assert read_panel(path, header=["hr"], **steps).values.tolist() == [[112], [98], [69]]
    assert read_table(path, header=False)["x0"].tolist() == [112, 98, 69]
    assert read_panel(path, header=True, **steps).variables == ("112",)
    assert list(read_table(file(lines("0,1 / 5,6")))) == ["0", "1"]
    assert list(read_table(file(lines("land,2020,2021 / a,5,6")))) == ["land", "2020", "2021"]
    for text in "1 200 / 2 300", "n  hr / 1 200 /  2   300":
        with pytest.raises(ValueError, match="separator=' '"):
            read_panel(file(lines(text)), **steps)
    assert read_table(file(lines(text)), separator=" ")["hr"].tolist() == [200, 300]
    assert read_table(file(lines("full name / Ann Lee / Bo Li"))).shape == (2, 1)


def test_a_loggers_title_and_units(file, read):
    head = '"TOA5","Site","CR1000" / "TIMESTAMP","RECORD","AirT" / "TS","RN","Deg C" / "","","Avg"'
    path = file(lines(head + ' / "2024-03-13 08:00:00",0,4.5 / "2024-03-13 09:00:00",1,"NAN"'))
    panel = read(path, id=None, time="TIMESTAMP")
    assert panel.variables == ("RECORD", "AirT")
    assert_array_equal(panel.values, [[0, 4.5], [1, NAN]])
    assert read_table(path).shape == (2, 3)
    for units in ",s,1/min", "-,[s],10^9/L":
        assert read(file(lines(f"id,time,x / {units} / a,0,1"))).values.tolist() == [[1]]
    with pytest.raises(ValueError, match="line 2"):  # a row of data, and not of units
        read(file(lines("id,time,x / a,soon,high / a,0,1")))


def test_bounds(file):
    path = file(lines("id;time;x / 1;0;<0,1 / 1;1;> 200 / 1;2;<=0,5 / 1;3;≥7 / 1;4;<9"))
    with pytest.raises(ValueError, match="bounds=True"):
        read_panel(path)
    expected = [0.1, 200, 0.5, 7, NAN]
    assert_array_equal(read_table(path, bounds=True, missing="<9")["x"], expected)
    assert_array_equal(
        read_panel(path, bounds=True, missing="<9").values[:, 0], np.float32(expected)
    )


def test_rows_without_a_time_or_an_id(file, read):
    path = file(lines("id,time,variable,value,unit / 1,0,a,1,mg / 1,,a,2,mg / ,1,a,3,mg"))
    with pytest.raises(ValueError, match="skip_incomplete=True"):
        read(path)
    assert read(path, skip_incomplete=True).values.tolist() == [[1]]
    assert read_visits(path, code="variable", skip_incomplete=True).lengths.tolist() == [1]
    with pytest.raises(ValueError, match="variable= and value="):
        read(file(lines("id,time,test,result,unit / 1,0,a,1,mg")))


@pytest.mark.parametrize("column", ["unit", "Units", "VALUEUOM", "uom"])
def test_a_variable_in_two_units(file, read, column):
    rows = "1,0,glu,90,mg/dL / 1,1,glu,5,mmol/L / 1,2,glu,99,MG/ DL / 1,2,pH,7,"
    path = file(lines(f"id,time,variable,value,{column} / {rows}"))
    for source in path, pd.read_csv(path).astype({column: "category"}):
        with pytest.raises(ValueError, match=r"'glu' has two units, 'mg/dL' and 'mmol/L'.*units="):
            read(source)
        split = read(source, units="split")
        assert split.variables == ("glu (mg/dL)", "glu (mmol/L)", "pH")
        assert_array_equal(split.values, [[90, NAN, NAN], [NAN, 5, NAN], [99, NAN, 7]])
    assert read(path, units="ignore").values[:, 0].tolist() == [90, 5, 99]
    read = partial(read, variable="variable", value="value")
    assert read(path, columns=["pH"]).values.tolist() == [[7]]
    assert read(path, units="split", columns=["glu (mg/dl)"]).values.tolist() == [[90], [99]]
    with pytest.raises(ValueError, match="must name the unit too"):
        read(path, units="split", columns=["glu"])


def test_units_are_compared_across_files(file, read):
    head = "id,time,variable,value"
    first = file(lines(f"{head},unit / 1,0,T,37,°C / 1,0,K,4,mM").encode("cp1252"), "a.csv")
    same = file(lines(f"{head},uom / 2,0,K,5,m m / 2,1,K,6, / 2,2,K,,g / 2,3,K,7,NA"), "b.csv")
    bare = file(lines(f"{head} / 3,0,K,8"), "c.csv")
    assert read([first, same, bare]).values[:, 0].tolist() == [4, 5, 6, 7, 8]
    with pytest.raises(ValueError, match=r"d\.csv, line 2.*'mM' and 'g'"):
        read([first, file(lines(f"{head},unit / 4,0,K,1,g"), "d.csv")])
    with pytest.raises(ValueError, match=r"c\.csv is not one"):
        read([same, bare], units="split")
    wards = file(lines(f"{head},unit / 1,0,K,4,ICU / 2,0,K,5,CCU"))
    assert read(wards, static=["unit"]).static_names == ("unit=CCU", "unit=ICU")


def test_a_workbook(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "ward.xlsx"
    for row in ["Ward 4"], [], ["id", "time", "x"], ["007", datetime.datetime(2024, 3, 1), 1.234]:
        book.active.append(row)
    book.active.append(["007", datetime.datetime(2024, 3, 1, 8), None])
    outcomes = book.create_sheet("outcomes")
    outcomes.append(["id", "died"]), outcomes.append([21, 1])
    book.save(path)
    for decimal in None, ",":
        panel = read_panel(path, decimal=decimal)
        assert panel.ids.tolist() == ["007"] and panel.elapsed().tolist() == [0, 8 * 3600]
        assert_array_equal(panel.values[:, 0], np.float32([1.234, NAN]))
    assert read_labels(path, label="died").to_dict() == {21: 1}
    with pytest.raises(ValueError, match="sheet="):
        read_table(path)
    assert read_table(path, sheet="Outcomes").to_numpy().tolist() == [[21, 1]]


def test_ids_and_codes_stay_as_they_were_typed(file):
    text = "id,record,long,region,code,sex,x / 1,202401150000000001,{0},NA,038.9,M,NA / "
    text += "2,,{0},EU,401.90,NA,1"
    path = file(lines(text.format("9" * 25)))
    for table in read_table(path), read_labels(path):
        assert table.iloc[0].tolist()[-6:-2] == [202401150000000001, "9" * 25, "NA", "038.9"]
        assert table["sex"].isna().tolist() == [False, True]
    table = read_table(file(lines("region,x / NA, / Asia,1")))
    assert table["region"].tolist() == ["NA", "Asia"]
    assert read_table(pl.DataFrame({"region": ["NA", "Asia"]}))["region"].tolist() == ["NA", "Asia"]
    assert read_labels(file(lines("id,y / 1,sick / 2,NA / 3,well"))).index.tolist() == [1, 3]
    panel = read_panel(file(lines("id,time,x,region / 1,0,1,NA / 2,0,1,EU")), static=["region"])
    assert panel.static_names == ("region=EU", "region=NA")


def test_an_hour_that_came_twice_is_not_averaged():
    with pytest.raises(ValueError, match="daylight saving"):
        times_of(["2024-10-27 01:00", "2024-10-27 02:00", "2024-10-27 02:00"])
    assert len(times_of(["2024-10-20 02:00", "2024-10-20 02:00"])) == 1


def test_a_row_of_totals_is_no_series(file):
    path = file(lines("id,x / a,1 / a,2 / Total,3"))
    with pytest.raises(ValueError, match=r"totals.*ids="):
        read_panel(path, time=None)
    assert read_panel(path, time=None, ids=["a"]).values.tolist() == [[1], [2]]
