"""TimeAwareAttention on a GPU beside the same model on padded SDPA."""

import pytest
import torch

from benchmarks.attention_contests import milliseconds_and_ratios
from benchmarks.gpu import DEVICE, DRY_RUN, kernel_microseconds, needs_gpu, race_on_gpu
from benchmarks.padded_hitanet import padded_hitanet, ragged_lengths, visits
from pytsm.nn.attention import TimeAwareAttention
from pytsm.timing import stepper

pytestmark = needs_gpu

# batch, mean length, longest
BATCHES = [(3, 4, 9)] if DRY_RUN else [(50, 17, 51), (4096, 17, 51), (256, 200, 1000)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", BATCHES, ids=str)
def test_layer(benchmark, report, shape, dtype):
    layer = TimeAwareAttention(256).to(DEVICE)
    x, times, lengths = visits(ragged_lengths(*shape), 256, DEVICE)
    known = lengths.cpu()  # as a data loader has them; the layer then never waits for the GPU
    mixed = torch.autocast(DEVICE, torch.bfloat16, enabled=dtype is torch.bfloat16)
    forwards = {
        "pytsm": mixed(lambda: layer(x, times, known)[0].float()),
        "padded SDPA": mixed(lambda: padded_hitanet(layer, x, times, lengths)[0].float()),
    }
    with torch.no_grad():
        tolerance = 1e-3 if dtype is torch.float32 else 0.1
        torch.testing.assert_close(*(call() for call in forwards.values()), rtol=0, atol=tolerance)
    steps = {name: stepper(call, [x, *layer.parameters()]) for name, call in forwards.items()}
    row = milliseconds_and_ratios(race_on_gpu(benchmark, steps))
    for name, step in steps.items():
        row[f"{name}, ms in kernels"] = sum(kernel_microseconds(step, 3).values()) / 1e3
    title = "TimeAwareAttention, forward and backward (goal: 2x)"
    report(title, **{"batch, mean, longest": shape}, dtype=dtype, **row)
