"""Chooses what runs an op: a compiled CPU module, a GPU kernel, or the plain-torch reference."""

import contextlib
import functools
import importlib
import os
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType

import torch  # noqa: F401  Loaded first, so that the native modules bind to its OpenMP runtime.

_MODULES = {
    "baseline": "pytsm._cpu_baseline",
    "avx2": "pytsm._cpu_avx2",
    "avx512": "pytsm._cpu_avx512",
    "cuda": "pytsm._cuda",
    "triton": "triton",
}
_REINSTALL = "then install pytsm again with pip's --force-reinstall --no-deps --no-cache-dir"
_GPU_REMEDIES = {
    "cuda": f"put nvcc 12 or newer on the PATH, set PYTSM_CUDA=ON, {_REINSTALL}",
    "triton": "run `pip install triton`",
}
_CPU_REMEDY = (
    "install a C++20 compiler and Python's headers (`apt install g++ python3-dev` on Debian or "
    f"Ubuntu, `xcode-select --install` on macOS), {_REINSTALL}"
)


@functools.cache
def module(name: str) -> ModuleType:
    """The module behind a name that :func:`choose` returned. Raises ImportError if it is absent."""
    if name == "avx512" and not module("baseline").has_vector_popcount():
        # The same float kernels, with a Hamming search that counts bits a word at a time.
        return importlib.import_module("pytsm._cpu_skylake")
    return importlib.import_module(_MODULES[name])


@functools.cache
def problem(name: str) -> str | None:
    """Why a backend cannot be loaded, or None if it can."""
    try:
        module(name)
    except ImportError as error:
        return str(error)
    return None


def remedy(name: str) -> str:
    """A sentence that says how to get a backend that cannot be loaded."""
    return f"To get these kernels, {_GPU_REMEDIES.get(name, _CPU_REMEDY)}."


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this CPU runs, slowest first."""
    return () if problem("baseline") else tuple(module("baseline").instruction_sets())


def _checked(name: str) -> str:
    choices = ("auto", "reference", *instruction_sets())
    if name not in choices:
        raise ValueError(f"backend must be one of {', '.join(choices)} on this CPU, not {name!r}")
    return name


_DEFAULT = _checked(os.environ.get("PYTSM_BACKEND", "auto"))
_FASTEST = ("baseline", *instruction_sets())[-1]


class _Setting(threading.local):
    def __init__(self) -> None:
        self.name = _DEFAULT


_setting = _Setting()


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Forces a backend in this thread.

    Args:
        name: ``"reference"`` is plain torch on every device. ``"baseline"``, ``"avx2"`` and
            ``"avx512"`` pick the CPU kernels' instruction set, and ``"auto"`` takes the fastest.
            The environment variable ``PYTSM_BACKEND`` sets the default.

    Returns:
        A context manager, which can also decorate a function.

    Example:
        >>> with pytsm.backend("reference"):
        ...     expected = layer(x)
    """
    previous, _setting.name = _setting.name, _checked(name)
    try:
        yield
    finally:
        _setting.name = previous


def current() -> str:
    """The name that :func:`backend` set in this thread, to pass on to a thread that it starts."""
    return _setting.name


@functools.cache
def _loads_or_warns(name: str) -> bool:
    if reason := problem(name):
        warnings.warn(
            f"pytsm's {name} kernels did not load ({reason}), so it takes the slower plain-torch "
            f"path, which gives the same results. {remedy(name)}",
            RuntimeWarning,
            stacklevel=2,
        )
    return not reason


def _usable(name: str) -> bool:
    return _loads_or_warns(name)


# What torch.compiler.assume_constant_result does, without the second it takes to import Dynamo.
_usable._dynamo_marked_constant = True  # type: ignore[attr-defined]


def choose(device_type: str, gpu: str = "cuda") -> str:
    """What should run an op on this kind of device: an instruction set, ``gpu`` or "reference".

    ``gpu`` names the op's GPU backend: "cuda", "triton", or "reference" if it has none.
    """
    name = _setting.name
    if device_type == "cpu":
        name = _FASTEST if name == "auto" else name
    elif name != "reference":
        name = gpu if device_type == "cuda" else "reference"
    return name if name == "reference" or _usable(name) else "reference"


def cpu_kernels() -> ModuleType | None:
    """The compiled module that CPU work should use, or None where the reference should do it."""
    name = choose("cpu")
    return module(name) if name in instruction_sets() else None


if instruction_sets():
    # A forked child inherits OpenMP's record of its threads but not the threads, and would wait
    # for them for ever. The pool restarts by itself in both processes.
    os.register_at_fork(before=module("baseline").stop_threads)
