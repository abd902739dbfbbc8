"""Public and simulated data sets. Each function returns the data and labels indexed by id."""

from pytsm.data.datasets.icu import simulate_icu
from pytsm.data.datasets.physionet import read_physionet2012

__all__ = ["read_physionet2012", "simulate_icu"]
