"""Dropout whose mask is cheap to draw. torch's can cost as much as the layer before it on a CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def dropout_mask(shape: Sequence[int], rate: float, like: Tensor) -> Tensor:
    """Factors that are 0 with probability ``rate``, and otherwise ``1 / (1 - rate)``.

    Args:
        shape: The shape of the mask.
        rate: From 0 to 1.
        like: Gives the mask its dtype and device.
    """
    *rows, width = shape or (1,)
    # Each random 64-bit word serves eight units, with a byte each.
    words = torch.randint(-(2**63), 2**63 - 1, (*rows, (width + 7) // 8), device=like.device)
    levels = words.view(torch.uint8)[..., :width].to(like.dtype)
    # Rounding the threshold up or down at random keeps a rate between two 256ths exact.
    threshold = torch.rand((), dtype=torch.float32, device=like.device).add_(256 * rate).floor_()
    kept = levels.sub_(threshold - 1).clamp_(0, 1).view(shape)
    return kept.mul_(1 / (1 - rate)) if rate < 1 else kept


class Dropout(nn.Dropout):
    """``torch.nn.Dropout`` on :func:`dropout_mask`."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        return input * dropout_mask(input.shape, self.p, input)
