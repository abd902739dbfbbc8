"""Builds the native modules with CMake. Package metadata is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class CMakeBuild(build_ext):
    """One CMake run builds every module; which ones exist depends on the machine."""

    def run(self) -> None:
        # An editable install keeps its build tree, so that a rebuild compiles only what changed.
        build = ROOT / "build/cmake" if self.inplace else Path(self.build_temp).resolve()
        package = (ROOT if self.inplace else Path(self.build_lib).resolve()) / "pytsm"
        configure = [
            *("-S", ROOT, "-B", build),
            *(("-G", "Ninja", "-UCMAKE_MAKE_PROGRAM") if shutil.which("ninja") else ()),
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={package}",
            f"-DPYTSM_CUDA={os.environ.get('PYTSM_CUDA', 'AUTO')}",
            *os.environ.get("CMAKE_ARGS", "").split(),
        ]
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count()))
        subprocess.run(["cmake", *configure], check=True)
        subprocess.run(["cmake", "--build", build, "--parallel", jobs], check=True)


setup(
    packages=[*find_packages(include=["pytsm*"]), "pytsm.kernels"],
    package_dir={"pytsm": "pytsm", "pytsm.kernels": "kernels"},
    package_data={"pytsm": ["py.typed"]},
    ext_modules=[Extension("pytsm._cpu_baseline", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
