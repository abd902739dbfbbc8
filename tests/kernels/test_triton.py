"""The Triton kernels: interpreted, compiled ahead of time, and on a GPU if there is one."""

import importlib.util
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch

from benchmarks.padded_hitanet import ragged_lengths
from pytsm.ops.attention import MAX_TRITON_HEAD, ragged_attention
from pytsm.ops.pooling import MAX_TRITON_WIDTH
from tests import ragged_cases, triton_workers
from tests.ragged_cases import assert_near, check_op, prepared, results_and_gradients

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}  # for one block
BOTH = {"timed": True, "causal": True}
# Tiles of 16 and 32 steps come first: Triton 3.6's assembler has known faults there on Hopper.
CASES = [
    ("attention", [17, 0, 1, 35], {"dtype": F32, "dim": 20, **BOTH}),
    ("attention", [0, 33, 3, 0], {"dtype": BF16, "dim": 64, "heads": 1}),
    ("attention", [70, 5], {"dtype": F16, "dim": 16, "heads": 1, **BOTH}),
    ("attention", [3, 64], {"dtype": F32, "dim": 64, "heads": 1}),
    ("attention", [18], {"dtype": F32, "dim": 130, "heads": 1, **BOTH}),
    ("attention", [37], {"dtype": BF16, "dim": 130, "heads": 1, **BOTH}),
    ("pooling", [40, 0, 1, 16], {"dtype": F32}),
    ("pooling", [0, 17], {"dtype": F16, "width": 70, "key_size": 33, "features": 1}),
    ("pooling", [3, 20], {"dtype": BF16, "width": 256, "key_size": 64, "features": 64}),
    ("running_pooling", [20, 0, 1], {"dtype": F32}),
    ("running_pooling", [0, 9], {"dtype": BF16, "width": 600}),
    ("attention", [130, 2], {"dtype": F16, "dim": 3, "heads": 1, "timed": True}),
    ("attention", [63, 68], {"dtype": BF16, "dim": 64, "heads": 1, "causal": True}),
]
# What the layer needs beside its ops: each check, and its arguments.
LAYER_CHECKS = [
    (ragged_cases.check_steps, ([3, 0, 300], torch.float64)),
    (ragged_cases.check_steps, ([0, 5], torch.int64)),
    (ragged_cases.check_unread_bad_steps, ([3, -1, 7], 6)),
    (ragged_cases.check_unread_bad_steps, ([2, 3], 2)),
    (ragged_cases.check_unread_bad_steps, ([2, 1], 9)),
    (ragged_cases.check_causal_layer, ([5, 0, 2],)),
    (ragged_cases.check_no_leak_from_later_values, (40,)),
]


def label(value):
    if callable(value):
        return value.__name__
    return " ".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else str(value)


def worker(start, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start, arguments) as pool:
        yield lambda function, *given, **named: pool.submit(function, *given, **named).result()


@pytest.fixture(scope="module")
def interpret():
    yield from worker(triton_workers.start_interpreter)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    yield from worker(triton_workers.start_compiler, str(tmp_path_factory.mktemp("triton")))


@pytest.mark.parametrize(("name", "lengths", "options"), CASES, ids=label)
def test_interpreted(interpret, name, lengths, options):
    interpret(check_op, name, lengths, **options)


def test_interpreted_layer(interpret):
    interpret(ragged_cases.check_layer, [6, 0, 3], time_bias=True)
    interpret(ragged_cases.check_layer, [2, 4], global_time=False)
    interpret(ragged_cases.check_layer, [0, 0])


@pytest.mark.parametrize(("check", "arguments"), LAYER_CHECKS, ids=label)
def test_interpreted_steps(interpret, check, arguments):
    interpret(check, *arguments)


def test_interpreted_programs_that_take_several_sequences(interpret):
    interpret(triton_workers.check_pooling_with_two_programs, [2, 0, 3, 1, 18])


@pytest.mark.parametrize("name", ragged_cases.OPS)
def test_interpreted_bad_offsets_stay_inside_the_buffers(interpret, name):
    interpret(triton_workers.check_bounds, name, [-5, 4, 2, 2**40, -(2**40), 99])


