"""CAMELOT: clusters of series that share an outcome."""

from pytsm.estimators.camelot.estimator import CAMELOTClassifier

__all__ = ["CAMELOTClassifier"]
