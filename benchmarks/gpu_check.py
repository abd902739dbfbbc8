"""Builds pytsm, tests it on the GPU, benchmarks it and writes a report. Needs no network.

A step that fails or runs out of time is recorded, and the rest go on.
"""

import argparse
import contextlib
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
    """Runs steps, and keeps the report and the log up to date after each."""

    def __init__(self, folder, seconds, dry_run):
        self.folder, self.dry_run = folder, dry_run
        self.deadline = time.monotonic() + seconds
        self.steps, self.tables, self.logs = [], [], []
        self.lock = threading.Lock()
        self.heading = "Dry run on the CPU: no figure here says anything about a GPU." * dry_run

    def seconds_left(self):
        return self.deadline - time.monotonic()

    def run(self, name, command, seconds, environment=(), passing=(0,), rehearse=True):
        """Returns what the command printed. A dry run has no time limits."""
        if self.dry_run and not rehearse:
            return self.record(name, "skipped in a dry run")
        start, seconds = time.monotonic(), min(seconds, self.seconds_left())
        if seconds <= 0 and not self.dry_run:
            return self.record(name, "FAILED: no time was left")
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
            result = "passed" if status in passing else f"FAILED with status {status}"
        except subprocess.TimeoutExpired:
            output, result = stop(process), "FAILED: out of time"
        except KeyboardInterrupt:
            stop(process)
            raise
        return self.record(name, result, output, time.monotonic() - start)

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


def gpu_tests(check):
    """The tests marked ``gpu``. Files without any may need packages that this machine lacks."""
    command = [*PYTEST, "--collect-only", "-m", "gpu", "--continue-on-collection-errors"]
    listing = check.run("find the GPU tests", command, 60, passing=(0, 1))
    for file in re.findall(r"^ERROR (tests/\S+\.py)", listing, re.MULTILINE):
        matters = file.startswith("tests/cuda/") or "gpu" in (ROOT / file).read_text()
        check.record(file, f"{'FAILED' if matters else 'skipped'}: cannot be imported")
    return re.findall(r"^tests/\S+::.*", listing, re.MULTILINE)


def test(check):
    """A process for each file, since a bad access ends all GPU work in its process."""
    tests = gpu_tests(check)
    small = [test for test in tests if SMALL.search(test)]
    if not small:
        return check.record("tests", "FAILED: none was found")
    steps, threads = [], {"OMP_NUM_THREADS": "2"}
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    for tool in SANITIZERS:
        command = [sanitizer, "--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
        if tool != "memcheck":  # torch's own kernels would take most of the time
            command += ["--kernel-name", "kns=pytsm"]
        # Each tensor gets an allocation of its own, so that an access past its end shows.
        environment = threads | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        steps.append((f"compute-sanitizer {tool}", [*command, *PYTEST, *small], 140, environment))
    for file in sorted({test.partition("::")[0] for test in tests}):
        steps.append((file, [*PYTEST, "-m", "gpu", file], 140, threads))
    with ThreadPoolExecutor(max(2, (os.cpu_count() or 1) // 2)) as pool:
        list(pool.map(lambda step: check.run(*step, rehearse=False), steps))


def benchmark(check):
    files = [str(path.relative_to(ROOT)) for path in sorted(ROOT.glob("benchmarks/test_*_gpu.py"))]
    command = [*PYTEST, "--benchmark-quiet"]
    if check.dry_run:
        command += ["-p", "benchmarks.gpu", *files]
        return check.run("benchmarks", command, 60, {"PYTSM_GPU_DRY_RUN": "1"})
    for done, file in enumerate(reversed(files)):  # attention last: it gets what the rest leave
        # Up to one and a half fair shares of what is left.
        check.run(file, [*command, file], 1.5 * check.seconds_left() / (len(files) - done + 0.5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out",
        type=Path,
        default=ROOT / "build/gpu-check",
        help="the folder for report.md and log.txt",
    )
    parser.add_argument("--seconds", type=float, default=460, help="the limit for all steps")
    parser.add_argument("--dry-run", action="store_true", help="rehearse on the CPU emulator")
    options = parser.parse_args()
    check = Check(options.out, options.seconds, options.dry_run)
    for phase in (build, test, benchmark):
        phase(check)
    print(check.report())
    return int(not check.passed())


if __name__ == "__main__":
    sys.exit(main())
