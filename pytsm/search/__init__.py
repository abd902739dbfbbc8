"""Exact search in the signal itself, over a whole history or over a shortlist of its windows."""

from pytsm.search.exact import find
from pytsm.search.options import Metric, Scale, Search
from pytsm.search.refining import refine
from pytsm.search.scaling import scale_by_series
from pytsm.search.sources import History

__all__ = ["History", "Metric", "Scale", "Search", "find", "refine", "scale_by_series"]
