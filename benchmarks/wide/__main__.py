"""Times every job, and writes the tables and the chart.

The jobs run in a process of their own, so that the settings bind the peers too.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd

from benchmarks.wide.presentation import chart, markdown

AVX2 = {
    "PYTSM_BACKEND": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "FAISS_SIMD_LEVEL": "AVX2",
}
# Otherwise a peer that allocates large buffers would pay for fresh pages in every call.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 32), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


def measure(results, cores, avx2, options):
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    command = ["taskset", "-c", allowed, sys.executable, "-m", "pytest", Path(__file__).parent]
    command += ["-q", "--benchmark-quiet", f"--benchmark-json={results}", *options]
    environment = os.environ | KEEP_FREED_MEMORY | {"OMP_NUM_THREADS": str(cores)}
    return subprocess.run(command, env=environment | (AVX2 if avx2 else {})).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.")
    parser.add_argument("--out", type=Path, default=Path("build/wide"))
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--avx2", action="store_true", help="leave out AVX-512")
    arguments, options = parser.parse_known_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = arguments.out / "results.json"
    status = measure(results, arguments.cores, arguments.avx2, options)
    timed = json.loads(results.read_text())["benchmarks"]
    table = pd.DataFrame([each["extra_info"]["row"] for each in timed])
    (arguments.out / "tables.md").write_text(markdown(table))
    chart(table).savefig(arguments.out / "speed.png")
    print(f"Wrote tables.md and speed.png in {arguments.out}")
    return status


sys.exit(main())
