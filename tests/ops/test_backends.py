"""Which compiled module serves a CPU, and what the modules need of the machine."""

import ctypes
import importlib.util
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pytsm
from pytsm.ops import backends, hamming_topk

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux libraries")


def address(library, function):
    return ctypes.cast(library[function], ctypes.c_void_p).value


@on_linux
def test_the_kernels_start_threads_through_torchs_runtime_alone(instruction_set):
    ours = ctypes.CDLL(backends.module(instruction_set).__file__)
    torchs = ctypes.CDLL(Path(torch.__file__).parent / "lib/libtorch_cpu.so")
    assert address(ours, "GOMP_parallel") == address(torchs, "GOMP_parallel")
    assert not hasattr(ours, "__kmpc_fork_call")  # only LLVM's runtime has it


@on_linux
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs the x86 modules")
def test_skylakes_module_has_avx512_products_and_no_vector_popcount():
    path = importlib.util.find_spec("pytsm._cpu_skylake").origin
    command = ["objdump", "--disassemble", "--no-show-raw-insn", path]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert any("vfmadd" in line and "zmm" in line for line in lines)
    assert not any("vpopcnt" in line for line in lines)


@pytest.fixture
def skylake(monkeypatch):
    """Makes this CPU claim to lack vector popcount."""
    if "avx512" not in backends.instruction_sets():
        pytest.skip("needs AVX-512")
    monkeypatch.setattr(backends.module("baseline"), "has_vector_popcount", lambda: False)
    backends.module.cache_clear()
    yield
    backends.module.cache_clear()


@pytest.mark.parametrize("query_count", [1, 70])  # a direct scan, and a scan of bit planes
@pytest.mark.parametrize("width", [4, 8, 13, 16, 32])
def test_search_is_exact_on_avx512_without_vector_popcount(skylake, query_count, width):
    assert backends.module("avx512").__name__ == "pytsm._cpu_skylake"
    codes = torch.randint(256, (3000, width), dtype=torch.uint8)
    queries = torch.randint(256, (query_count, width), dtype=torch.uint8)
    with pytsm.backend("reference"):
        expected = hamming_topk(queries, codes, 10)
    with pytsm.backend("avx512"):
        torch.testing.assert_close(hamming_topk(queries, codes, 10), expected)
