"""The options that every reader takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd


@dataclass(frozen=True, kw_only=True)
class Spelling:
    """How a source is written. Every reader takes these fields as keywords.

    Attributes:
        decimal: "." or ",". By default each file's own numbers decide.
        dayfirst: Whether 01/02/2024 is 1 February. By default each file's own dates decide.
        time_format: A ``strptime`` format, "number", "duration", or "unix" for seconds since
            1970 ("unix_ms", "unix_us" and "unix_ns" for finer units).
        timezone: Where times without an offset were taken, such as "Europe/Berlin".
        missing: More texts or numbers that mean a missing value, such as -999.
        bounds: Reads a result such as ``<0.1`` as its bound.
        skip_incomplete: Leaves out the rows that lack an id or a time.
        file_ids: Takes each file for a series, and its name for the id.
        encoding: Of text files.
        separator: The character between cells. " " stands for any run of spaces and tabs.
        header: The columns' names if the file has none, or False to call them x0, x1 and so on.
            True takes the first row for the header, even if it holds numbers.
        sheet: The name of a workbook's sheet.
    """

    decimal: str | None = None
    dayfirst: bool | None = None
    time_format: str | None = None
    timezone: str | None = None
    missing: Any = ()
    bounds: bool = False
    skip_incomplete: bool = False
    file_ids: bool = False
    encoding: str = "utf-8"
    separator: str | None = None
    header: bool | Sequence[str] | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {self.decimal!r}")
        if self.separator is not None and len(self.separator.encode()) != 1:
            raise ValueError(f"separator must be one ASCII character, not {self.separator!r}")
        if self.timezone is not None:
            try:
                pd.Timestamp(0, tz=self.timezone)
            except (KeyError, ValueError, TypeError):
                raise ValueError(
                    f"timezone={self.timezone!r} is unknown; give a name such as 'Europe/Berlin'"
                ) from None
        object.__setattr__(self, "missing", np.atleast_1d(np.array(self.missing, object)).tolist())

    def for_another_table(self) -> "Spelling":
        """Without the options that describe the layout of one file."""
        return replace(self, file_ids=False, separator=None, header=None, sheet=None)
