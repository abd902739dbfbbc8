import gzip
import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from pytsm.data import match_labels, read_labels, read_panel, read_table, read_visits
from pytsm.data.reading import cursor

NAN = np.nan
CLEAN = """id,time,variable,value
007,2024-03-01 08:00,HR,80.5
007,2024-03-01 08:00,Na,1400.25
007,2024-03-13 21:30,HR,0
010,2024-03-02 00:00,Na,-3
"""


def assert_clean(panel):
    assert panel.ids.tolist() == ["007", "010"] and panel.variables == ("HR", "Na")
    assert panel.lengths.tolist() == [2, 1]
    times = np.array(["2024-03-01T08:00", "2024-03-13T21:30", "2024-03-02"], "M8[ns]")
    assert_array_equal(panel.times, times)
    assert_array_equal(panel.values, [[80.5, 1400.25], [0, NAN], [NAN, -3]])


def clean_frame():
    return pd.read_csv(io.StringIO(CLEAN), dtype={"id": str}, parse_dates=["time"])


def with_dates(spelling):
    return clean_frame().to_csv(index=False, date_format=spelling)


SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
SAVED_AS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": SEMICOLONS,
    "thousands points": SEMICOLONS.replace("1400", "1.400"),
    "thousands spaces": SEMICOLONS.replace("1400", "1\N{NO-BREAK SPACE}400"),
    "thousands commas": CLEAN.replace("1400.25", '"1,400.25"'),
    "minus sign": CLEAN.replace(",-3", ",\N{MINUS SIGN}3"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": "Ward 4, March\n\n" + CLEAN,
    "padded title": "sep=;\nWard 4;;;\n;;;\n" + SEMICOLONS,
    "empty rows": CLEAN.replace("\n010", "\n\n,,,\n  \n010") + ",\n\n",
    "header case and spaces": CLEAN.replace("id,time,variable", " ID ,Time,VARIABLE "),
    "spaces": CLEAN.replace(",", ", "),
    "quoted after spaces": CLEAN.replace(",HR,", ', "HR",'),
    "trailing separators": CLEAN.replace("\n", ",\n").replace("value,", "value"),
    "row numbers": clean_frame().to_csv(),
    "unsorted": clean_frame().iloc[[2, 3, 1, 0]].to_csv(index=False),
    "repeats": CLEAN.replace("80.5", "80") + "007,2024-03-01 08:00,HR,81\n",
    "missing values": CLEAN
    + "".join(f"010,2024-03-03,HR,{gap}\n" for gap in ["", "NA", "n/a", "NULL", "NaN", "?", "-"]),
    **{
        spelling: with_dates(spelling)
        for spelling in [
            *("%Y-%m-%dT%H:%M:%S.%f", "%Y/%m/%d %H:%M", "%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p"),
            *("%d.%m.%Y %H:%M:%S", "%d-%b-%y %H:%M", "%a, %B %d, %Y %H:%M", "%Y%m%d%H%M%S"),
        ]
    },
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it(file, form):
    assert_clean(read_panel(file(SAVED_AS[form]), "id", "time", "variable", "value"))
    assert_clean(read_panel(file(SAVED_AS[form])))


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        lambda frame: frame.set_index(["id", "time"]),
        lambda frame: frame.astype({"id": "category", "value": "Float32", "time": object}),
        lambda frame: frame.astype(str),
        pa.Table.from_pandas,
        pl.from_pandas,
        lambda frame: pl.from_pandas(frame).cast({"variable": pl.Categorical}).lazy(),
        lambda frame: frame.pivot(index=["id", "time"], columns="variable", values="value"),
    ],
)
def test_frames(convert):
    frame = clean_frame()
    assert_clean(read_panel(convert(frame)))
    pd.testing.assert_frame_equal(frame, clean_frame())


