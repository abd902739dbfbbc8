"""Builds the native modules with CMake. Package metadata is in pyproject.toml."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
BUILD = ROOT / "build/cmake"  # kept between builds, so that only what changed is compiled again
CUDA = os.environ.get("PYTSM_CUDA", "AUTO").upper()
CMAKE_ARGS = shlex.split(os.environ.get("CMAKE_ARGS", ""))

# Holds none of pytsm's code, so a fault in that code is never taken for a missing compiler.
TOOLCHAIN_PROBE = "#include <Python.h>\n#include <span>\nstd::span<int> needs_cpp20;\n"


def can_compile(compiler: str) -> bool:
    """Whether this command is a C++20 compiler, and Python's headers are installed."""
    headers = f"-I{sysconfig.get_path('include')}"
    command = [*shlex.split(compiler), "-std=c++20", headers, "-fsyntax-only", "-x", "c++", "-"]
    try:
        probe = subprocess.run(command, input=TOOLCHAIN_PROBE, text=True, check=False)
    except OSError:
        return False
    return probe.returncode == 0


def find_compiler() -> str | None:
    """The compiler that CXX names, or else the first usual one that works."""
    candidates = [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    return next(filter(can_compile, candidates), None)


COMPILER = find_compiler()


class CMakeBuild(build_ext):
    """One CMake run builds every module; which ones exist depends on the machine."""

    def run(self) -> None:
        package = (ROOT if self.inplace else Path(self.build_lib).resolve()) / "pytsm"
        environment = os.environ | ({"CXX": COMPILER} if COMPILER else {})
        # CMake reads these only when it first configures a folder, so a change needs a new one.
        names = ["CXX", "CXXFLAGS", "CUDACXX", "CUDAARCHS", "CMAKE_ARGS"]
        toolchain = repr([sys.version, shutil.which("nvcc"), *map(environment.get, names)])
        record = BUILD / "toolchain.txt"
        if BUILD.exists() and not (record.exists() and record.read_text() == toolchain):
            shutil.rmtree(BUILD)
        configure = [
            *("-S", ROOT, "-B", BUILD),
            *(("-G", "Ninja", "-UCMAKE_MAKE_PROGRAM") if shutil.which("ninja") else ()),
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={package}",
            f"-DPYTSM_CUDA={CUDA}",
            *CMAKE_ARGS,
        ]
        subprocess.run(["cmake", *configure], env=environment, check=True)
        record.write_text(toolchain)
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count()))
        subprocess.run(["cmake", "--build", BUILD, "--parallel", jobs], check=True)


def native_build() -> dict[str, object]:
    """The arguments of ``setup`` that build the kernels; none where they cannot be built."""
    if CUDA not in ("AUTO", "ON", "OFF"):
        sys.exit(f"PYTSM_CUDA must be AUTO, ON or OFF, not {CUDA!r}.")
    # CMAKE_ARGS may name a compiler of its own.
    if COMPILER or CMAKE_ARGS:
        extension = Extension("pytsm._cpu_baseline", sources=[])
        return {"ext_modules": [extension], "cmdclass": {"build_ext": CMakeBuild}}
    missing = "No C++20 compiler with Python's headers was found"
    if CUDA == "ON":
        sys.exit(f"{missing}, and PYTSM_CUDA=ON needs one.")
    print(f"{missing}: pytsm will run on plain torch. See docs/install.md.", file=sys.stderr)
    return {}


setup(
    packages=[*find_packages(include=["pytsm*"]), "pytsm.kernels"],
    package_dir={"pytsm": "pytsm", "pytsm.kernels": "kernels"},
    package_data={"pytsm": ["py.typed"]},
    **native_build(),
)
