"""Times every job. ``python -m benchmarks.wide`` runs this, and lays out the results."""

import functools
import gc
import shutil
import tempfile
from pathlib import Path

import pyarrow
import pytest
import torch

from benchmarks.measure import peak_memory, race, seconds_of

pytest.importorskip("faiss")
pytest.importorskip("pypots")

from benchmarks.wide import (
    attention,
    commands,
    estimators,
    events,
    files,
    finding,
    history,
    index,
    layers,
    prediction,
    rows,
)

pytestmark = pytest.mark.filterwarnings("ignore")
CASES = [
    pytest.param(job, size, shape, method, id=f"{job.__name__}-{size}-{shape}-{method}")
    for module in (
        layers,
        prediction,
        attention,
        index,
        history,
        finding,
        estimators,
        rows,
        files,
        events,
        commands,
    )
    for job in module.JOBS
    for size, shape in job.shapes()
    for method in job.methods()
    if size == "usual" or method not in job.unsized
]


@pytest.fixture(scope="module")
def prepared():
    """The job of one shape, kept for all its methods."""
    with tempfile.TemporaryDirectory() as root:

        @functools.lru_cache(1)
        def prepare(job, shape):
            shutil.rmtree(folder := Path(root, "job"), ignore_errors=True)
            folder.mkdir()
            torch.manual_seed(0)
            return job(shape, folder)

        yield prepare


def timed(benchmark, calls):
    """Each call's seconds, and pytsm's peak memory. A slow peer is called only once."""
    ours, *peers = calls.values()
    gc.collect()
    pyarrow.default_memory_pool().release_unused()  # or the call would reuse what a peer left
    peak, first = peak_memory(ours), [seconds_of(call) for call in peers]
    if min(first) < 0.5:
        return race(benchmark, calls, seconds=0.15), peak
    benchmark.pedantic(ours, rounds=1 if min(first) > 2 else 3)
    return dict(zip(calls, [benchmark.stats["median"], *first], strict=True)), peak


@pytest.mark.parametrize(("job", "size", "shape", "method"), CASES)
def test_wide(benchmark, report, prepared, job, size, shape, method):
    calls = getattr(prepared(job, shape), method)()
    if job is commands.Commands:
        peak = benchmark.pedantic(calls["pytsm"])
        seconds = {"pytsm": benchmark.stats["median"]}
    else:
        seconds, peak = timed(benchmark, calls)
    ours = seconds.pop("pytsm")
    best = min(seconds, key=seconds.get, default="")
    row = {
        "call": job.name_of(method),
        "shape": ", ".join(map(str, shape)),
        "seconds": ours,
        "peak": peak,
        "peer": best.partition("/")[0],
        "ratio": seconds[best] / ours if best else None,
    }
    benchmark.extra_info["row"] = row | {"title": job.title, "axes": job.axes, "size": size}
    report("Everything", **row)
