"""Hides observed cells, fills gaps in simple ways, and scores fills against what was hidden."""

from pytsm.missingness.fills import fill
from pytsm.missingness.hiding import hide
from pytsm.missingness.scoring import compare, score

__all__ = ["compare", "fill", "hide", "score"]
