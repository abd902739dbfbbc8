"""Torch modules and losses."""

from pytsm.nn.grud import GRUD, GRUDState

__all__ = ["GRUD", "GRUDState"]
