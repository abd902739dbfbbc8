"""GAIN: fills the gaps in tables and series."""

from pytsm.estimators.gain.estimator import GAINImputer

__all__ = ["GAINImputer"]
