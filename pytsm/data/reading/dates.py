"""Parses a column of times: numbers, dates in the usual spellings, or durations like 47:59."""

import re
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pytsm.data import clock
from pytsm.data.reading import text
from pytsm.data.reading.numbers import NumberParser
from pytsm.data.reading.text import BadCell, Format, Scan

MONTHS = "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"
_PART = r"(?P<{}>\d{{1,4}}|[a-z]{{3,9}})(?:st|nd|rd|th)?"
DATE = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[,. ]+)?"
    + _PART.format("first")
    + "(?P<joint>[-/., ])[ ,]*"
    + _PART.format("second")
    + r"[-/., ]+(?P<third>\d{1,4})\.?"
    r"(?:(?:t|[ ,_]+(?:at )?)(?P<hour>\d{1,2})"
    r"(?:[:.]?(?P<minute>\d\d)(?:[:.]?(?P<seconds>\d\d(?:[.,]\d+)?))?)?"
    r"[\s\pZ]*(?:(?P<half>[ap])\.?m\.?)?"
    r" *(?P<utc>z|utc|gmt)?(?:(?P<sign>[-+])(?P<east>\d\d?):?(?P<east_minutes>\d\d)?)?)?$"
)
COMPACT = r"((?:19|20)\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])[t ]?((?:\d\d[:\d]+)?(?:z|[-+].*)?)"
DURATION = (
    r"^(?:(?P<day>\d{1,4}) days?,? )?(?P<hour>\d{1,6}):(?P<minute>[0-5]\d)"
    r"(?::(?P<seconds>[0-5]\d(?:[.,]\d+)?))?$"
)
NUMBER = r"[-+]?[\d.,' ]*\d(?:e[-+]?\d+)?"
DOTTED_DATE = r"\d{1,4}\. ?\d{1,2}\. ?\d{1,4}.*"
NOT_A_TIME = (
    "is not a time like the others; correct it, or describe the column with time_format=, "
    "such as '%d/%m/%y %H:%M' or 'number'"
)
NAT = np.iinfo(np.int64).min


class Times(NamedTuple):
    values: np.ndarray  # one of the kinds of pytsm.data.clock; arbitrary where not known
    known: np.ndarray
    zone: str | None


