"""The one-command GPU check, rehearsed on the CPU."""

import os
import subprocess
import sys

from benchmarks.gpu_check import BENCHMARKS, ROOT, Check, race_flex_attention
from tests.cuda import emulation

# What docs/gpu.md does not ask the machine to have.
ABSENT = "lightgbm python_calamine faiss polars openpyxl dask distributed onnx stumpy pypots"
ESTIMATORS = "Classifier Regressor GRUDClassifier HiTANetClassifier CAMELOTClassifier GAINImputer"


def test_dry_run_without_optional_packages(tmp_path, monkeypatch):
    for name in ABSENT.split():
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    emulation.module()  # built here once, not there again
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--dry-run", "--out", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, (tmp_path / "log.txt").read_text()
    report = (tmp_path / "report.md").read_text()
    assert report.strip() == done.stdout.strip()
    for part in (
        "no figure here says anything about a GPU",
        "## GRU-D on the GPU, forward plus backward",
        "## One query on the GPU",
        "| compute-sanitizer racecheck |",
        "| tests/cuda/test_hardware.py |",
        "| benchmarks | passed |",
        "| FlexAttention | passed |",
        "| Classifier without trees |",
        *(
            f"\n| {name} "
            for name in (*ESTIMATORS.split(), "Retriever", "Retriever.search", "find")
        ),
    ):
        assert part in report
    assert report.index("Triton's small tiles") < report.index("compute-sanitizer")


def test_it_runs_every_gpu_benchmark():
    files = {path.name for path in ROOT.glob("benchmarks/test_*_gpu.py")}
    assert files == {f"test_{topic}_gpu.py" for topic in (*BENCHMARKS, "flex")}


def test_a_peer_that_compiles_too_slowly_is_no_failure(tmp_path):
    check = Check(tmp_path, seconds=0.2, dry_run=False)
    race_flex_attention(check)
    assert check.passed()
    assert "| FlexAttention | skipped: " in check.report()


def test_it_carries_on_past_a_failure_a_hang_and_a_missing_tool(tmp_path):
    check = Check(tmp_path, seconds=3600, dry_run=False)
    check.run("fails", ["sh", "-c", "echo the reason; exit 3"], 600)
    check.run("hangs", ["sh", "-c", "sleep 600; true"], 0.2)
    check.run("is missing", [tmp_path / "absent"], 600)
    check.run("works", ["printf", "=== speed ===\n| ms |\n| --- |\n| 7 |\n2 passed in 1.0s\n"], 600)
    report = (tmp_path / "report.md").read_text()
    assert not check.passed() and report.count("FAILED") == 3
    assert "| hangs | FAILED: out of time |" in report and "| 2 passed |" in report
    assert "## speed\n\n| ms |\n| --- |\n| 7 |\n" in report
    assert "the reason" in (tmp_path / "log.txt").read_text()
