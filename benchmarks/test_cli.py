"""Each command as a user runs it, in a new process, on 2,000 simulated stays in a long CSV."""

import os
import subprocess
import sys
import time

import pytsm

FIT = "fit stays.csv --labels died.csv -q"
COMMANDS = [
    "--help",
    "fit --help",
    "info",
    "options grud",  # the imports that every command below begins with
    f"{FIT} -o grud",
    "predict grud stays.csv -o risks.csv",
    "evaluate grud stays.csv --labels died.csv --plot curves.png",
    f"{FIT} -m camelot --set max_epochs=2 -o camelot",
    "cluster camelot stays.csv -o clusters.csv",
    "explain camelot stays.csv -o importance.csv",
    f"{FIT} -m retriever -o retriever",
    "index retriever stays.csv --history history -q",
    "search retriever stays.csv --history history -o hits.csv",
    "impute stays.csv --set max_epochs=1 -o filled.csv -q",
    "demo -q",
]


def test_commands(report, tmp_path):
    panel, died = pytsm.datasets.simulate_icu(2000)
    panel.select_static([]).to_frame(long=True).to_csv(tmp_path / "stays.csv", index=False)
    died.to_csv(tmp_path / "died.csv")
    # A child's peak memory starts at that of its parent, so a small launcher stands between.
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    for command in COMMANDS:
        line = [sys.executable, "-c", launcher, sys.executable, "-m", "pytsm", *command.split()]
        start = time.perf_counter()
        printed = subprocess.check_output(line, cwd=tmp_path, env=environment)
        seconds = time.perf_counter() - start
        report("Commands", command=command, seconds=seconds, MB=int(printed.split()[-1]) // 1000)
