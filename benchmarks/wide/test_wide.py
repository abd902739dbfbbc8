"""Times every job in this process's setting. ``python -m benchmarks.wide`` runs all settings."""

import functools
import shutil
import tempfile
import time
from pathlib import Path

import pytest
import torch

from benchmarks.measure import peak_memory, race

pytest.importorskip("faiss")
pytest.importorskip("pypots")

from benchmarks.wide import estimators, files, index, layers

pytestmark = pytest.mark.filterwarnings("ignore")
CASES = [
    pytest.param(job, size, shape, method, id=f"{job.__name__}-{size}-{shape}-{method}")
    for module in (layers, index, estimators, files)
    for job in module.JOBS
    for size, shape in job.shapes()
    for method in job.methods()
    if size != "awkward" or method not in ("save", "load")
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


def once(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@pytest.mark.parametrize(("job", "size", "shape", "method"), CASES)
def test_wide(benchmark, report, prepared, job, size, shape, method):
    calls, results = getattr(prepared(job, shape), method)(), []
    if (method in job.slow and size != "tiny") or job is files.Commands:
        peak = peak_memory(lambda: results.append(benchmark.pedantic(calls["pytsm"])))
        seconds = {name: once(call) for name, call in calls.items() if name != "pytsm"}
        seconds["pytsm"] = benchmark.stats["median"]
    else:
        seconds = race(benchmark, calls, seconds=0.1)
        peak = peak_memory(calls["pytsm"])
    ours = seconds.pop("pytsm")
    best = min(seconds, key=seconds.get, default="")
    row = {
        "call": f"{job.title} {method}".strip(),
        "axes": job.axes,
        "size": size,
        "shape": ", ".join(map(str, shape)),
        "seconds": ours,
        "peak": results[0]["peak"] if job is files.Commands else peak,
        "peer": best.partition("/")[0],
        "ratio": seconds[best] / ours if best else None,
    }
    benchmark.extra_info["row"] = row
    report("Everything", **{name: row[name] for name in row if name not in ("axes", "size")})
