"""CAMELOT's feature-time attention."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pytsm.ops.least_squares import least_squares_attention


class Attended(NamedTuple):
    """All are zero past a row's length."""

    pooled: Tensor  # [B,width]
    fitted: Tensor  # [B,T,width]: each state as its variables express it
    coefficients: Tensor  # [B,T,D]


def real_steps(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Bool [B,T,1]: which steps of ``x`` [B,T,D] are not padding."""
    if x.ndim != 3:
        raise ValueError(f"x must be [batch, steps, variables], not {list(x.shape)}")
    if lengths is None:
        return x.new_ones((*x.shape[:2], 1), dtype=torch.bool)
    if lengths.shape != x.shape[:1] or lengths.is_floating_point():
        raise ValueError(f"lengths must be {x.shape[0]} integers, one for each row of x")
    return (torch.arange(x.shape[1], device=x.device) < lengths.to(x.device)[:, None])[..., None]


class LeastSquaresAttention(nn.Module):
    """Regresses each step's state on its variables, and pools the fits with learned step weights.

    See :func:`pytsm.ops.least_squares_attention` for the regression. The weights are a softmax of
    ``step_logits`` over each row's real steps, so a row has at most ``max_steps``.

    Args:
        input_size: The number of variables, D.
        width: The size of a state.
        max_steps: The most steps that a row may have.
        ridge: The penalty on the coefficients.

    Example:
        >>> attention = LeastSquaresAttention(input_size=5, width=32, max_steps=12)
        >>> pooled = attention(torch.randn(8, 12, 32), torch.randn(8, 12, 5)).pooled
    """

    def __init__(self, input_size: int, width: int, max_steps: int, ridge: float = 0.1) -> None:
        super().__init__()
        for name, size in (("input_size", input_size), ("width", width), ("max_steps", max_steps)):
            if size < 1:
                raise ValueError(f"{name} must be at least 1, not {size}")
        self.ridge = ridge
        self.weight = nn.Parameter(torch.empty(input_size, width))
        self.bias = nn.Parameter(torch.empty(input_size, width))
        self.step_logits = nn.Parameter(torch.empty(max_steps))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.5)
        nn.init.normal_(self.bias, std=0.5)
        nn.init.zeros_(self.step_logits)

    def extra_repr(self) -> str:
        sizes = *self.weight.shape, len(self.step_logits)
        return f"{', '.join(map(str, sizes))}, ridge={self.ridge}"

    def forward(self, states: Tensor, x: Tensor, lengths: Tensor | None = None) -> Attended:
        """``states`` is [B,T,width] and ``x`` [B,T,D]. A NaN leaves that variable out."""
        real = real_steps(x, lengths)
        if x.shape[1] > len(self.step_logits):
            raise ValueError(
                f"x has {x.shape[1]} steps, more than max_steps={len(self.step_logits)}; "
                "crop it, or cut it into windows"
            )
        if states.shape[:-1] != x.shape[:-1]:
            raise ValueError(f"states {list(states.shape)} must have x's batch and steps")
        fitted, coefficients = least_squares_attention(
            states.where(real, 0), x.where(real, torch.nan), self.weight, self.bias, self.ridge
        )
        logits = self.step_logits.narrow(0, 0, x.shape[1])[:, None]
        weights = logits.where(real, torch.finfo(logits.dtype).min).softmax(1)
        return Attended((weights * fitted).sum(1), fitted, coefficients)
