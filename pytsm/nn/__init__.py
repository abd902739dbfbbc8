"""Torch modules and losses."""

from pytsm.nn.attention import TimeAwareAttention
from pytsm.nn.camelot import CAMELOT
from pytsm.nn.camelot_losses import (
    cluster_balance_loss,
    cluster_outcome_loss,
    cluster_separation_loss,
)
from pytsm.nn.gain import GAIN, GAINLosses
from pytsm.nn.gain_generators import TableGenerator
from pytsm.nn.gain_series import SeriesGenerator
from pytsm.nn.grud import GRUD, GRUDState
from pytsm.nn.hitanet import HiTANet
from pytsm.nn.joint import JointBinaryEmbedding
from pytsm.nn.least_squares import LeastSquaresAttention
from pytsm.nn.ranking import pairwise_loss, root_rank_loss, triplet_loss
from pytsm.ops.sparse import SparseValues

__all__ = [
    "CAMELOT",
    "GAIN",
    "GRUD",
    "GAINLosses",
    "GRUDState",
    "HiTANet",
    "JointBinaryEmbedding",
    "LeastSquaresAttention",
    "SeriesGenerator",
    "SparseValues",
    "TableGenerator",
    "TimeAwareAttention",
    "cluster_balance_loss",
    "cluster_outcome_loss",
    "cluster_separation_loss",
    "pairwise_loss",
    "root_rank_loss",
    "triplet_loss",
]
