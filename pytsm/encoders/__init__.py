"""Encoders: modules that turn a batch of series into one vector for each."""

from pytsm.encoders.base import Encoder
from pytsm.features.batch import Batch

__all__ = ["Batch", "Encoder"]
