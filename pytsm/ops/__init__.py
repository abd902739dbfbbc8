"""One op for each kernel: checks, backend choice, autograd and a plain-torch reference."""

from pytsm.ops import grud
from pytsm.ops.attention import ragged_attention
from pytsm.ops.hamming import Filters, hamming_topk, hamming_within
from pytsm.ops.least_squares import least_squares_attention
from pytsm.ops.pooling import time_aware_pooling

__all__ = [
    "Filters",
    "grud",
    "hamming_topk",
    "hamming_within",
    "least_squares_attention",
    "ragged_attention",
    "time_aware_pooling",
]
