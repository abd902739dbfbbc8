"""Times everything on one and two cores, with AVX-512 and AVX2, and writes the tables and chart.

Each setting runs in its own process, so that it binds the peers too.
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
SETTINGS = {"2 cores": (2, {}), "1 core": (1, {}), "AVX2": (2, AVX2), "AVX2, 1 core": (1, AVX2)}


def measure(setting, results, options):
    cores, variables = SETTINGS[setting]
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    command = ["taskset", "-c", allowed, sys.executable, "-m", "pytest", Path(__file__).parent]
    command += ["-q", "--benchmark-quiet", f"--benchmark-json={results}", *options]
    environment = os.environ | variables | {"OMP_NUM_THREADS": str(cores)}
    subprocess.run(command, env=environment, check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.")
    parser.add_argument("--out", type=Path, default=Path("build/wide"))
    parser.add_argument("--keep", action="store_true", help="reuse the settings measured before")
    arguments, options = parser.parse_known_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    rows = []
    for number, setting in enumerate(SETTINGS):
        results = arguments.out / f"setting-{number}.json"
        if not (arguments.keep and results.exists()):
            measure(setting, results, options)
        timed = json.loads(results.read_text())["benchmarks"]
        rows += [each["extra_info"]["row"] | {"setting": setting} for each in timed]
    table = pd.DataFrame(rows)
    (arguments.out / "tables.md").write_text(markdown(table))
    chart(table).savefig(arguments.out / "speed.png")
    print(f"Wrote tables.md and speed.png in {arguments.out}")


main()