class TimeParser:
    """Parses one file's times. Its first times set their kind."""

    def __init__(self, format: Format, numbers: NumberParser, scan: Scan) -> None:
        self._format, self._numbers, self._scan = format, numbers, scan
        self._dayfirst = format.dayfirst
        self._kind = {None: None, "number": "number"}.get(format.time_format, "date")
        if format.timezone is not None:
            try:
                pd.Timestamp(0, tz=format.timezone)
            except (KeyError, ValueError, TypeError):
                raise ValueError(
                    f"timezone={format.timezone!r} is unknown; give a name such as 'Europe/Berlin'"
                ) from None

    def __call__(self, cells: pa.Array) -> Times:
        cells = text.plain(cells)
        if pa.types.is_temporal(cells.type):
            return self._from_temporal(cells)
        if self._kind is None:
            self._kind = _kind_of(cells)
        if self._kind in (None, "number"):
            return self._from_numbers(cells)
        if self._format.time_format is None and pa.types.is_string(cells.type):
            for kind in pa.timestamp("ns"), pa.timestamp("ns", "UTC"):
                if (stamps := text.try_cast(cells, kind)) is not None:
                    return self._from_temporal(stamps)
        spellings, places = text.distinct(cells)
        try:
            values, known, zone = self._from_text(text.as_text(spellings))
        except BadCell as error:
            raise BadCell(int(np.argmax(places == error.place)), str(error)) from None
        return Times(values[places], known[places], zone)

    def _from_numbers(self, cells: pa.Array) -> Times:
        if pa.types.is_string(cells.type):  # whole numbers stay exact past 2**53
            whole = text.try_cast(cells, pa.int64())
            if whole is None:
                whole = text.try_cast(text.without_blanks(cells, ()), pa.int64())
            cells = cells if whole is None else whole
        if pa.types.is_integer(cells.type):
            return Times(cells.fill_null(0).to_numpy().astype(np.int64), text.present(cells), None)
        values = self._numbers.strict(cells, np.float64)
        return Times(values, values == values, None)

    def _from_temporal(self, cells: pa.Array) -> Times:
        zone = getattr(cells.type, "tz", None)
        if pa.types.is_time(cells.type):
            cells = cells.cast(pa.time64("ns")).cast(pa.int64()).cast(pa.duration("ns"))
        values = cells.to_numpy(zero_copy_only=False)
        text.refuse_any(clock.out_of_range(values), cells, "lies outside the years 1678 to 2261")
        values = clock.as_times(values)[0]
        return self._zoned(values, np.full(len(cells), zone is not None), zone, cells)

    def _zoned(
        self, values: np.ndarray, in_utc: np.ndarray, zone: str | None, cells: pa.Array
    ) -> Times:
        """Moves wall-clock times to UTC, where their zone is given."""
        known, given = ~np.isnat(values), self._format.timezone
        local = known & ~in_utc
        if values.dtype.kind == "m" or not (known.any() and (given or in_utc.any())):
            return Times(values, known, None)
        if local.any():
            if given is None:
                problem = "has no UTC offset, though other times do; say where with timezone="
                text.refuse(local, cells, problem)
            placed = pd.DatetimeIndex(values).tz_localize(given, ambiguous="NaT", nonexistent="NaT")
            problem = f"is skipped or repeated by daylight saving in {given}; add its UTC offset"
            text.refuse_any(local & placed.isna(), cells, problem)
            values = np.where(local, placed.tz_convert(None).to_numpy(), values)
        return Times(values, known, given or zone)

    def _from_text(self, spelled: pa.Array) -> Times:
        cells = text.without_blanks(spelled, self._format.missing)
        known, in_utc = text.present(cells), np.zeros(len(cells), bool)
        if self._format.time_format is not None:
            in_utc |= "%z" in self._format.time_format.lower()
            stamps = (
                pd.to_datetime(
                    spelled.to_pandas(), format=self._format.time_format, errors="coerce", utc=True
                )
                .dt.tz_convert(None)
                .to_numpy()
            )
            valid = ~np.isnat(stamps) & ~clock.out_of_range(stamps)
            ticks = (
                np.where(valid, stamps, np.datetime64("NaT", "s")).astype("M8[ns]").view(np.int64)
            )
        elif self._kind == "duration":
            fields = Fields(cells, DURATION)
            ticks, valid = fields.nanoseconds(24 * fields["day"] + fields["hour"]), fields.found
        else:
            ticks, valid, in_utc = self._from_dates(cells)
        text.refuse_any(known & ~valid, spelled, NOT_A_TIME)
        values = np.where(known, ticks, NAT).view(
            "m8[ns]" if self._kind == "duration" else "M8[ns]"
        )
        return self._zoned(values, in_utc, "UTC", spelled)

    def _from_dates(self, cells: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Nanoseconds since 1970, which cells are valid, and which have an offset."""
        date = DateFields(cells)
        either_way = date.all_digits & (date.first != date.second)
        if self._dayfirst is None and either_way.any():
            self._dayfirst = self._find_order(date)
            if self._dayfirst is None:
                problem = (
                    "may have its day or its month first; pass dayfirst=True or dayfirst=False"
                )
                text.refuse(either_way, cells, problem)
        dayfirst = np.where(date.all_digits, bool(self._dayfirst), ~date.month_leads)
        third = date["third"]
        century = np.where(date.size("third") > 2, 0, np.where(third < 69, 2000, 1900))
        year = np.where(date.year_leads, date.first, third + century)
        month = np.where(date.year_leads | dayfirst, date.second, date.first)
        day = np.where(date.year_leads, third, np.where(dayfirst, date.first, date.second))
        months = ((year - 1970) * 12 + month - 1).astype("M8[M]")
        days = months.astype("M8[D]") + (day - 1)

        hour, half = date["hour"], date.size("half") > 0
        valid = date.found & (year >= 1678) & (year <= 2261) & (month >= 1) & (month <= 12)
        valid &= (days.astype("M8[M]") == months) & (hour <= np.where(half, 12, 24))
        valid &= (date["minute"] < 60) & (date.seconds < 61)
        # Nothing tells whether 24-01-15 begins or ends with its year.
        valid &= ~(date.all_digits & (century > 0) & date.equals("joint", "-"))
        hour = np.where(half, hour % 12 + 12 * date.equals("half", "p"), hour)
        east = (60 * date["east"] + date["east_minutes"]) * np.where(
            date.equals("sign", "-"), -1, 1
        )
        ticks = date.nanoseconds(24 * days.view(np.int64) + hour) - east * 60_000_000_000
        return ticks, valid, date.size("utc") + date.size("sign") > 0

    def _find_order(self, date: "DateFields") -> bool | None:
        whole_file = (
            DateFields(text.without_blanks(text.as_text(cells).unique(), ()))
            for cells in self._scan()
        )
        for sample in chain([date], whole_file):
            telling = sample.all_digits & ((sample.first > 12) != (sample.second > 12))
            if telling.any():
                return bool(sample.first[telling.argmax()] > 12)
        return None


class Fields:
    """The named groups of a pattern, for all cells at once. What is absent is 0."""

    def __init__(self, cells: pa.Array, pattern: str) -> None:
        groups = pc.extract_regex(cells, pattern)
        self.found = text.present(groups)
        self._text = {
            field.name: group.fill_null("")
            for field, group in zip(groups.type, groups.flatten(), strict=True)
        }
        seconds = pc.replace_substring(self._text["seconds"], ",", ".")
        self.seconds = pc.ascii_lpad(seconds, 1, "0").cast(pa.float64()).to_numpy()

    def __getitem__(self, name: str) -> np.ndarray:
        return pc.ascii_lpad(self._text[name], 1, "0").cast(pa.int64()).to_numpy()

    def size(self, name: str) -> np.ndarray:
        return pc.binary_length(self._text[name]).to_numpy()

    def equals(self, name: str, value: str) -> np.ndarray:
        return pc.equal(self._text[name], value).to_numpy(zero_copy_only=False)

    def nanoseconds(self, hours: np.ndarray) -> np.ndarray:
        minutes = 60 * hours + self["minute"]
        return minutes * 60_000_000_000 + np.rint(self.seconds * 1e9).astype(np.int64)


class DateFields(Fields):
    """A date's first two parts as numbers, and what their spelling says of their order."""

    def __init__(self, cells: pa.Array) -> None:
        if text.matches(cells[:256], COMPACT).any():
            cells = pc.utf8_rtrim_whitespace(
                pc.replace_substring_regex(cells, f"^{COMPACT}$", r"\1-\2-\3 \4")
            )
        super().__init__(cells, DATE)
        self.first, self.month_leads = self._number_or_month("first")
        self.second, month_follows = self._number_or_month("second")
        self.year_leads = (self.size("first") == 4) & ~self.month_leads
        self.all_digits = self.found & ~(self.year_leads | self.month_leads | month_follows)

    def _number_or_month(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        parts, places = text.distinct(self._text[name])
        words = parts.to_pylist()
        numbers = [
            int(word) if word.isdigit() else MONTHS.index(word[:3]) + 1 if word[:3] in MONTHS else 0
            for word in words
        ]
        return np.array(numbers)[places], np.array([word.isalpha() for word in words])[places]


def _kind_of(cells: pa.Array) -> str | None:
    """Whether the first cells are of "number", "date" or "duration"; None if all are missing."""
    if not pa.types.is_string(cells.type) and not pa.types.is_integer(cells.type):
        return "number"
    spelled = text.without_blanks(text.as_text(cells.unique()[:4096]), ()).drop_null()
    if not len(spelled):
        return None
    first = spelled[0].as_py()
    if re.match(DURATION, first):
        return "duration"
    if text.matches(spelled, COMPACT).all() and len(first) != 13:  # not milliseconds since 1970
        return "date"
    return "number" if re.fullmatch(NUMBER, first) and not re.match(DOTTED_DATE, first) else "date"