def test_gzip_parquet_globs_and_folders(file, tmp_path):
    assert_clean(read_panel(file(gzip.compress(CLEAN.encode()), "it's [1].csv.gz")))
    assert_clean(read_panel(file(CLEAN.encode("utf-16")), encoding="utf-16"))
    frame = clean_frame()
    frame[:1].to_csv(tmp_path / "part-2", index=False)
    frame[1:3].iloc[:, ::-1].to_csv(tmp_path / "part-3", sep=";", decimal=",", index=False)
    frame[3:].to_parquet(tmp_path / "part-10")
    assert_clean(read_panel(tmp_path / "part-*"))
    frame.to_parquet(tmp_path / "history", partition_cols=["id"])
    assert_clean(read_panel(tmp_path / "history"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "Title\n\n" + CLEAN.replace("-3", "<0.1"),
            r"table.csv, line 7, column 'value': '<0.1'.*missing=",
        ),
        (CLEAN.replace("-3", "1e60"), "line 5.*too large"),
        (CLEAN.replace("-3", '"3,5"'), "line 5.*decimal mark"),
        ("id;time;x\n1;0;1.234\n", "line 2.*decimal="),
        ('id,time,x\n1,0,"1,234"\n', "line 2.*decimal="),
        (
            "id,time,x\n1,01/01/2024,1\n1,01/02/2024,1\n",
            "table.csv, line 3.*'01/02/2024'.*dayfirst=",
        ),
        ("id,time,x\n1,13/02/2024,1\n1,02/13/2024,1\n", "line 3.*not a time"),
        ("id,time,x\n1,24-01-15,1\n", "time_format="),
        (CLEAN.replace("03-13", "02-30"), "line 4.*not a time"),
        (CLEAN.replace("2024-03-13", "9999-03-13"), "line 4"),
        (CLEAN.replace("21:30", "21:30Z"), "line 2.*timezone="),
        (CLEAN.replace("010", ""), "line 5, column 'id'.*missing"),
        (CLEAN.replace("2024-03-02 00:00", "NA"), "line 5, column 'time'.*missing"),
        (CLEAN.replace("80.5", "80,5"), "line 2: 5 cells"),
        (CLEAN.replace("time", "when"), "no column 'time'.*'when'"),
        ("id,time,x,x\n1,0,1,2\n", "two columns named 'x'"),
        ("id,time,x\n", "no rows"),
        ("", "no header"),
        (CLEAN.replace("HR", "Fréq").encode("cp1252"), "encoding="),
        (CLEAN.encode("utf-16"), "encoding="),
        (b"PAR1 and nothing more", "damaged Parquet"),
    ],
)
def test_what_is_unclear_is_refused_with_its_place(file, text, message):
    with pytest.raises(ValueError, match=message):
        read_panel(file(text))


def test_a_cut_or_misquoted_file_loses_no_rows_silently(file):
    long = CLEAN + "".join(f"010,2024-04-01,HR,{value}\n" for value in range(3000))
    with pytest.raises(ValueError, match=r"table\.csv\.gz"):
        read_panel(file(gzip.compress(long.encode())[:-99], "table.csv.gz"))
    with pytest.raises(ValueError, match="line 2: a quote"):
        read_panel(file('id,time,x,note\n1,0,1,"open\n1,1,2,fine\n'), columns=["x"])
    panel = read_panel(file('id,time,x,note\n1,0,1,5" tube\n1,1,2,"two\nlines"\n'), columns=["x"])
    assert panel.values.tolist() == [[1], [2]]


def test_the_remedies_work(file):
    path = file("id;time;x\n1;01/02/2024;1.234\n1;02/02/2024;<0.1\n1;03/02/2024;-999\n")
    panel = read_panel(path, decimal=",", dayfirst=True, missing=["<0.1", -999])
    assert_array_equal(panel.values[:, 0], [1234, NAN, NAN])
    assert panel.elapsed().tolist() == [0, 86400, 2 * 86400]
    assert read_panel(file("id,time,x\n1,24-01-15,1\n"), time_format="%y-%m-%d").starts[0] == (
        np.datetime64("2024-01-15")
    )


def test_a_marker_of_missing_values_leaves_times_alone(file):
    panel = read_panel(file("id,time,x\n1,0,7\n1,0.5,0\n"), missing=0)
    assert panel.times.tolist() == [0, 0.5] and panel.counts().tolist() == [[1]]


def test_a_header_longer_than_the_csv_modules_limit(file):
    header = ",".join(f"{'sensor' * 30}{number}" for number in range(1000))
    panel = read_panel(file(f"id,time,{header}\n1,0,5{',' * 999}\n"))
    assert len(panel.variables) == 1000 and panel.counts().sum() == 1


def test_the_last_row_can_settle_the_first(file, small_batches):
    rows = "".join(f"{id};01/02/2024;1.234\n" for id in range(20_000))
    panel = read_panel(file(f"id;time;x\n{rows}0;13/02/2024;0,5\n"))
    assert panel.starts[0] == np.datetime64("2024-02-01")
    assert panel[0].values.tolist() == [[1234], [0.5]]
    with pytest.raises(ValueError, match="line 20002"):
        read_panel(file(f"id;time;x\n{rows}0;13/02/2024;high\n"), decimal=".")


