"""Reading ten million rows, beside pandas and Polars: time and peak memory."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import polars  # noqa: F401 - so that no timing includes its import
import pytest

import pytsm
from benchmarks.measure import peak_memory, race
from benchmarks.tables import pivoted, pivoted_by_polars, write
from pytsm.data import read_panel, stream_panels

ROWS = 10_000_000


def with_pytsm(path):
    panel = read_panel(path)
    return panel.nbytes, int(panel.lengths.sum())


def with_pandas(path):
    return 0, len(pivoted(path))


def with_polars(path):
    return 0, len(pivoted_by_polars(path))


def streamed(path):
    return 0, sum(len(panel) for panel in stream_panels(path, size=25, stride=12))


def measured(read, path):
    results, start = [], time.perf_counter()
    peak = peak_memory(lambda: results.append(read(path)))
    return time.perf_counter() - start, peak, *results[0]


def in_new_process(call, *arguments):
    """So that no allocator holds memory from an earlier call."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(call, *arguments).result()


@pytest.mark.parametrize(
    ("shape", "shuffled", "suffix"),
    [
        ("full", False, ".csv"),
        ("clinical", False, ".csv"),
        ("clinical", True, ".csv"),
        ("sparse", False, ".csv"),
        ("clinical", False, ".parquet"),
        ("wide", False, ".parquet"),
        ("wide", False, ".csv"),
    ],
)
def test_ten_million_rows(tmp_path, report, shape, shuffled, suffix):
    path = in_new_process(write, tmp_path, shape, shuffled, suffix, ROWS)
    seconds, peak, size, steps = in_new_process(measured, with_pytsm, path)
    row = {"pytsm, s": seconds, "peak, MB": peak / 1e6, "peak / result": peak / size}
    if shape != "sparse":  # its pivot would take 200 GB
        for peer, read in ("pandas", with_pandas), ("Polars", with_polars):
            peer_seconds, peer_peak, _, peer_steps = in_new_process(measured, read, path)
            assert steps == peer_steps
            row |= {f"{peer}, s": peer_seconds, f"{peer} peak, MB": peer_peak / 1e6}
    path.unlink()
    report("Reading 10M rows", file=path.name, **row)


@pytest.mark.parametrize("rows", [ROWS // 10, ROWS])
def test_stream(tmp_path, report, rows):
    path = in_new_process(write, tmp_path, "wide", False, ".parquet", rows)
    seconds, peak, _, windows = in_new_process(measured, streamed, path)
    path.unlink()
    assert windows == rows // 100 * 7
    report("Streaming windows", rows=rows, seconds=seconds, **{"peak, MB": peak / 1e6})


def test_physionet(benchmark, report, public_data):
    def read():
        return pytsm.datasets.read_physionet2012(public_data / "physionet2012", "a")

    report("PhysioNet set A", seconds=race(benchmark, {"pytsm": read}, seconds=1)["pytsm"])


def test_batch(benchmark, report):
    import torch  # here, to keep it out of the processes above

    panel, _ = pytsm.datasets.simulate_icu(4000)
    rows = np.random.default_rng(0).permutation(len(panel))[:32]
    series = torch.from_numpy(panel.values).split(panel.lengths.tolist())

    def padded():
        return torch.nn.utils.rnn.pad_sequence([series[row] for row in rows], True, np.nan)

    np.testing.assert_array_equal(panel.batch(rows).x, padded())
    times = race(benchmark, {"Panel.batch": lambda: panel.batch(rows), "pad_sequence": padded})
    report("A batch of 32 simulated stays, µs", **{name: 1e6 * t for name, t in times.items()})
