"""Exact Hamming search over a growing, saved set of binary codes."""

from pytsm.index.hamming import HammingIndex
from pytsm.index.records import Batch, Hits

__all__ = ["Batch", "HammingIndex", "Hits"]
