"""The Retriever's calls on a sensor history of 8 variables, in windows of 32 steps, 4 apart."""

import copy
from functools import partial

import numpy as np
import pytest

import pytsm
from benchmarks.measure import peak_memory, race, seconds_of

WINDOWS = {"size": 32, "stride": 4}


def sensors(count, first=0):
    """Series of 1,000 windows each."""
    steps = np.random.default_rng(first).standard_normal((count, 4028, 8), np.float32)
    ids = [f"sensor {first + i}" for i in range(count)]
    return pytsm.Panel.from_array(np.sin(steps.cumsum(1) / 10), ids=ids)


def fitted(**options):
    model = pytsm.Retriever(max_epochs=2, random_state=0, **options)
    return model.fit(sensors(8).windows(**WINDOWS))


def test_fit(public_data, report):
    cohort = pytsm.datasets.read_physionet2012(public_data / "physionet2012", "a")
    cases = {"PhysioNet A": cohort, "2,000 simulated stays": pytsm.datasets.simulate_icu(2000)}
    cases["1M windows, no labels"] = sensors(1000).windows(**WINDOWS), None
    for name, (X, y) in cases.items():
        report("Retriever.fit", data=name, seconds=seconds_of(partial(pytsm.Retriever().fit, X, y)))


@pytest.mark.parametrize("encoder", ["grud", "none", "attention", "joint"])
def test_encode(encoder, benchmark, report):
    model, windows = fitted(encoder=encoder), sensors(10).windows(**WINDOWS)

    def plain():
        with pytsm.backend("reference"):
            return model.encode(windows)

    assert np.bitwise_count(plain() ^ model.encode(windows)).mean() < 0.01
    times = race(benchmark, {"pytsm": partial(model.encode, windows), "plain torch": plain})
    rates = {f"{name}, windows/s": len(windows) / each for name, each in times.items()}
    ratio = times["plain torch"] / times["pytsm"]
    report("Retriever.encode", encoder=encoder, **rates, ratio=ratio)


@pytest.mark.parametrize("files", [2, 20])
def test_add_from_parquet(files, tmp_path, report):
    paths = [tmp_path / f"{number:02}.parquet" for number in range(files)]
    for number, path in enumerate(paths):
        sensors(100, first=100 * number).to_frame().to_parquet(path, use_dictionary=["id"])
    model, read = fitted(encoder="none"), partial(pytsm.stream_panels, **WINDOWS)
    model.save_history(tmp_path / "sharded")
    cluster, row = copy.copy(model), {}

    def add():
        row["add, s"] = seconds_of(lambda: model.add(read(str(tmp_path / "*.parquet"))))

    row["peak MB"] = peak_memory(add) / 1e6
    row["save, s"] = seconds_of(partial(model.save, tmp_path / "model"))
    row["load, s"] = seconds_of(partial(pytsm.load, tmp_path / "model"))
    row["save_history, s"] = seconds_of(partial(model.save_history, tmp_path / "history"))
    row["open_history, s"] = seconds_of(partial(model.open_history, tmp_path / "history"))
    row["bytes a window"] = (tmp_path / "model").stat().st_size / len(model.index)
    with cluster.open_history(tmp_path / "sharded", cluster=True).index:
        cluster.add_partitions([sensors(1), sensors(1)])  # the workers import pytsm
        row["add_partitions, s"] = seconds_of(partial(cluster.add_partitions, paths, read))
    report("Retriever.add, encoder='none'", windows=len(model.index), **row)
