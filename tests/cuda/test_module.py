"""The module that nvcc built, read without a GPU, and its launches against each chip's limits."""

import functools
import os
import re
import shutil
import subprocess
import sys
import warnings
from collections import defaultdict

import pytest
import torch

from pytsm.nn.grud import GRUD
from pytsm.ops import backends, hamming_cuda
from pytsm.ops.hamming import NO_FILTERS
from pytsm.ops.launch_cuda import launch
from tests.cuda import machine_code
from tests.cuda.emulation import CHIPS, STREAM, emulate, launches

BUILT = shutil.which("nvcc") and os.getenv("PYTSM_CUDA") != "OFF" and not os.getenv("CUDAARCHS")
built = pytest.mark.skipif(not BUILT, reason="needs the default build with nvcc")
REGISTERS = 64 * 1024  # a multiprocessor's, on all these chips


def cuobjdump(*options):
    return machine_code.cuobjdump(backends.module("cuda").__file__, *options)


@functools.cache
def resources():
    """{architecture: {kernel: {"REG": ..., "STACK": ..., ...}}}"""
    found = defaultdict(dict)
    for section in cuobjdump("--dump-resource-usage").split("Fatbin elf code")[1:]:
        found[re.search(r"arch = (\w+)", section)[1]] |= machine_code.resource_usage(section)
    return found


@built
def test_it_has_code_for_each_chip_and_ptx_for_later_ones():
    assert resources().keys() == CHIPS.keys()
    assert "sm_90.ptx" in cuobjdump("--list-ptx")


@built
@pytest.mark.parametrize("architecture", CHIPS)
def test_no_kernel_spills(architecture):
    kernels = resources()[architecture]
    assert kernels
    assert [name for name, usage in kernels.items() if usage["STACK"] or usage["LOCAL"]] == []


@built
def test_the_time_loops_work_on_while_the_next_step_is_loaded():
    """A compiler can undo the prefetch with one move that waits for the loads."""
    kernels = [name for name in resources()["sm_90"] if "grud_narrow" in name]
    listing = cuobjdump(
        "--dump-sass", "--gpu-architecture", "sm_90", "--function", ",".join(kernels)
    )
    loops = [machine_code.time_loop(code) for code in machine_code.kernels(listing)]
    assert len(loops) == 6  # three sizes, forward and backward
    for loop in loops:
        assert machine_code.shortest_wait(loop) > len(loop) / 3


@built
def test_it_loads_without_a_driver_and_shows_only_its_entry_point():
    path = backends.module("cuda").__file__
    assert not re.search(
        r"NEEDED.*libcu", subprocess.check_output(["readelf", "-d", path], text=True)
    )
    assert "cuda" not in subprocess.check_output(
        ["nm", "-D", "--defined-only", path], text=True
    ).replace("PyInit__cuda", "")


@built
def test_it_refuses_host_memory():
    buffers = {"queries": torch.zeros(1, 1, dtype=torch.uint8)}
    with pytest.raises(ValueError, match="'queries' is on the wrong device"):
        backends.module("cuda").hamming_pass(buffers, 0, 0, 1, 1, 1, 1, 8, 3, 1, 0)


def test_without_the_module_cuda_tensors_take_the_reference_with_one_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "pytsm._cuda", None)
    for name in ("module", "problem", "_loads_or_warns"):
        monkeypatch.setattr(backends, name, functools.cache(getattr(backends, name).__wrapped__))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [backends.choose("cuda") for _ in range(3)] == ["reference"] * 3
    assert len(caught) == 1 and "cuda kernels did not load" in str(caught[0].message)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"driver": 12080}, "CUDA 13 but the driver supports 12"), ({"capability": 70}, "sm_75")],
)
def test_an_old_driver_or_gpu_fails_the_import_and_not_a_launch(change, message):
    with emulate(CHIPS["sm_75"]):
        backends.module("cuda").check_machine()
    with emulate(CHIPS["sm_75"]._replace(**change)), pytest.raises(ImportError, match=message):
        backends.module("cuda").check_machine()


def train(batch, steps, variables, size, clock=torch.float64):
    """Only the sizes matter: unexecuted, the kernels touch none of this memory."""
    x, times = torch.empty(batch, steps, variables), torch.empty(batch, steps, dtype=clock)
    hidden = GRUD(variables, size).final(x, times).hidden
    hidden.backward(torch.empty_like(hidden))


def search(rows, width, queries, k):
    codes = torch.empty(rows, width, dtype=torch.uint8)
    hamming_cuda.topk(torch.empty(queries, width, dtype=torch.uint8), codes, k, NO_FILTERS)


@pytest.mark.parametrize("architecture", CHIPS)
def test_launches_fit_the_chip(architecture):
    """The emulator refuses a grid, a block or shared memory past the chip's limits."""
    with emulate(CHIPS[architecture], execute=False):
        for size in (1, 64, 128, 129, 256, 500, 1024, 1600):
            train(1, 1, 1, size, torch.int64)
            train(300, 10, 37, size)
        train(70_000, 2, 3, 8), train(70_000, 1, 3, 129), train(1, 300_000, 3, 8)
        train(2, 2, 10_000, 16)
        for width in (1, 4, 8, 16, 4096):
            search(1, width, 1, 1), search(1000, width, 70, 10_000)
        search(1_000_000_000, 1, 1, 10_000), search(10, 1, 2_200_000, 1)
        made = [made for made in launches() if made.kernel != "memset"]
    if not BUILT:
        return
    kernels = resources()[architecture]
    assert {one.kernel for one in made} == kernels.keys()
    for one in made:
        assert -(-kernels[one.kernel]["REG"] // 8) * 8 * one.threads <= REGISTERS, one


@pytest.mark.parametrize("size", [64, 256])
def test_a_training_step_is_ten_launches_on_the_current_stream_whatever_its_length(size):
    for steps in (1, 1000):
        with emulate(execute=False):
            train(2, steps, 3, size)
            assert [made.stream for made in launches()] == [STREAM] * 10


@pytest.mark.parametrize("architecture", CHIPS)
def test_one_query_fills_the_chip(architecture):
    with emulate(CHIPS[architecture], execute=False):
        search(20_000_000, 8, 1, 10)
        made = launches()
    (scan,) = (one for one in made if "hamming_scan" in one.kernel)
    assert scan.blocks >= 32 * CHIPS[architecture].multiprocessors
    assert {one.stream for one in made} == {STREAM}


class OnGpu(torch.Tensor):
    """Says that it is on the GPU ``index``."""

    def get_device(self):
        return self.index


def test_launches_go_to_the_tensors_gpu_and_never_to_two(monkeypatch):
    entered, called = [], []
    first, second = (torch.zeros(1).as_subclass(OnGpu) for _ in range(2))
    first.index, second.index = 1, 2
    monkeypatch.setattr(torch.cuda.device, "__enter__", lambda self: entered.append(self.idx))
    monkeypatch.setattr(torch.cuda.device, "__exit__", lambda *_: False)
    with emulate():
        monkeypatch.setattr(
            backends.module("cuda"), "grud_forward", lambda *a: called.append(a[1:])
        )
        launch("grud_forward", {"x": first})
        with pytest.raises(ValueError, match="on one GPU"):
            launch("grud_forward", {"x": first, "bias": second})
    assert entered == [1] and called == [(1, STREAM)]
