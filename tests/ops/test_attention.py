import os
import signal
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from pytsm.ops import backends
from pytsm.ops.attention import ragged_attention
from tests.ragged_cases import attention_inputs, check_no_leak_from_later_values, check_op, prepared


@pytest.mark.parametrize("causal", [False, True])
def test_the_reference_is_torchs_attention_on_each_sequence(causal):
    inputs = prepared(attention_inputs([5, 0, 1, 9], timed=True, causal=causal), wide=True)
    out, offsets = ragged_attention(**inputs), inputs["offsets"].tolist()
    for rows in map(slice, offsets, offsets[1:]):
        q, k, v = inputs["qkv"][rows].permute(1, 2, 0, 3)
        times = inputs["times"][rows]
        bias = -inputs["decay"][:, None, None] * (times[:, None] - times).abs()
        if causal:
            bias = bias + torch.full_like(bias, -torch.inf).triu(1)
        expected = functional.scaled_dot_product_attention(q, k, v, bias)
        torch.testing.assert_close(out[rows], expected.transpose(0, 1))


@given(
    lengths=st.lists(st.sampled_from([0, 1, 2, 15, 17, 48, 49, 64, 65, 130]), max_size=3),
    heads=st.integers(1, 3),
    dim=st.sampled_from([1, 3, 16, 17, 70]),
    timed=st.booleans(),
    causal=st.booleans(),
)
def test_the_kernel_matches_the_reference(instruction_set, lengths, heads, dim, timed, causal):
    check_op("attention", lengths, heads=heads, dim=dim, timed=timed, causal=causal)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    check_op("attention", [7, 20], timed=True, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_the_clocks_origin_does_not_matter(dtype):
    inputs = attention_inputs([3, 2], timed=True) | {"times": torch.tensor([0.0, 1, 3, 0, 2])}
    late = inputs["times"].to(dtype) + torch.tensor([1, 1, 1, 5, 5]) * 1_700_000_000
    assert torch.equal(ragged_attention(**inputs | {"times": late}), ragged_attention(**inputs))


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("step", [1, 47, 50, 66])
def test_an_infinite_value_reaches_no_earlier_step(backend, step):
    with backends.backend(backend):
        check_no_leak_from_later_values(step)


def test_a_huge_gap_hides_all_other_steps():
    inputs = attention_inputs([70]) | {"times": torch.arange(70) * 1e5, "decay": torch.ones(2)}
    torch.testing.assert_close(ragged_attention(**inputs), inputs["qkv"][:, 2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"qkv": torch.zeros(5, 2, 2, 8)}, "qkv must be"),
        ({"qkv": torch.zeros(5, 3, 2, 8, dtype=torch.int64)}, "qkv must be floats"),
        ({"decay": None}, "both or neither"),
        ({"decay": torch.ones(3)}, r"decay must have shape \[2\]"),
        ({"times": torch.ones(4)}, r"times must have shape \[5\]"),
        ({"times": torch.ones(5, device="meta")}, "times is on meta"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        ragged_attention(**attention_inputs([3, 2], timed=True) | change)


@pytest.mark.parametrize("written", ["out", "grad_qkv"])
def test_ctrl_c_ends_the_kernel_before_its_work_is_done(written):
    rows = 200_000
    buffers = {"qkv": torch.ones(rows, 3, 1, 8), "offsets": torch.tensor([0, rows])}
    buffers |= {"out": torch.ones(rows, 8), "log_total": torch.full((rows,), 20.0)}
    if written == "grad_qkv":
        buffers |= {"grad_out": torch.ones(rows, 8), "grad_qkv": torch.empty(rows, 24)}
    buffers[written].fill_(7)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        backends.cpu_kernels().attention(buffers, rows, 1, 1, 8, False, 2)
    signal.signal(signal.SIGINT, before)
    assert (buffers[written][:, 0] == 7).sum() > rows / 2
