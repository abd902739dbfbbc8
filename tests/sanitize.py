"""Runs tests with the native kernels under AddressSanitizer and UBSan.

It needs GCC, Linux and an editable install, whose compile commands and bindings it reuses. By
default it runs the tests of the ops and the index on each instruction set, then
those of the CUDA kernels on the emulator. Further arguments go to pytest in place of those tests.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytsm

ROOT = Path(__file__).resolve().parents[1]
FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize=vptr", "-fno-sanitize-recover=all", "-g1"]
CPU_TESTS = ["tests/ops", "tests/index/test_hamming.py", "tests/index/test_storage.py"]
CUDA_TESTS = ["tests/cuda/test_grud.py", "tests/cuda/test_hamming.py"]
QUICK = ["-k", "hypothesis or damage", *CPU_TESTS]


def folder_of(instruction_set):
    return ROOT / "build/sanitize" / instruction_set


def build(instruction_set):
    from pytsm.ops import backends

    folder = folder_of(instruction_set)
    module = backends.module(instruction_set).__name__.removeprefix("pytsm.")
    folder.mkdir(parents=True, exist_ok=True)

    def object_of(entry):
        command = shlex.split(entry["command"])
        built = Path(entry["directory"], command[command.index("-o") + 1])
        if "/csrc/cpu/" not in entry["file"]:
            return built
        command[command.index("-o") + 1] = folder / built.name
        subprocess.run([*command, *FLAGS, "-Og", "-w"], cwd=entry["directory"], check=True)
        return folder / built.name

    entries = json.loads((ROOT / "build/cmake/compile_commands.json").read_text())
    variant = module.removeprefix("_cpu_")
    targets = f"/{instruction_set}.dir/", f"/{variant}_hamming.dir/", "/cpu_bindings.dir/"
    entries = [entry for entry in entries if any(name in entry["command"] for name in targets)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(object_of, entries))
    library = folder / (module + sysconfig.get_config_var("EXT_SUFFIX"))
    subprocess.run(["g++", "-shared", "-fopenmp", *FLAGS, *objects, "-o", library], check=True)


def run(arguments, **variables):
    """pytest's exit status. Python is not instrumented, so the runtime is loaded ahead of it."""
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    options = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:quarantine_size_mb=32",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    # Capturing at the level of sys leaves a sanitizer's last words on the terminal.
    command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | options | variables).returncode


def pytest_collection_modifyitems(items):
    """As a plugin: leaves out what would run on another, uninstrumented instruction set."""
    from pytsm.ops import backends

    name = os.environ["PYTSM_SANITIZED"]
    assert Path(backends.module(name).__file__).parent == folder_of(name)
    others = {*backends.instruction_sets()} - {name}
    items[:] = [item for item in items if others.isdisjoint(parameters(item))]


def parameters(item):
    return item.callspec.id.split("-") if hasattr(item, "callspec") else ()


def main():
    from pytsm.ops import backends

    parser = argparse.ArgumentParser(description=__doc__)
    quick = "only the seeded property tests and damaged files, on the fastest instruction set"
    parser.add_argument("--quick", action="store_true", help=quick)
    choices = [*backends.instruction_sets(), "cuda"]
    parser.add_argument("--only", choices=choices, help="one instruction set, or the emulator")
    options, rest = parser.parse_known_args()
    failed = False
    for name in [options.only] if options.only else choices[-2:-1] if options.quick else choices:
        print(f"Sanitizing {name}", flush=True)
        if name == "cuda":
            failed |= run(rest or CUDA_TESTS, CXXFLAGS=" ".join(FLAGS)) != 0
            continue
        build(name)
        tests = ["-p", "tests.sanitize", *(rest or (QUICK if options.quick else CPU_TESTS))]
        failed |= run(tests, PYTSM_SANITIZED=name, PYTSM_BACKEND=name) != 0
    return int(failed)


if "PYTSM_SANITIZED" in os.environ:
    pytsm.__path__.insert(0, str(folder_of(os.environ["PYTSM_SANITIZED"])))

if __name__ == "__main__":
    sys.exit(main())
