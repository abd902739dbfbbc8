"""Public and simulated data sets."""

from pytsm.datasets.cohort import simulate_visits
from pytsm.datasets.icu import simulate_icu
from pytsm.datasets.physionet import read_physionet2012
from pytsm.datasets.planted import simulate_groups

__all__ = ["read_physionet2012", "simulate_groups", "simulate_icu", "simulate_visits"]
