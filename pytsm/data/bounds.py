"""Reads a time that bounds a search or a removal, on the clock of the data."""

import contextlib
import datetime

import numpy as np
import numpy.typing as npt
import pandas as pd

from pytsm.data import moments

Time = float | str | datetime.date | datetime.timedelta | np.generic


def as_time(value: Time, dtype: npt.DTypeLike, timezone: str | None, name: str) -> np.generic:
    """``value`` as a scalar that compares with times of ``dtype``, in UTC if they have a zone.

    Text is read as a number, an ISO date or a duration, whichever the times are. A date without a
    zone is taken to be in ``timezone``. ``name`` is the option that errors speak of.
    """
    if pd.api.types.is_list_like(value):
        raise ValueError(f"{name} must be one time, not several")
    stored = np.empty(0, dtype)
    if isinstance(value, str) and stored.dtype.kind in "if":
        with contextlib.suppress(ValueError):
            value = pd.to_numeric(value)
    try:
        return moments.like(pd.Index([value]), stored, timezone)[0]
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} cannot be {value!r}: {error}") from None
