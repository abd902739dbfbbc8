"""Builds the CUDA sources for the CPU, and sends CPU tensors through them."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pybind11
import torch

from pytsm.ops import backends

ROOT = Path(__file__).resolve().parents[2]
EMULATOR = ROOT / "tests/cuda/emulator"
STREAM = 0xBEEF  # the handle of the emulated current stream


class Chip(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # the most a block may opt in to
    capability: int = 75
    driver: int = 13000


CHIPS = {  # the T4, A100, A10 and H100
    "sm_75": Chip(40, 64 * 1024),
    "sm_80": Chip(108, 163 * 1024, 80),
    "sm_86": Chip(72, 99 * 1024, 86),
    "sm_90": Chip(132, 227 * 1024, 90),
}
SMALL_CHIP = Chip(6, 64 * 1024)


class Launch(NamedTuple):
    kernel: str
    blocks: int
    threads: int
    shared_bytes: int
    device: int
    stream: int


def _compile(sources, flags, target):
    """Compiles ``sources`` as one unit: pybind11's headers take most of the time."""
    unit = "".join(f'#include "{source}"\n' for source in sources)
    command = [os.environ.get("CXX", "g++"), *flags, "-c", "-x", "c++", "-", "-o", target]
    subprocess.run(command, input=unit, text=True, check=True)
    return target


@functools.cache
def module():
    """The emulator's counterpart of ``pytsm._cuda``, rebuilt whenever a source has changed."""
    flags = [
        *("-std=c++20", "-fPIC", "-fno-semantic-interposition", "-fno-strict-aliasing"),
        *("-DPYTSM_EMULATED", "-DPYTSM_MODULE=_emulated", f"-I{EMULATOR}", f"-I{ROOT / 'csrc'}"),
        *(f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"),
        "-fsanitize=alignment",  # a GPU faults on a misaligned load that a CPU forgives
        "-fno-sanitize-recover",
        *os.environ.get("CXXFLAGS", "").split(),
    ]
    csrc = ROOT / "csrc"
    folders = EMULATOR, csrc / "cuda", csrc / "bindings", csrc / "bindings/cuda"
    texts = [path.read_text() for folder in folders for path in sorted(folder.glob("*.*"))]
    digest = hashlib.sha256(repr((flags, texts, sys.version)).encode()).hexdigest()[:16]
    library = ROOT / f"build/emulator/{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        kernels = [*sorted(csrc.glob("cuda/*.cu")), EMULATOR / "emulator.cpp"]
        bindings = [*csrc.glob("bindings/cuda/*.cpp"), csrc / "bindings/module.cpp"]
        bindings.append(EMULATOR / "controls.cpp")
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            objects = [
                _compile(kernels, [*flags, "-O1"], f"{scratch}/kernels.o"),
                _compile(
                    bindings,
                    [*flags, "-fno-sanitize=all", "-fvisibility=hidden"],
                    f"{scratch}/bindings.o",
                ),
            ]
            link = [os.environ.get("CXX", "g++"), *flags, "-shared", "-Wl,-Bsymbolic", *objects]
            subprocess.run([*link, "-o", f"{scratch}/module.so"], check=True)
            Path(scratch, "module.so").replace(library)
    spec = importlib.util.spec_from_file_location("_emulated", library)
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


def launches():
    """What was launched since the last call, or since the emulation began."""
    return [Launch(*launch) for launch in module().take_launches()]


def _poisoned(allocate):
    """Fresh memory holds NaN or -1, so that a value read before it is written shows."""

    def poisoned(*arguments, **options):
        tensor = allocate(*arguments, **options)
        if type(tensor) is torch.Tensor:
            tensor.untyped_storage().fill_(0xFF)
        return tensor

    return poisoned


@contextlib.contextmanager
def emulate(chip=SMALL_CHIP, reverse=False, execute=True, removed_barrier=0):
    """Inside, ops treat CPU tensors as CUDA tensors, unless the reference is forced."""
    emulated, real_module, real_choose = module(), backends.module, backends.choose
    emulated.configure(*chip, reverse, execute, removed_barrier)
    emulated.take_launches()

    def choose(device_type, gpu="cuda"):
        chosen = real_choose(device_type, gpu)
        return "cuda" if gpu == "cuda" and chosen != "reference" else chosen

    def load(name):
        return emulated if name == "cuda" else real_module(name)

    stream = SimpleNamespace(cuda_stream=STREAM)
    wrap = _poisoned if execute else lambda allocate: allocate
    with (
        mock.patch.multiple(backends, choose=choose, module=load),
        mock.patch.object(torch.cuda, "current_stream", lambda device: stream),
        mock.patch.object(torch.Tensor, "new_empty", wrap(torch.Tensor.new_empty)),
        mock.patch.object(torch, "empty_like", wrap(torch.empty_like)),
    ):
        yield
