"""Panels of measurements, histories of coded visits, and the readers that make them."""

from pytsm.data.labels import match_labels
from pytsm.data.panel import Batch, Panel, as_panel
from pytsm.data.visits import VisitBatch, Visits

__all__ = ["Batch", "Panel", "VisitBatch", "Visits", "as_panel", "match_labels"]
