"""The attention layers under onnxruntime, at other sizes than they were exported with."""

import pytest
import torch

from pytsm.nn import HiTANet, LeastSquaresAttention, TimeAwareAttention

runtime = pytest.importorskip("onnxruntime")


class AllLayers(torch.nn.Module):
    """One graph for all of them, because an export takes seconds."""

    def __init__(self):
        super().__init__()
        self.hitanet = HiTANet(5, width=4, heads=2, time_scale=30)
        self.causal = TimeAwareAttention(4, 2, time_scale=30, time_bias=True, causal=True)
        self.least_squares = LeastSquaresAttention(3, 4, max_steps=600)

    def forward(self, x, values, times, lengths, codes, offsets):
        return (
            *self.hitanet(codes, offsets, times, lengths),
            self.causal.steps(x, times, lengths),
            *self.least_squares(x, values, lengths),
        )


def inputs(lengths, longest):
    lengths, shape = torch.tensor(lengths), (len(lengths), longest)
    padding = torch.arange(longest) >= lengths[:, None]
    x = torch.randn(*shape, 4).masked_fill(padding[..., None], torch.nan)
    values = torch.randn(*shape, 3).masked_fill(torch.rand(*shape, 3) < 0.3, torch.nan)
    times = 1.7e9 + 9 * torch.rand(shape, dtype=torch.float64).cumsum(1)
    offsets = torch.cat([torch.tensor([0]), torch.randint(4, (int(lengths.sum()),)).cumsum(0)])
    return x, values, times, lengths, torch.randint(5, (int(offsets[-1]),)), offsets


def test_one_export_serves_every_batch_size_and_length():
    model, rows = AllLayers().eval(), torch.export.Dim("rows")
    padded = {0: rows, 1: torch.export.Dim("steps", max=600)}
    flat = {0: torch.export.Dim.DYNAMIC}
    shapes = padded, padded, padded, {0: rows}, flat, flat
    program = torch.onnx.export(model, inputs([8, 2], 8), dynamic_shapes=shapes, verbose=False)
    session = runtime.InferenceSession(program.model_proto.SerializeToString())

    def exported(*given):
        feed = {slot.name: t.numpy() for slot, t in zip(session.get_inputs(), given, strict=True)}
        return tuple(map(torch.from_numpy, session.run(None, feed)))

    for lengths, longest in [([13, 0, 5], 14), ([1], 1), ([0, 0], 3), ([600, 2], 600)]:
        given = inputs(lengths, longest)
        torch.testing.assert_close(exported(*given), model(*given), rtol=0, atol=2e-5)

    # A graph cannot raise, so a time that goes back spoils its own row alone.
    x, values, times, *rest = inputs([3, 3], 3)
    times[0, 2] = 0
    logits, _, each_step, *_ = exported(x, values, times, *rest)
    assert logits.isnan().any(1).tolist() == [True, False]
    assert each_step.isnan().any(2).tolist() == [[False, False, True], [False] * 3]
