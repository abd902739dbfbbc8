"""The Retriever: binary codes for series, and search in a history of them."""

from pytsm.estimators.retriever.estimator import Retriever

__all__ = ["Retriever"]
