"""The checks and filters of a search that concern time."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from pytsm.data.bounds import as_time
from pytsm.ops.find import EARLIEST, LATEST, time_keys
from pytsm.search.options import Search
from pytsm.search.piece import Piece

_JITTER = 1.01  # a logger's steps may differ by this factor


class StepDurations(NamedTuple):
    """The kind of clock of some series, and their shortest and longest step in its ticks."""

    kind: str
    shortest: float
    longest: float

    @classmethod
    def of(
        cls, times: np.ndarray, timezone: str | None, span: tuple[float, float]
    ) -> "StepDurations":
        datetimes = f"datetimes {'with' if timezone else 'without'} a time zone"
        return cls({"M": datetimes, "m": "durations"}.get(times.dtype.kind, "numbers"), *span)

    def merged(self, other: "StepDurations") -> "StepDurations":
        shortest, longest = min(self.shortest, other.shortest), max(self.longest, other.longest)
        return StepDurations(self.kind, shortest, longest)

    @property
    def regular(self) -> bool:
        return self.longest <= _JITTER * self.shortest

    def show(self, ticks: float) -> str:
        return (
            f"{ticks:g}" if self.kind == "numbers" else str(pd.Timedelta(min(round(ticks), LATEST)))
        )


def check_steps(queries: StepDurations | None, history: StepDurations) -> None:
    """Refuses steps of unlike duration. Queries that came without times have none to check."""
    remedy = (
        "Put both on one grid with panel.bin(step, keep_empty=True), or --bin for pytsm find; "
        "or pass check_steps=False to compare step by step whatever their durations"
    )
    for name, steps in ("history", history), ("queries", queries):
        if steps and not steps.regular:
            raise ValueError(
                f"the steps of the {name} last from {steps.show(steps.shortest)} "
                f"to {steps.show(steps.longest)}. {remedy}"
            )
    if not (queries and queries.longest and history.longest):
        return
    numbered = [steps for steps in (queries, history) if steps.kind == "numbers"]
    if len(numbered) == 1 and numbered[0].longest == 1:  # mere step numbers have no duration
        return
    if len(numbered) == 1 or not history.merged(queries).regular:
        raise ValueError(
            f"a step of the queries lasts {queries.show(queries.longest)}, and one of the history "
            f"{history.show(history.longest)}. {remedy}"
        )


def _last_keys(times: np.ndarray, piece: Piece, inclusive: bool) -> np.ndarray:
    """The greatest time key of the piece's clock that is before, or at most, each time."""
    ticks = times.view(np.int64) if times.dtype.kind in "Mm" else times
    if ticks.dtype.kind == "f" and piece.ticks.dtype.kind == "i":
        ticks = (np.floor(ticks) if inclusive else np.ceil(ticks)).clip(-9e18, 9e18)
    return time_keys(ticks.astype(piece.ticks.dtype)) - (not inclusive)


def time_limits(
    search: Search, piece: Piece, query_starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The time keys ``after`` and ``until`` [queries] between which the hits must lie."""
    after, until = (np.full(len(query_starts), key) for key in (EARLIEST, LATEST))
    for name, keys in ("since", after), ("until", until):
        if (given := getattr(search, name)) is not None:
            time = np.array([as_time(given, piece.times.dtype, piece.timezone, name)])
            keys[:] = _last_keys(time, piece, inclusive=name == "until")
    if np.any(after > until):
        raise ValueError(f"since ({search.since}) is later than until ({search.until})")
    if search.past_only:
        until = np.minimum(until, _last_keys(query_starts, piece, inclusive=False))
    return after, until
