"""torch's fused LSTM, in a form that ``torch.compile`` and ``torch.export`` take at any length.

They refuse ``torch.nn.LSTM`` or unroll it, so while they trace it hides inside one custom op.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pytsm.ops.fused import without_autocast


def _run(x: Tensor, weights: Tensor, hidden: int) -> Tensor:
    gates = 4 * hidden
    w_ih, w_hh, b_ih, b_hh = weights.split([gates * x.shape[2], gates * hidden, gates, gates])
    start = x.new_zeros(1, x.shape[0], hidden)
    parts = [w_ih.view(gates, -1), w_hh.view(gates, -1), b_ih, b_hh]
    # cuDNN has gradients only when told it is training; without dropout nothing else changes.
    training = torch.is_grad_enabled()
    return torch.lstm(x, (start, start), parts, True, 1, 0.0, training, False, True)[0]


@torch.library.custom_op("pytsm::lstm", mutates_args=())
def _traced(x: Tensor, weights: Tensor, hidden: int) -> Tensor:
    return _run(x, weights, hidden).contiguous()


@_traced.register_fake
def _(x: Tensor, weights: Tensor, hidden: int) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1], hidden)


@torch.library.custom_op("pytsm::lstm_backward", mutates_args=())
def _traced_backward(gradient: Tensor, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():  # or oneDNN keeps nothing for its backward pass
        _, pull_back, *_ = torch.func.vjp(partial(_run, hidden=gradient.shape[2]), x, weights)
    x_gradient, weights_gradient = pull_back(gradient)
    return x_gradient.contiguous(), weights_gradient


@_traced_backward.register_fake
def _(gradient: Tensor, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), torch.empty_like(weights)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return *_traced_backward(gradient, *ctx.saved_tensors), None


_traced.register_autograd(_backward, setup_context=_save)


class LSTM(nn.Module):
    """One LSTM layer from a zero state: ``x`` [B,T,D] to its outputs [B,T,H].

    ``weights`` holds torch's ``weight_ih``, ``weight_hh``, ``bias_ih`` and ``bias_hh`` end to end,
    as cuDNN wants them. Stack layers with ``nn.Sequential``.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input_size, self.hidden_size = input_size, hidden_size
        self.weights = nn.Parameter(torch.empty(4 * hidden_size * (input_size + hidden_size + 2)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.weights, -(self.hidden_size**-0.5), self.hidden_size**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        run = _traced if torch.compiler.is_compiling() else _run
        with without_autocast(x.device):
            return run(x.to(self.weights.dtype), self.weights, self.hidden_size)

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"
