"""GRU-D's CUDA kernels against the float64 reference, on the emulator and on a GPU."""

import copy
import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pytsm
from pytsm.nn.grud import GRUD, VARIANTS
from pytsm.ops.grud import Inputs, grud
from pytsm.ops.grud_reference import reference
from tests.cuda.emulation import CHIPS, emulate
from tests.grud_cases import assert_matches_reference, random_inputs, results_and_gradients

NARROW_AND_WIDE = pytest.mark.parametrize("size", [20, 131])


def moved(inputs, device):
    return Inputs._make(None if tensor is None else tensor.to(device) for tensor in inputs)


@pytest.mark.parametrize("size", [1, 7, 32, 33, 64, 65, 128, 129, 257])
def test_awkward_sizes(device, size):
    assert_matches_reference(random_inputs(1, 1, 3, size, "decay", *[False] * 3), device=device)
    assert_matches_reference(random_inputs(5, 9, 3, size), device=device)


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants(device, variant):
    assert_matches_reference(random_inputs(3, 17, 35, 9, variant), variant == "forward", device)


@NARROW_AND_WIDE
def test_wide_batches_without_decay_lengths_or_state(device, size):
    assert_matches_reference(random_inputs(19, 3, 2, size, "mean", *[False] * 3), device=device)


@pytest.mark.parametrize("reverse", [False, True])
def test_wide_layers_split_rows_and_units_over_a_large_chip(reverse):
    with emulate(CHIPS["sm_90"]._replace(multiprocessors=11), reverse):
        assert_matches_reference(random_inputs(27, 3, 2, 150))


@torch.no_grad()
def test_a_batch_past_the_grid_limit():
    layer, x = GRUD(1, 2), random_inputs(70_000, 2, 1, 1).x
    with emulate():
        found = layer(x)[0]
    torch.testing.assert_close(found, torch.cat([layer(half)[0] for half in x.chunk(2)]))


@pytest.mark.parametrize("size", [32, 64, 128])
def test_more_rows_than_blocks(device, size):
    rows = 1200 if device == "cuda" else 1700 // size
    assert_matches_reference(random_inputs(rows, 3, 2, size), device=device)


@pytest.mark.parametrize("with_times", [False, True])
def test_rare_values_in_one_long_row_among_short_ones(device, with_times):
    inputs = random_inputs(4, 250, 5, 16)._replace(lengths=torch.tensor([2, 250, 0, 97]))
    inputs.x[torch.rand_like(inputs.x) < 0.95] = torch.nan
    inputs.x[..., 0] = torch.nan
    inputs.decay_x_weight.mul_(0.02), inputs.decay_h_weight.mul_(0.02)
    assert_matches_reference(inputs if with_times else inputs._replace(times=None), device=device)


@settings(max_examples=12)
@given(
    sizes=st.tuples(st.integers(0, 9), st.integers(0, 18), st.integers(1, 70), st.integers(1, 150)),
    variant=st.sampled_from(list(VARIANTS)),
    extras=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    seed=st.integers(0, 1000),
)
def test_any_shape(device, sizes, variant, extras, seed):
    inputs = random_inputs(*sizes, variant, *extras, seed)
    assert_matches_reference(inputs, variant == "forward", device)


@NARROW_AND_WIDE
def test_no_rows_or_no_steps(device, size):
    for batch, steps in ((0, 3), (2, 0)):
        assert_matches_reference(random_inputs(batch, steps, 3, size), device=device)


@NARROW_AND_WIDE
def test_repeats_exactly(device, size):
    inputs = random_inputs(*((300, 40) if device == "cuda" else (3, 4)), 5, size)
    first = results_and_gradients(grud, inputs, device=device)
    for _ in range(20 if device == "cuda" else 1):
        again = results_and_gradients(grud, inputs, device=device)
        torch.testing.assert_close(again, first, rtol=0, atol=0)


@NARROW_AND_WIDE
@pytest.mark.parametrize("padding", [math.nan, 1e30])
def test_a_row_depends_on_neither_its_batch_nor_its_padding(device, size, padding):
    layer, lengths = GRUD(3, size, device=device), [1, 3, 17]
    x, times = torch.randn(3, 17, 3, device=device), torch.rand(3, 17, device=device).cumsum(1)
    for row, length in enumerate(lengths):
        x[row, length:], times[row, length:] = padding, padding
    output, _ = layer(x.requires_grad_(), times, lengths)
    output.sum().backward()
    for row, length in enumerate(lengths):
        alone, _ = layer(x[row, None, :length], times[row, None, :length])
        torch.testing.assert_close(output[row, :length], alone[0])
        assert not output[row, length:].any() and not x.grad[row, length:].any()


