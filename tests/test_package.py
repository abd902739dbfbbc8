"""What importing pytsm loads, and how it shares OpenMP."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import pytsm


def run(program, **environment):
    command = [sys.executable, "-c", program]
    return subprocess.check_output(command, env=os.environ | environment, text=True, timeout=300)


def test_every_public_name_loads():
    pytest.importorskip("distributed")
    assert all(getattr(pytsm, name) for name in pytsm.__all__)
    with pytest.raises(AttributeError, match="no attribute 'GRU'"):
        _ = pytsm.GRU


def test_layers_and_index_load_little():
    loaded = run("""
import sys, pytsm
assert "torch" not in sys.modules
import torch
pytsm.nn.GRUD(2, 3)(torch.zeros(1, 2, 2))[0].sum().backward()
pytsm.HammingIndex(8)
print(*sys.modules)
""").split()
    heavy = {"pandas", "sklearn", "matplotlib", "dask", "triton", "torch._dynamo"}
    assert heavy.isdisjoint(loaded)


@pytest.mark.parametrize(
    "order", ["pytsm.nn, faiss, sklearn.cluster", "faiss, sklearn.cluster, pytsm.nn"]
)
def test_brings_no_second_openmp(order):
    pytest.importorskip("faiss")
    runtimes = run(f"""
import {order}, torch
pytsm.nn.GRUD(20, 30)(torch.zeros(16, 20, 20))
print(*{{line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}})
""").split()
    # FAISS and scikit-learn ship their own copies under other names.
    (shared,) = [path for path in runtimes if "libgomp-" not in path or "torch" in path]
    assert "pytsm" not in Path(shared).parts[-3:]


def test_a_forked_child_can_use_threads():
    assert (
        run("""
import multiprocessing, torch, pytsm
torch.set_num_threads(2)
layer, x = pytsm.nn.GRUD(20, 30), torch.randn(16, 20, 20)
def total(_):
    return layer(x)[0].sum().item()
before = total(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map(total, [0]) == [before] == [total(0)])
""")
        == "True\n"
    )


def test_a_broken_module_warns_once_and_falls_back():
    assert (
        run(
            """
import sys, warnings, torch
sys.modules["pytsm._cpu_baseline"] = None
import pytsm
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        output, _ = pytsm.nn.GRUD(2, 3)(torch.zeros(1, 2, 2))
print(list(output.shape), ["did not load" in str(warning.message) for warning in caught])
""",
            PYTSM_BACKEND="auto",
        )
        == "[1, 2, 3] [True]\n"
    )


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="auto, reference, baseline"), pytsm.backend("gpu"):
        pass
