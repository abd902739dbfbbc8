"""Encoders: modules that turn a batch of series into one vector for each."""

from pytsm.encoders.attention import AttentionEncoder
from pytsm.encoders.base import Encoder, OwnEncoder
from pytsm.encoders.choice import EncoderName, named_encoder
from pytsm.encoders.grud import GRUDEncoder
from pytsm.encoders.joint import CorrelationEncoder
from pytsm.encoders.summary import SummaryLayer
from pytsm.features.batch import Batch

__all__ = [
    "AttentionEncoder",
    "Batch",
    "CorrelationEncoder",
    "Encoder",
    "EncoderName",
    "GRUDEncoder",
    "OwnEncoder",
    "SummaryLayer",
    "named_encoder",
]
