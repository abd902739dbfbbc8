import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytsm.data import read_panel, stream_panels


def history(seed, long, order):
    """One long series among short ones, with gaps and repeated rows."""
    random = np.random.default_rng(seed)
    count = 90
    ids = random.choice(["long", "a", "b", "c"], count, p=[0.7, 0.2, 0.07, 0.03])
    hours = random.choice([0, 1, 2, 15], count, p=[0.4, 0.3, 0.25, 0.05]).cumsum()
    frame = pd.DataFrame({"id": ids, "time": hours.astype("M8[h]").astype("M8[s]")})
    frame["age"] = frame["id"].str.len()
    if long:
        frame["variable"] = random.choice(["x", "y", "z"], count)
    frame["value" if long else "x"] = np.where(random.random(count) < 0.2, np.nan, range(count))
    return frame.sort_values(order, kind="stable")


def rows(panels):
    found = []
    for panel in panels:
        batch = panel.batch()
        found += [
            (id, start, end, *static, np.nan_to_num(x[:length], nan=-1).tolist())
            for id, start, end, static, x, length in zip(
                panel.ids,
                panel.starts.view(int),
                panel.ends.view(int),
                batch.static,
                batch.x,
                batch.lengths,
                strict=True,
            )
        ]
    return sorted(found)


@settings(max_examples=40)
@given(
    st.integers(0, 999),
    st.booleans(),
    st.sampled_from([["time"], ["id", "time"]]),
    st.sampled_from([None, "steps", "hours"]),
    st.integers(1, 9),
    st.integers(1, 9),
    st.sampled_from([3, 7, 20, 1000]),
)
def test_a_stream_gives_the_whole_panels_windows(seed, long, order, unit, size, stride, chunk):
    frame = history(seed, long, order)
    whole = read_panel(frame, static=["age"], repeats="mean")
    shape = {} if unit is None else {"size": size, "stride": stride}
    shape = {name: f"{n}h" for name, n in shape.items()} if unit == "hours" else shape
    stream = stream_panels(frame, static=["age"], repeats="mean", chunk_rows=chunk, **shape)
    assert rows(stream) == rows([whole.windows(**shape) if shape else whole])
    assert stream.rows_read == stream.total_rows == len(frame)
    assert stream.variables == whole.variables


def test_one_series_over_many_files_is_never_held_whole(tmp_path):
    for part in range(12):
        values = np.arange(500 * part, 500 * (part + 1))
        pd.DataFrame({"x": values}).to_parquet(tmp_path / f"part-{part}.parquet", row_group_size=99)
    stream = stream_panels(tmp_path, id=None, time=None, size=50, stride=7, chunk_rows=200)
    for _ in range(2):
        panels = list(stream)
        assert max(len(panel._times) for panel in panels) <= 450
        windows = np.concatenate([panel.batch().x[..., 0] for panel in panels])
        np.testing.assert_array_equal(windows, np.arange(0, 5951, 7)[:, None] + np.arange(50))


def test_rows_out_of_order_are_refused_for_windows_only():
    frame = pd.DataFrame({"id": 1, "time": [*range(1, 20), 0], "x": 1.0})
    with pytest.raises(ValueError, match=r"row 19.*sort the source"):
        list(stream_panels(frame, size=3, chunk_rows=5))
    (whole,) = stream_panels(frame, chunk_rows=5)
    assert whole.times.tolist() == list(range(20))


def test_windows_three_centuries_apart():
    frame = pd.DataFrame({"id": 1, "time": ["1804-01-01", "2104-01-01", "2104-06-01"], "x": 1.0})
    stream = stream_panels(frame, size="30D", chunk_rows=1)
    assert rows(stream) == rows([read_panel(frame).windows("30D")]) and len(rows(stream)) == 3
