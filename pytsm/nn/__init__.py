"""Torch modules and losses."""

from pytsm.nn.attention import TimeAwareAttention
from pytsm.nn.grud import GRUD, GRUDState
from pytsm.nn.hitanet import HiTANet
from pytsm.nn.joint import JointBinaryEmbedding
from pytsm.nn.ranking import pairwise_loss, root_rank_loss, triplet_loss

__all__ = [
    "GRUD",
    "GRUDState",
    "HiTANet",
    "JointBinaryEmbedding",
    "TimeAwareAttention",
    "pairwise_loss",
    "root_rank_loss",
    "triplet_loss",
]
