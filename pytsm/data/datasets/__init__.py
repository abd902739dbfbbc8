"""Public and simulated data sets."""

from pytsm.data.datasets.cohort import simulate_visits
from pytsm.data.datasets.icu import simulate_icu
from pytsm.data.datasets.physionet import read_physionet2012
from pytsm.data.datasets.planted import simulate_groups

__all__ = ["read_physionet2012", "simulate_groups", "simulate_icu", "simulate_visits"]
