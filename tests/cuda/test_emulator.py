"""The emulator finds the faults that it is there to find."""

import pytest
import torch

from pytsm.nn.grud import GRUD
from tests.cuda.emulation import ROOT, Chip, emulate
from tests.grud_cases import assert_matches_reference, random_inputs


def barriers(source, call):
    lines = (ROOT / "csrc/cuda" / source).read_text().splitlines()
    return [number for number, line in enumerate(lines, 1) if call in line]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("source", "call", "size"),
    [("grud_narrow.cu", "__syncthreads()", 40), ("grud_wide.cu", "this_grid().sync()", 129)],
)
def test_a_removed_barrier_gives_a_wrong_result(source, call, size, reverse):
    inputs = random_inputs(1, 3, 2, size, ragged=False)
    in_the_time_loops = barriers(source, call)[-4:]
    assert len(in_the_time_loops) == 4
    with emulate(reverse=reverse):
        assert_matches_reference(inputs)
    for line in in_the_time_loops:
        with emulate(reverse=reverse, removed_barrier=line), pytest.raises(AssertionError):
            assert_matches_reference(inputs)


def test_a_launch_past_a_limit_is_refused():
    with (
        emulate(Chip(multiprocessors=1, shared_bytes=1024)),
        pytest.raises(RuntimeError, match="more shared memory"),
    ):
        GRUD(2, 3)(torch.zeros(1, 1, 2))
