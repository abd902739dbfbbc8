"""The attention ops and layers. Peers get batches that are bucketed by length."""

import torch

from benchmarks.attention_contests import layer_calls, op_calls, steps_calls
from benchmarks.padded_hitanet import visits
from benchmarks.wide.layers import Differentiable, uneven
from pytsm import nn, ops


class RaggedAttention(Differentiable):
    title, axes = "ops.ragged_attention", "batch, steps, head width"
    tiny, usual, tenfold = (1, 6, 8), (40, 90, 32), (400, 90, 32)
    awkward = ((45, 19, 48, "equal"), (1, 3001, 24, "equal"), (32, 700, 16, "one long"))

    def prepare(self, batch, steps, width, kind="ragged"):
        self.lengths, self.width = uneven(batch, steps, kind), width

    def _calls(self, train):
        return op_calls(self.lengths, self.width, train)


class Pooling(Differentiable):
    title, axes = "ops.time_aware_pooling", "batch, steps, width"
    tiny, usual, tenfold = (1, 6, 16), (40, 90, 128), (400, 90, 128)

    def prepare(self, batch, steps, width):
        offsets = torch.tensor([0, *uneven(batch, steps)]).cumsum(0)
        ages = torch.rand(int(offsets[-1]))
        shapes = (len(ages), width), (batch, 64), (batch, 2), (width,), (64,), (64,), (64, 64), 64
        self.leaves = hidden, *rest = [(0.1 * torch.randn(s)).requires_grad_() for s in shapes]
        self.run = lambda: ops.time_aware_pooling(hidden, offsets, ages, *rest)[0]


class TimeAwareAttention(RaggedAttention):
    title, axes = "nn.TimeAwareAttention", "batch, steps, width"
    tiny, usual, tenfold = (1, 6, 32), (40, 90, 128), (400, 90, 128)
    awkward = ((29, 71, 108, "equal"), (5, 21, 1024, "equal"), (32, 700, 64, "one long"))

    def _calls(self, train):
        return layer_calls(self.lengths, self.width, train)


class EveryStep(TimeAwareAttention):
    title, awkward = "nn.TimeAwareAttention.steps", ((29, 71, 108, "equal"),)

    def _calls(self, train):
        return steps_calls(self.lengths, self.width, train)


class HiTANet(Differentiable):
    title, axes = "nn.HiTANet", "batch, visits, width"
    tiny, usual, tenfold = (1, 6, 32), (40, 60, 128), (400, 60, 128)

    def prepare(self, batch, steps, width):
        _, times, lengths = visits(uneven(batch, steps), 1)
        offsets = 4 * torch.arange(int(lengths.sum()) + 1)
        model, codes = nn.HiTANet(2000, width=width), torch.randint(2000, (int(offsets[-1]),))
        self.leaves = list(model.parameters())
        self.run = lambda: model(codes, offsets, times, lengths)[0]


JOBS = (RaggedAttention, Pooling, TimeAwareAttention, EveryStep, HiTANet)