@NARROW_AND_WIDE
@pytest.mark.parametrize("clock", [None, torch.int64, torch.float64])
@torch.no_grad()
def test_streaming_far_from_the_clocks_origin(device, size, clock):
    layer, x = GRUD(3, size, device=device), random_inputs(2, 20, 3, 1).x.to(device)
    steps = torch.ones(2, 20).long() if clock is None else torch.randint(3, (2, 20))
    times, state = steps.cumsum(1).to(device), None
    for part in (slice(0, 1), slice(1, 3), slice(3, 20)):
        far = None if clock is None else (1_700_000_000 + times[:, part]).to(clock)
        state = layer.final(x[:, part], far, state=state)
    with pytsm.backend("reference"):
        torch.testing.assert_close(state[:3], layer(x, times)[1][:3])


@NARROW_AND_WIDE
def test_a_bad_value_turns_its_row_alone_to_nan(device, size):
    inputs = random_inputs(8, 4, 3, size)._replace(lengths=torch.tensor([4, 3, 4, 4, 4, 4, 4, 2]))
    inputs.x[1, 2, 0], inputs.times[2, 3], inputs.times[3, 1] = math.inf, 0, math.nan
    inputs.time[4], inputs.lengths[5], inputs.lengths[6] = 5000, 1 << 40, -1
    inputs.x[7, 3] = math.inf  # in the padding
    inputs.weight_hh.requires_grad_()
    found = grud(moved(inputs, device))
    assert found.hidden.isnan().all(1).tolist() == [False, *[True] * 6, False]
    wanted = reference(inputs, False)
    torch.testing.assert_close(found[:2], wanted[:2], equal_nan=True, check_device=False)
    found.output.sum().backward()  # stays within its buffers


def test_stacked_layers_in_both_directions_with_dropout(device):
    layer = GRUD(4, 6, num_layers=2, bidirectional=True, dropout=0.3, device=device)
    x = random_inputs(3, 6, 4, 1).x.to(device)

    def gradients(backend):
        torch.manual_seed(1)
        with pytsm.backend(backend):
            output, _ = layer(x, lengths=[6, 2, 4])
        return output, torch.autograd.grad(output.square().sum(), list(layer.parameters()))

    torch.testing.assert_close(gradients("auto"), gradients("reference"), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "autocast"), list(itertools.product([torch.float16, torch.bfloat16], [False, True]))
)
def test_half_precision_accumulates_in_float32(device, dtype, autocast):
    layer = GRUD(3, 16, device=device).to(dtype)
    exact = copy.deepcopy(layer).float()
    x = random_inputs(2, 40, 3, 1).x.to(device, dtype)
    times = torch.arange(40, device=device) + 100_000 * (torch.arange(40, device=device) > 9)
    with torch.autocast(device, dtype, enabled=autocast):
        used = copy.deepcopy(exact) if autocast else layer
        output, _ = used(x, times)
    with pytsm.backend("reference"):
        wanted, _ = exact(x.float(), times)
    output.sum().backward(), wanted.sum().backward()
    rounding = {"rtol": torch.finfo(dtype).eps, "atol": 1e-4, "check_dtype": False}
    torch.testing.assert_close(output, wanted, **rounding)
    torch.testing.assert_close(used.weight_hh.grad, exact.weight_hh.grad, **rounding)


def test_fifty_batch_sizes_take_one_compilation(device):
    layer, x = GRUD(3, 4, device=device), random_inputs(60, 2, 3, 1).x.to(device)
    graphs = []

    def count(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=count)
    for batch in range(60, 10, -1):
        part = x[:batch].clone()
        assert torch.equal(compiled(part)[0], layer(part)[0])
    assert len(graphs) == 1 and "'cuda'" in graphs[0].code


def test_opcheck(device):
    inputs = moved(random_inputs(3, 4, 3, 5), device)
    inputs.x.nan_to_num_(), inputs.weight_hh.requires_grad_()
    torch.library.opcheck(torch.ops.pytsm.grud, (*inputs, False, True, False, True, "cuda"))