@pytest.mark.parametrize(
    ("times", "options", "gap"),
    [
        (["2024-03-31 01:30+01:00", "2024-03-31 03:30+02:00"], {}, 3600),
        (["31/03/2024 01:30 +0100", "31 Mar 2024 01:30 GMT"], {}, 3600),
        (["2024-03-31 01:30", "2024-03-31 03:30"], {"timezone": "Europe/Berlin"}, 3600),
        (["2024-03-31 01:30", "2024-03-31 01:30Z"], {"timezone": "Europe/Berlin"}, 3600),
        (pd.date_range("2024-10-27 02:00+02:00", periods=2, freq="h").tz_convert("CET"), {}, 3600),
        ([20240131, 20240201], {}, 86400),
        ([20240131, 20240201], {"time_format": "number"}, 70),
        (["23:30", "47:30:01"], {}, 86401),
        (["0 days 23:30:00", "1 days 00:00:00"], {}, 1800),
        ([str(2**60), str(2**60 + 1)], {}, 1),
        (["0,5", "2"], {}, 1.5),
    ],
)
def test_gaps_are_true(times, options, gap):
    panel = read_panel(pd.DataFrame({"time": times, "x": [1, 2]}), id=None, **options)
    assert panel.elapsed().tolist() == [0, gap]


def test_an_hour_that_came_twice_is_refused():
    frame = pd.DataFrame({"id": 1, "time": ["2024-10-27 01:30", "2024-10-27 02:30"], "x": 1})
    with pytest.raises(ValueError, match=r"row 1.*daylight saving"):
        read_panel(frame, timezone="Europe/Berlin")
    with pytest.raises(ValueError, match="unknown"):
        read_panel(frame, timezone="Mars/Olympus")