def builds():
    """Every kernel for each GPU, at sizes that need the most room; all of them on request."""
    largest = {"width": MAX_TRITON_WIDTH, "key_size": 128, "features": 64}
    if "PYTSM_ALL_BUILDS" in os.environ:
        sizes = [
            ("attention", length, {"dim": dim, **BOTH})
            for length in (17, 50, 300)
            for dim in (16, 32, 64, 128, MAX_TRITON_HEAD)
        ]
        sizes += [("attention", 300, {"dim": 64}), ("pooling", 9, {}), ("pooling", 9, largest)]
        sizes += [("running_pooling", 9, {"width": width}) for width in (8, 4096)]
        return [
            (name, gpu, length, options | {"dtype": dtype})
            for gpu in SHARED_MEMORY
            for dtype in (F32, F16, BF16)
            for name, length, options in sizes
        ]
    return [
        ("attention", 80, 300, {"dtype": F16, "dim": 64}),
        ("attention", 86, 300, {"dtype": F32, "dim": MAX_TRITON_HEAD, **BOTH}),
        ("attention", 90, 300, {"dtype": F32, "dim": 128, **BOTH}),
        ("attention", 90, 17, {"dtype": BF16, "dim": 64, **BOTH}),
        ("pooling", 86, 9, {"dtype": F32, **largest}),
        ("pooling", 90, 9, {"dtype": BF16}),
        ("running_pooling", 90, 9, {"dtype": F32}),
    ]


@pytest.mark.parametrize(("name", "capability", "length", "options"), builds(), ids=label)
def test_each_kernel_compiles_once_for_all_batches_and_fits(
    build, name, capability, length, options
):
    batches = [[length], [length] * 16, [1, 2 * length], [length - 1] * 3]
    binaries = build(triton_workers.compile_op, name, capability, batches, **options)
    assert len(binaries) == (3 if name == "attention" else 2)
    for shared, spilled in binaries:
        assert shared <= SHARED_MEMORY[capability]
        if name == "attention":
            assert spilled <= 8  # the assembler may trade two registers for one more block


def test_the_steps_kernel_compiles_once_for_all_batches(build):
    assert build(triton_workers.compile_steps, 90, [[1], [16] * 16, [3, 300]]) == 1


@pytest.mark.parametrize(("mean", "least_use"), [(17, 0.5), (50, 0.65), (200, 0.8)])
def test_ragged_histories_fill_their_tiles(mean, least_use):
    from pytsm.kernels.attention import choose_tiles

    lengths = np.array(ragged_lengths(500, mean, 3 * mean))
    own, walk, _ = choose_tiles(lengths.mean(), 64, BF16)
    computed = np.ceil(lengths / own) * own * np.ceil(lengths / walk) * walk
    assert np.square(lengths).sum() > least_use * computed.sum()


def test_the_cpu_path_does_not_import_triton():
    script = """
import sys, torch
from pytsm.nn.attention import TimeAwareAttention
TimeAwareAttention(8)(torch.ones(1, 2, 8), torch.ones(1, 2))[0].sum().backward()
assert "triton" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "lengths", "options"), CASES, ids=label)
def test_small_on_gpu(name, lengths, options):
    check_op(name, lengths, "cuda", **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options"),
    [("attention", {"dim": 20, **BOTH}), ("pooling", {}), ("running_pooling", {})],
    ids=label,
)
def test_long_and_many_sequences_on_gpu_repeat_on_a_side_stream(name, options):
    check_op(name, [1500, 7], "cuda", **options)
    check_op(name, [2] * 70_000, "cuda", **options)
    op, make = ragged_cases.OPS[name]
    inputs = prepared(make([300, 1, 65], **options), f"cuda:{torch.cuda.device_count() - 1}")
    expected = results_and_gradients(op, inputs)
    stream = torch.cuda.Stream(inputs["offsets"].device)
    torch.cuda.synchronize(stream.device)
    with torch.cuda.stream(stream):
        for _ in range(10):
            torch.testing.assert_close(results_and_gradients(op, inputs), expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("check", "arguments"), LAYER_CHECKS, ids=label)
def test_small_steps_on_gpu(check, arguments):
    check(*arguments, "cuda")


@pytest.mark.gpu
def test_layer_on_gpu():
    ragged_cases.check_layer([70, 0, 3], "cuda", time_bias=True)


@pytest.mark.gpu
def test_more_than_two_to_the_31_cells_on_gpu():
    if torch.cuda.mem_get_info()[0] < 16e9:
        pytest.skip("needs 16 GB of free GPU memory")
    rows = 2**31 // (3 * 64) // 64 * 64 + 128
    qkv = torch.randn(rows, 3, 1, 64, dtype=BF16, device="cuda", requires_grad=True)
    offsets = torch.arange(0, rows + 1, 64, device="cuda")
    tail = qkv.detach()[-64:].clone().requires_grad_()
    results = []
    for given, bounds in ((qkv, offsets), (tail, offsets[:2])):
        out = ragged_attention(given, bounds, causal=True)[-64:]
        results.append((out.detach(), torch.autograd.grad(out.square().sum(), given)[0][-64:]))
    for pair in zip(*results, strict=True):
        assert_near(*pair, 0)
