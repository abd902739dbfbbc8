"""Dropout whose mask is cheap to draw. torch's can cost as much as the layer before it on a CPU."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class _Source(threading.local):
    generator: torch.Generator | None = None


_source = _Source()


@contextlib.contextmanager
def using_generator(generator: torch.Generator | None) -> Iterator[None]:
    """Draws this thread's masks from ``generator``, so that threads repeat whatever their order.

    None stands for torch's global generator, which compiled code always uses.
    """
    previous, _source.generator = _source.generator, generator
    try:
        yield
    finally:
        _source.generator = previous


def dropout_mask(shape: Sequence[int], rate: float, like: Tensor) -> Tensor:
    """Factors that are 0 with probability ``rate``, and otherwise ``1 / (1 - rate)``.

    Args:
        shape: The shape of the mask.
        rate: From 0 to 1.
        like: Gives the mask its dtype and device.
    """
    *rows, width = shape or (1,)
    where: dict[str, Any] = {"device": like.device}
    if not torch.compiler.is_compiling() and _source.generator is not None:
        where["generator"] = _source.generator
    if not like.is_cpu and rate < 1:  # on a GPU, few launches matter more than few random bits
        kept = torch.empty(shape, dtype=like.dtype, device=like.device)
        return kept.bernoulli_(1 - rate, generator=where.get("generator")).mul_(1 / (1 - rate))
    # Each random 64-bit word serves eight units, with a byte each.
    words = torch.randint(-(2**63), 2**63 - 1, (*rows, (width + 7) // 8), **where)
    levels = words.view(torch.uint8)[..., :width].to(like.dtype)
    # Rounding the threshold up or down at random keeps a rate between two 256ths exact.
    threshold = torch.rand((), dtype=torch.float32, **where).add_(256 * rate).floor_()
    kept = levels.sub_(threshold - 1).clamp_(0, 1).view(shape)
    return kept.mul_(1 / (1 - rate)) if rate < 1 else kept


class Dropout(nn.Dropout):
    """``torch.nn.Dropout`` on :func:`dropout_mask`."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        return input * dropout_mask(input.shape, self.p, input)