@given(st.integers(0, 999), st.booleans(), st.booleans(), st.sampled_from([1, 7, 400]))
def test_rows_in_any_order_equal_a_pivot(small_batches, seed, wide, ordered, series):
    random = np.random.default_rng(seed)
    count = 1500
    long = pd.DataFrame(
        {
            "id": random.integers(0, series, count),
            "time": random.integers(0, 2000 // series, count) / 2,
            "variable": random.choice(list("abc"), count),
            "value": random.normal(size=count),
        }
    )
    long = long.sort_values(["id", "time"]) if ordered else long
    expected = long.pivot_table("value", ["id", "time"], "variable").loc[long["id"].unique()]
    source = expected.sample(frac=1, random_state=seed) if wide and not ordered else expected
    frame = read_panel(source if wide else long, repeats="mean").by_id(long["id"]).to_frame()
    assert_allclose(frame.to_numpy(), expected.reset_index().to_numpy(), atol=1e-6)


def test_a_wide_table(file):
    path = file("a,id,b,note\n1,x,,hi\n2,y,5,\n,x,,\n3,x,true,\n")
    panel = read_panel(path, time=None, columns=["B", "a"])
    assert panel.variables == ("B", "a") and panel.times.tolist() == [0, 1, 2, 0]
    assert_array_equal(panel.values, [[NAN, 1], [NAN, NAN], [1, 3], [5, 2]])


def test_a_long_tables_other_variables_may_hold_text(file):
    panel = read_panel(
        file(CLEAN + "010,2024-03-02,Rhythm,sinus\n"),
        "id",
        "time",
        "variable",
        "value",
        ["HR", "Na"],
    )
    assert_clean(panel)


def test_thousands_of_sparse_variables_stay_small():
    row = np.arange(20_000)
    panel = read_panel(
        pd.DataFrame({"id": row // 10, "time": row, "variable": row % 5000, "value": row % 2})
    )
    assert len(panel.variables) == 5000 and panel.nbytes < 40 * len(row)
    x = panel.batch([1]).x
    assert x[0, 0, panel.variables.index("10")] == 0 and np.isnan(x).sum() == x.size - 10


def test_static_features(file):
    path = file(
        "id,time,x,age,ward,unit\n1,0,1,50,none,2\n1,1,1,,none,2\n2,0,1,-,Café,4\n3,0,1,7,,\n"
    )
    panel = read_panel(path, static=["age", "ward", "unit"], categorical=["unit"])
    assert panel.variables == ("x",)
    assert panel.static_names == ("age", "ward=Café", "ward=none", "unit=2", "unit=4")
    assert_array_equal(panel.static, [[50, 0, 1, 1, 0], [NAN, 1, 0, 0, 1], [7, *[NAN] * 4]])
    table = pd.DataFrame({"age": [3, 9, 2, 1], "id": [3, 9, 2, 1]})
    assert read_panel(path, columns=["x"], static=table).static.tolist() == [[1], [2], [3]]
    with pytest.raises(ValueError, match="no row for the id 1"):
        read_panel(path, columns=["x"], static=table[:3])
    with pytest.raises(ValueError, match=r"line 3.*'51' differs from '50'"):
        read_panel(file("id,time,x,age\n1,0,1,50\n1,1,1,51\n"), static="age")
    with pytest.raises(ValueError, match=r"line 3.*'>89' is not a number"):
        read_panel(file("id,time,x,age\n1,0,1,50\n2,1,1,>89\n"), static="age")


def test_visits_keep_their_codes_as_text(file):
    rows = (
        "2,20240301,0389\n2,20240105,250.00\n2,20240105,V58\n2,20240105,V58\n1,20240105,NA\n3,,\n"
    )
    visits = read_visits(file("Patient,Date,Code\n" + rows), "patient", "date", "code")
    assert visits.ids.tolist() == [2, 1, 3] and visits.lengths.tolist() == [2, 1, 0]
    assert visits.to_frame()["code"].tolist() == ["250.00", "V58", "0389"]
    assert visits.batch().times[0].tolist() == [0, 56 * 86400]


def test_accents_match_however_they_are_stored(file):
    panel = read_panel(file("id,time,x\nZoë,0,1\nZoe\u0308,1,2\n"))
    assert panel.lengths.tolist() == [2]
    assert match_labels(panel, pd.Series({"Zoe\u0308": 5})).tolist() == [5]


def test_labels_from_a_file(file):
    panel = read_panel(file(CLEAN))
    path = file("Outcomes\nID;died;grade\n010;1;none\n007;0;high\n007;0;high\n", "labels.csv")
    assert match_labels(panel, read_labels(path, label="died")).tolist() == [0, 1]
    assert match_labels(panel, read_labels(path, label="grade")).tolist() == ["high", "none"]
    assert read_labels(path).shape == (2, 2)
    assert match_labels(panel, pl.DataFrame({"id": ["010", "007"], "y": [1, 0]})).tolist() == [0, 1]


def test_a_plain_table(file):
    path = file("Survey;;;\nzip;n ;x;kind\n01234;1 000;0,5;a\n;;;\n99999;NA;2;\n")
    frame = read_table(path)
    assert frame["zip"].tolist() == ["01234", "99999"] and frame["x"].tolist() == [0.5, 2]
    assert frame["n"].dtype == "Int64" and frame["n"].tolist() == [1000, pd.NA]
    assert frame["kind"].isna().tolist() == [False, True]
    gappy = file("a,b\n1,\n,\nNA,NA\n,2\n")
    assert len(read_table(gappy)) == len(read_table(gappy, ["a"])) == 3
    with pytest.raises(ValueError, match=r"line 3.*'<2'"):
        read_table(file("a,b\n1,2\n<2,3\n"))
    with pytest.raises(ValueError, match="no header"):
        read_table(file("1.5,2.5\n3.5,4.5\n"))


def test_a_late_cell_decides_a_column_of_fractions(file, monkeypatch):
    monkeypatch.setattr(cursor, "BATCH_CELLS", 0)
    early = "n,x\n" + "1,401.90\n" * 2000
    assert read_table(file(early + "2,\n"))["x"].tolist()[-2] == 401.9
    for late in ("2,038\n", "2,V10\n" * 600 + "2,E8\n" * 600 + "2,E9\n" * 600 + "3,V1\n3,V2\n"):
        assert read_table(file(early + late))["x"][0] == "401.90"
    with pytest.raises(ValueError, match=r"line 2002.*'high'"):
        read_table(file(early + "2,high\n"))
    with pytest.raises(ValueError, match=r"line 2002.*infinite"):
        read_table(file(early + "2,1e999\n"))


def test_bad_sources_and_arguments(file, tmp_path):
    with pytest.raises(FileNotFoundError):
        read_panel(tmp_path / "none-*.csv")
    with pytest.raises(TypeError, match="source must be"):
        read_panel(np.zeros((2, 2)))
    with pytest.raises(ValueError, match="both variable= and value="):
        read_panel(file(CLEAN), variable="variable")
    with pytest.raises(ValueError, match="two roles"):
        read_panel(file(CLEAN), columns=["value", "id"])


def test_a_formatted_date_past_2261_is_refused(tmp_path):
    (tmp_path / "late.csv").write_text("id,time,a\n1,2000 01 13,1\n1,9999 12 31,2\n")
    with pytest.raises(ValueError, match=r"line 3.*9999 12 31"):
        read_panel(tmp_path / "late.csv", time_format="%Y %m %d")
