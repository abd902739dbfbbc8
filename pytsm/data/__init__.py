"""Panels of measurements, histories of coded visits, and the readers that make them."""

from pytsm.data.labels import match_labels
from pytsm.data.meds import read_meds, read_meds_labels, read_meds_splits, write_meds_predictions
from pytsm.data.panel import PaddedRows, Panel, as_panel
from pytsm.data.reading.frames import read_labels, read_table
from pytsm.data.reading.readers import read_panel, read_visits
from pytsm.data.reading.stream import PanelStream, stream_panels
from pytsm.data.visits import VisitBatch, Visits

__all__ = [
    "PaddedRows",
    "Panel",
    "PanelStream",
    "VisitBatch",
    "Visits",
    "as_panel",
    "match_labels",
    "read_labels",
    "read_meds",
    "read_meds_labels",
    "read_meds_splits",
    "read_panel",
    "read_table",
    "read_visits",
    "stream_panels",
    "write_meds_predictions",
]
