"""Fixtures that the tests and the benchmarks share."""

import os
from pathlib import Path

import pytest
import torch

import pytsm
from pytsm.ops import backends


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets."""
    if "PYTSM_DATA" not in os.environ:
        pytest.skip("set PYTSM_DATA to the folder of public data sets")
    return Path(os.environ["PYTSM_DATA"]).resolve()


@pytest.fixture(params=backends.instruction_sets())
def instruction_set(request):
    """Runs a test once on each instruction set that this CPU has."""
    with pytsm.backend(request.param):
        yield request.param


@pytest.fixture
def set_threads():
    """torch.set_num_threads, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
