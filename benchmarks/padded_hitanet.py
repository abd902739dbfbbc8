"""TimeAwareAttention's model as one would write it in plain torch, and inputs for both."""

import numpy as np
import torch
from torch.nn import functional

from pytsm.nn.transformer import sinusoids
from pytsm.ops.pooling import time_features


def ragged_lengths(batch, mean, longest):
    """Geometric lengths, cut at ``longest``, whose mean is about ``mean``."""
    shares = np.random.default_rng(0).permutation(np.linspace(0.01, 0.99, batch))
    return np.ceil(-1.02 * mean * np.log(shares)).clip(1, longest).astype(int).tolist()


def visits(lengths, width, device="cpu"):
    x = torch.randn(len(lengths), max(lengths), width, device=device, requires_grad=True)
    return x, torch.rand(x.shape[:2], device=device).cumsum(1), torch.tensor(lengths, device=device)


def _dense(module, x):
    return functional.linear(x, module.weight, module.bias)


def _embedded(time, ages):
    features = time_features(ages.flatten(), time.weight, time.bias)
    return _dense(time.project, features).unflatten(0, ages.shape)


def padded_hitanet(layer, x, times, lengths):
    """``layer(x, times, lengths)`` with default options, finite padding and no empty row."""
    batch, steps, width = x.shape
    step, rows = torch.arange(steps + 1, device=x.device), torch.arange(batch, device=x.device)
    real = step < lengths[:, None]
    ages = functional.pad(times[rows, lengths - 1, None] - times, (0, 1)) * real / layer.time_scale
    v = torch.where(real[..., None], functional.pad(x, (0, 0, 0, 1)), layer.summary)
    v = v + sinusoids(steps + 1, width, x.dtype, x.device) + _embedded(layer.visit_time, ages)

    (block,), seen = layer.layers, step <= lengths[:, None, None, None]
    qkv = _dense(block.qkv, v).unflatten(2, (3, block.heads, -1)).permute(2, 0, 3, 1, 4)
    mixed = functional.scaled_dot_product_attention(*qkv, seen).transpose(1, 2).flatten(2)
    v = block.norm1(v + _dense(block.mix, mixed))
    h = block.norm2(v + _dense(block.contract, _dense(block.expand, v).relu()))

    summary, keys = h[rows, lengths], _embedded(layer.key_time, ages).relu()
    matches = keys @ layer.query(summary).relu()[..., None] / keys.shape[2] ** 0.5
    both = torch.cat([layer.local(h), matches], 2).masked_fill(~real[..., None], -torch.inf)
    fused = (both.softmax(1) * layer.gate(summary).softmax(1)[:, None]).sum(2)
    return (fused[:, None] @ h)[:, 0], fused[:, :steps]
