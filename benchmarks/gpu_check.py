"""Builds pytsm, tests it on the GPU, benchmarks it and writes a report. Needs no network.

The most valuable parts come first. A step that fails or runs out of time is recorded, and the rest
go on.
"""

import argparse
import contextlib
import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short")
PYTEST += ("-W", "error:pytsm's:RuntimeWarning")  # falling back to plain torch must not pass
# The GPU tests with one of these in their name also run under compute-sanitizer.
SMALL = re.compile(r"::test_\w*(small|awkward_sizes|bad_value|more_rows_than_blocks)")
TRITON_TESTS = "tests/kernels/test_triton.py"
FEW_THREADS = {"OMP_NUM_THREADS": "2"}  # for steps that run side by side
# Each benchmark and its seconds, in the order in which they run.
BENCHMARKS = {"estimators": 130, "grud": 50, "hamming": 50, "attention": 40}
SANITIZERS = ("memcheck", "racecheck", "synccheck")
MACHINE = """
import torch
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, CUDA {torch.version.cuda},",
      f"cuDNN {torch.backends.cudnn.version()}")
"""


def stop(process):
    """Ends a process group and returns its output. Interrupted first, pytest still reports."""
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.communicate(timeout=5)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return process.communicate()[0]


class Check:
    """Runs steps, and keeps the report and the log up to date. A dry run has no time limits."""

    def __init__(self, folder, seconds, dry_run):
        self.folder, self.dry_run = folder, dry_run
        self.deadline = time.monotonic() + seconds
        self.steps, self.tables, self.logs = [], [], []
        self.lock = threading.Lock()
        self.heading = "Dry run on the CPU: no figure here says anything about a GPU." * dry_run

    def seconds_left(self):
        return self.deadline - time.monotonic()

    def run(self, name, command, seconds, environment=(), rehearse=True, late="FAILED"):
        """Returns what the command printed. ``late`` is the verdict if time runs out."""
        if self.dry_run and not rehearse:
            return self.record(name, "skipped in a dry run")
        start, seconds = time.monotonic(), min(seconds, self.seconds_left())
        if seconds <= 0 and not self.dry_run:
            return self.record(name, f"{late}: no time was left")
        try:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=dict(os.environ, PYTHONUNBUFFERED="1", **dict(environment)),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                process_group=0,
            )
        except OSError as error:
            return self.record(name, f"FAILED: {error}")
        try:
            output, _ = process.communicate(timeout=None if self.dry_run else seconds)
            status = process.returncode
            result = "passed" if status == 0 else f"FAILED with status {status}"
        except subprocess.TimeoutExpired:
            output, result = stop(process), f"{late}: out of time"
        except KeyboardInterrupt:
            stop(process)
            raise
        return self.record(name, result, output, time.monotonic() - start)

    def run_side_by_side(self, steps):
        """Steps that need the GPU, each as the arguments of ``run``. They start in this order."""
        with ThreadPoolExecutor(max(2, (os.cpu_count() or 1) // 2)) as pool:
            list(pool.map(lambda step: self.run(*step, rehearse=False), steps))

    @functools.cached_property
    def gpu_tests(self):
        """The tests marked ``gpu``. Other files may need packages that this machine lacks."""
        files = [
            path.relative_to(ROOT)
            for path in sorted(ROOT.glob("tests/**/test_*.py"))
            if path.parent.name == "cuda" or "mark.gpu" in path.read_text()
        ]
        command = [*PYTEST, "--collect-only", "-m", "gpu", "--continue-on-collection-errors"]
        listing = self.run("find the GPU tests", [*command, *files], 60)
        return re.findall(r"^tests/\S+::.*", listing, re.MULTILINE)

    def record(self, name, result, output="", seconds=0.0):
        summary = re.findall(r"^(\d+ \w+.*) in [\d.]+s", output, re.MULTILINE)
        self.steps.append((name, result, f"{seconds:.0f}", "".join(summary[-1:])))
        self.logs.append(f"##### {name}: {result}\n{output}\n")
        for title, table in re.findall(r"^=+ (.*?) =+\n((?:\|.*\n)+)", output, re.MULTILINE):
            self.tables.append(f"## {title}\n\n{table}")
        print(f"{name}: {result}", file=sys.stderr, flush=True)
        with self.lock:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / "log.txt").write_text("".join(self.logs))
            (self.folder / "report.md").write_text(self.report())
        return output

    def report(self):
        rows = [("step", "result", "seconds", "tests"), ("---",) * 4, *self.steps]
        steps = "".join(f"| {' | '.join(row)} |\n" for row in rows)
        return "\n".join([f"# GPU check\n\n{self.heading}\n", *self.tables, f"## Steps\n\n{steps}"])

    def passed(self):
        return not any(result.startswith("FAILED") for _, result, *_ in self.steps)


def build(check):
    command = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    command += ["--no-deps", "--editable", "."]
    check.run("build", command, 150, {"PYTSM_CUDA": "ON"}, rehearse=False)
    check.heading += check.run("find a GPU", [sys.executable, "-c", MACHINE], 30, rehearse=False)


def test(check):
    """A process for each file, since a bad access ends all GPU work in its process.

    Triton's small tiles go first and apart: version 3.6 is known to miscompile some on Hopper.
    """
    command = [*PYTEST, "-m", "gpu"]
    runs = {
        "Triton's small tiles": [TRITON_TESTS, "-k", "small"],
        TRITON_TESTS: [TRITON_TESTS, "-k", "not small"],
    }
    for file in sorted({test.partition("::")[0] for test in check.gpu_tests}):
        runs.setdefault(file, [file])
    check.run_side_by_side((name, [*command, *runs[name]], 100, FEW_THREADS) for name in runs)


def time_files(check, name, topics, seconds, late="FAILED"):
    command = [*PYTEST, "--benchmark-quiet", *(f"benchmarks/test_{t}_gpu.py" for t in topics)]
    if check.dry_run:
        check.run(name, [*command, "-p", "benchmarks.gpu"], seconds, {"PYTSM_GPU_DRY_RUN": "1"})
    else:
        check.run(name, command, seconds, late=late)


def benchmark(check):
    if check.dry_run:  # one process is quicker
        time_files(check, "benchmarks", BENCHMARKS, 60)
        return
    for topic, seconds in BENCHMARKS.items():
        time_files(check, f"{topic} benchmarks", [topic], seconds)


def sanitize(check):
    small = [test for test in check.gpu_tests if SMALL.search(test)]
    if not small:
        check.record("compute-sanitizer", "FAILED: no test was found")
        return
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    # Each tensor gets an allocation of its own, so that an access past its end shows.
    environment, steps = FEW_THREADS | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, []
    for tool in SANITIZERS:
        command = [sanitizer, "--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
        if tool != "memcheck":  # torch's own kernels would take most of the time
            command += ["--kernel-name", "kns=pytsm"]
        steps.append((f"compute-sanitizer {tool}", [*command, *PYTEST, *small], 140, environment))
    check.run_side_by_side(steps)


def race_flex_attention(check):
    """Gets the time that is left. A peer that compiles slowly is no fault of pytsm's."""
    time_files(check, "FlexAttention", ["flex"], check.seconds_left(), late="skipped")


PARTS = {"tests": test, "speed": benchmark, "sanitizers": sanitize, "flex": race_flex_attention}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out",
        type=Path,
        default=ROOT / "build/gpu-check",
        help="the folder for report.md and log.txt",
    )
    parser.add_argument("--seconds", type=float, default=540, help="the limit for all steps")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="parts to run")
    parser.add_argument("--dry-run", action="store_true", help="rehearse on the CPU emulator")
    options = parser.parse_args()
    check = Check(options.out, options.seconds, options.dry_run)
    build(check)
    for part in options.only:
        PARTS[part](check)
    print(check.report())
    return int(not check.passed())


if __name__ == "__main__":
    sys.exit(main())
