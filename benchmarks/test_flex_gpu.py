"""Time-biased attention on a GPU beside FlexAttention, which can take minutes to compile."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.attention_contests import milliseconds_and_ratios
from benchmarks.gpu import DEVICE, DRY_RUN, needs_gpu, race_on_gpu
from benchmarks.padded_hitanet import ragged_lengths
from pytsm.ops.attention import ragged_attention
from pytsm.ops.ragged import locate
from pytsm.timing import stepper

pytestmark = needs_gpu

LENGTHS = [[1, 9, 3]] if DRY_RUN else [ragged_lengths(96, 200, 1000), [4096] * 4]


@pytest.mark.parametrize("lengths", LENGTHS, ids=len)
def test_time_bias(benchmark, report, lengths):
    """FlexAttention gets the same unpadded rows, and its block mask is made outside the timing."""
    rows, offsets = sum(lengths), torch.tensor([0, *lengths], device=DEVICE).cumsum(0)
    owners, steps = locate(offsets, rows)
    qkv = torch.randn(rows, 3, 4, 64, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    times = (steps + torch.rand(rows, device=DEVICE)) / 100
    decay = torch.logspace(0, -2, 4, device=DEVICE, requires_grad=True)
    apart = [
        part.requires_grad_() for part in qkv.detach().permute(1, 2, 0, 3)[:, None].contiguous()
    ]
    mask = create_block_mask(
        lambda b, h, i, j: owners[i] == owners[j], None, None, rows, rows, DEVICE
    )
    # A dry run checks only that both compute the same: the CPU's FlexAttention has no backward.
    flex = flex_attention if DRY_RUN else torch.compile(flex_attention, dynamic=False)
    key_times = times.clone()

    def ours():
        return ragged_attention(qkv, offsets, times, decay)

    def theirs(q, k, v, rates):
        def biased(score, b, h, i, j):
            return score - rates[h] * (times[i] - key_times[j]).abs()

        return flex(q, k, v, biased, mask)[0].transpose(0, 1)

    fixed = decay.detach()
    if DRY_RUN:
        apart = [part.detach() for part in apart]
    torch.testing.assert_close(ours().detach(), theirs(*apart, fixed).detach(), rtol=0, atol=0.05)
    contenders = {"pytsm": stepper(ours, [qkv, decay])}
    if not DRY_RUN:
        contenders["Flex, fixed decay"] = stepper(lambda: theirs(*apart, fixed), apart)
        contenders["Flex, learned decay"] = stepper(lambda: theirs(*apart, decay), [*apart, decay])
    row = milliseconds_and_ratios(race_on_gpu(benchmark, contenders))
    title = "Time-biased attention, bfloat16, forward and backward (goal: 1x)"
    report(title, sequences=len(lengths), rows=rows, **row)
