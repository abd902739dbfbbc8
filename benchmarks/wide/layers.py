"""The ops and the torch modules."""

import torch

from benchmarks.grud_inputs import ragged_peers, wide_batch
from benchmarks.padded_hitanet import ragged_lengths
from benchmarks.wide.job import Job, agrees_with_plain_torch, beside_plain_torch
from pytsm import nn, ops
from pytsm.timing import dense, series, stepper


def uneven(batch, steps, kind="ragged"):
    """Lengths: "ragged" averages a third of ``steps``."""
    if kind == "one long":
        return [steps] + [5] * (batch - 1)
    return [steps] * batch if kind == "equal" else ragged_lengths(batch, steps / 3, steps)


class Differentiable(Job):
    """``prepare`` sets ``run``, which returns a tensor, and the ``leaves`` that it depends on."""

    def _calls(self, train):
        return beside_plain_torch(stepper(agrees_with_plain_torch(self.run), self.leaves, train))

    def forward(self):
        return self._calls(train=False)

    def with_backward(self):
        return self._calls(train=True)


class GRUDOp(Differentiable):
    title, axes = "ops.grud", "batch, steps, variables, hidden"
    tiny, usual, tenfold = (1, 6, 3, 16), (40, 60, 30, 96), (400, 60, 30, 96)

    def prepare(self, batch, steps, variables, hidden, kind="equal"):
        self.x, self.times = series(batch, steps, variables)
        self.lengths = None if kind == "equal" else torch.tensor(uneven(batch, steps, kind))
        self.layer = nn.GRUD(variables, hidden)
        self.leaves, self.run = list(self.layer.parameters()), self._run()

    def _run(self):
        given = self.layer.state_dict(keep_vars=True) | {"x": self.x, "times": self.times}
        inputs = ops.grud.Inputs(**dict.fromkeys(ops.grud.Inputs._fields) | given)
        return lambda: ops.grud.grud(inputs).output

    def _calls(self, train):
        calls = {"pytsm": stepper(agrees_with_plain_torch(self.run), self.leaves, train)}
        if self.lengths is not None:
            return calls | ragged_peers(self.x, self.lengths, self.layer.hidden_size, train)
        for kind in (torch.nn.GRU, torch.nn.LSTM):
            peer, run = dense(kind, self.x, self.layer.hidden_size)
            calls[f"nn.{kind.__name__}"] = stepper(run, peer.parameters(), train)
        return calls


class GRUD(GRUDOp):
    title = "nn.GRUD"
    awkward = (
        (1, 300, 23, 80),
        (3, 77, 11, 150),
        (67, 31, 1, 16),
        (37, 29, 1000, 48),
        (21, 23, 19, 1024),
        (1, 50, 19, 1024),
        (32, 1000, 12, 64, "one long"),
    )

    def _run(self):
        return lambda: self.layer(self.x, self.times, self.lengths)[0]

    def streamed_step(self):
        x, times = self.x[:, :1].contiguous(), self.times[:, :1].contiguous()
        cell = torch.nn.GRUCell(2 * x.shape[2], self.layer.hidden_size)
        both = torch.randn(len(x), cell.input_size)
        with torch.no_grad():
            state, hidden = self.layer(x, times)[1], cell(both)
        return {
            "pytsm": torch.no_grad()(lambda: self.layer(x, times, state=state)),
            "nn.GRUCell": torch.no_grad()(lambda: cell(both, hidden)),
        }


class SparseGRUD(GRUDOp):
    title = "nn.GRUD on SparseValues"
    tiny, usual, tenfold = (1, 6, 200, 16), (24, 40, 700, 48), (24, 40, 7000, 48)

    def prepare(self, batch, steps, variables, hidden):
        self.x, times = wide_batch(batch, steps, variables)
        self.layer, self.lengths = nn.GRUD(variables, hidden), None
        values = nn.SparseValues.from_dense(self.x)
        self.leaves, self.run = list(self.layer.parameters()), lambda: self.layer(values, times)[0]


class LeastSquares(Differentiable):
    title, axes = "ops.least_squares_attention", "batch, steps, variables, width"
    tiny, usual, tenfold = (1, 3, 3, 8), (50, 14, 30, 48), (500, 14, 30, 48)
    awkward = ((33, 9, 1, 40), (5, 9, 1000, 24))

    def prepare(self, batch, steps, variables, width):
        shapes = (batch, steps, width), (batch, steps, variables), *[(variables, width)] * 2
        self.leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
        self.run = lambda: ops.least_squares_attention(*self.leaves)[0]


class LeastSquaresAttention(LeastSquares):
    title, awkward = "nn.LeastSquaresAttention", ()

    def prepare(self, batch, steps, variables, width):
        layer, x = (
            nn.LeastSquaresAttention(variables, width, steps),
            series(batch, steps, variables),
        )
        states = torch.randn(batch, steps, width, requires_grad=True)
        self.leaves, self.run = [states, *layer.parameters()], lambda: layer(states, x[0]).pooled


class CAMELOT(LeastSquares):
    title, awkward = "nn.CAMELOT", ()

    def prepare(self, batch, steps, variables, width):
        model, x = nn.CAMELOT(variables, steps, width=width), series(batch, steps, variables)[0]
        self.leaves = [*model.encoder.parameters(), *model.attention.parameters()]
        self.run = lambda: model(x).cluster_logits


class JointBinaryEmbedding(Differentiable):
    title, axes = "nn.JointBinaryEmbedding, root_rank_loss", "batch, steps, variables"
    tiny, usual, tenfold = (4, 6, 3), (50, 25, 20), (500, 25, 20)

    def prepare(self, batch, steps, variables):
        model, x = nn.JointBinaryEmbedding(variables), torch.randn(batch, steps, variables)
        similar = torch.arange(batch) % 2 == torch.arange(batch)[:, None] % 2

        def loss():
            codes = model(x)
            return nn.root_rank_loss(torch.cdist(codes, codes, p=1), similar)

        self.leaves, self.run = list(model.parameters()), loss


class GAIN(Differentiable):
    title, axes = "nn.GAIN, TableGenerator", "rows, columns"
    tiny, usual, tenfold = (1, 3), (500, 25), (5000, 25)

    def prepare(self, rows, columns):
        generator = nn.TableGenerator(columns)
        generator.place_knots(torch.randn(100, columns))
        self._wrap(generator, series(1, rows, columns)[0][0])

    def _wrap(self, generator, *inputs):
        model = nn.GAIN(inputs[0].shape[-1], generator=generator, hide_rate=0.2).eval()
        self.run, self.leaves = lambda: model(*inputs), list(generator.parameters())


class SeriesGAIN(GAIN):
    title, axes = "nn.GAIN, SeriesGenerator", "batch, steps, variables"
    tiny, usual, tenfold = (1, 6, 3), (20, 50, 25), (200, 50, 25)

    def prepare(self, batch, steps, variables):
        self._wrap(nn.SeriesGenerator(variables), *series(batch, steps, variables))


JOBS = (
    GRUDOp,
    GRUD,
    SparseGRUD,
    LeastSquares,
    LeastSquaresAttention,
    CAMELOT,
    JointBinaryEmbedding,
    GAIN,
    SeriesGAIN,
)
