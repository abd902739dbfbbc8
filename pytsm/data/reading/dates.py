"""Parses a column of times: numbers, dates in the usual spellings, or durations like 47:59.

Arrow reads ISO 8601. Any other date is split into its day, which pandas reads, and its clock time.
"""

import re
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pytsm.data import clock
from pytsm.data.reading import text
from pytsm.data.reading.numbers import NumberParser
from pytsm.data.reading.options import Spelling
from pytsm.data.reading.text import BadCell, Scan

# strptime formats of a day whose parts are joined by spaces
CLEAR_FORMATS = "%Y %m %d", "%Y%m%d", "%Y %b %d", "%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y"
DAY_FIRST, MONTH_FIRST = ("%d %m %Y", "%d %m %y"), ("%m %d %Y", "%m %d %y")
FIELD_PATTERNS = {"%d": r"\d\d?", "%m": r"\d\d?", "%b": "[a-z]{3}", "%y": r"\d\d", "%Y": r"\d{4}"}
UNIX_UNITS = {"unix": "s", "unix_ms": "ms", "unix_us": "us", "unix_ns": "ns"}

_SECONDS = r"(?P<seconds>[0-5]\d(?:[.,]\d+)?|60)"
DATE = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[,. ]+)?"
    r"(?P<day>\d{8}|\w+[-/., ]+\w+[-/., ]+\d{1,4})\.?"
    rf"(?:(?:t|[ ,_]*(?:at )?)(?P<hour>\d\d?)(?:[:.]?(?P<minute>[0-5]\d)(?:[:.]?{_SECONDS})?)?"
    r" *(?:(?P<half>[ap])\.?m\.?)? *(?P<offset>(?:z|utc|gmt)?(?:[-+]\d\d?:?(?:\d\d)?)?))?$"
)
DURATION = (
    r"^(?:(?P<day>-?\d{1,5}) days?,? ?)?"
    rf"(?:(?P<sign>[-+])?(?P<hour>\d{{1,6}}):(?P<minute>[0-5]\d)(?::{_SECONDS})?)?$"
)
COMPACT_DATE = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{4}|\d{6})?"
SYMMETRIC = re.compile(r"0?(\d+) 0?\1 \d{4}")  # such as 1 January, which is the same either way
DIGITS_OF_A_DATE = r"\d+\. ?\d+\. ?\d|\d{8} |\d{4} \d\d? "  # and so not of one number
FAR_YEAR = r"(\w+\W+\w+\W+)?(0\d|1[0-5]|2[3-9]|[3-9]\d)\d\d(\W.*)?"
NOT_A_TIME = (
    "is not a time like the others; correct it, or describe the column with time_format=, "
    "such as '%d/%m/%y %H:%M' or 'number'"
)
AMBIGUOUS = (
    "may have its day, its month or its year first; pass dayfirst=True or dayfirst=False, "
    "or for a leading year a time_format= such as '%y/%m/%d'"
)
OUT_OF_RANGE = (
    "is out of range: dates must lie in the years 1678 to 2261. If it stands for an unknown "
    "time, list it in missing=[...] and pass skip_incomplete=True"
)
HOUR = 3600 * 10**9  # in nanoseconds


class Times(NamedTuple):
    values: np.ndarray  # one of the kinds of pytsm.data.clock; arbitrary where not known
    known: np.ndarray
    zone: str | None = None
    of_day: bool = False  # durations that may be readings of a clock, such as 23:59

    def is_like(self, other: "Times") -> bool:
        """Whether both are numbers, or durations, or dates that both have a zone or lack one."""
        if not clock.is_clock(self.values):
            return not clock.is_clock(other.values)
        return self.values.dtype == other.values.dtype and bool(self.zone) == bool(other.zone)


class TimeParser:
    """Parses one file's times. Its first times set their kind."""

    def __init__(self, spelling: Spelling, numbers: NumberParser, scan: Scan) -> None:
        self._spelling, self._numbers, self._scan = spelling, numbers, scan
        self._dayfirst, self._kind = spelling.dayfirst, spelling.time_format
        # The days that earlier batches held, as they were written and as dates
        self._written_days, self._read_days = pa.array([], pa.string()), np.empty(0, "M8[s]")

    def __call__(self, cells: pa.Array) -> Times:
        cells = text.plain(cells)
        if pa.types.is_temporal(cells.type):
            return self._from_temporal(cells)
        self._kind = self._kind or kind_of(cells)
        if self._kind in (None, "number"):
            return self._from_numbers(cells)
        if self._kind in UNIX_UNITS:
            return self._from_unix(cells, UNIX_UNITS[self._kind])
        if self._kind == "date" and (stamps := _from_iso(cells)) is not None:
            return self._from_temporal(stamps)
        if self._kind == "duration" and pa.types.is_string(cells.type):  # as times on one day
            dated = pc.binary_join_element_wise("1970-01-01", cells, " ")
            if (stamps := text.try_cast(dated, pa.timestamp("ns"))) is not None:
                return self._durations(
                    stamps.to_numpy(zero_copy_only=False).view("m8[ns]"), of_day=True
                )
        spellings, places = text.distinct(cells)
        try:
            times = self._from_text(text.as_text(spellings))
        except BadCell as error:
            raise BadCell(int(np.argmax(places == error.place)), str(error)) from None
        return times._replace(values=times.values[places], known=times.known[places])

    def _from_numbers(self, cells: pa.Array) -> Times:
        if pa.types.is_string(cells.type):  # whole numbers stay exact past 2**53
            whole = text.try_cast(cells, pa.int64())
            if whole is None:
                whole = text.try_cast(text.without_blanks(cells, ()), pa.int64())
            cells = cells if whole is None else whole
        if pa.types.is_integer(cells.type):
            return Times(cells.fill_null(0).to_numpy().astype(np.int64), text.present(cells))
        values = self._numbers.strict(cells, np.float64)
        return Times(values, np.isfinite(values))

    def _from_unix(self, cells: pa.Array, unit: str) -> Times:
        numbers, known, *_ = self._from_numbers(cells)
        numbers, tick = np.where(known, numbers, 0), pd.Timedelta(1, unit).value
        problem = "is out of range; for milliseconds pass time_format='unix_ms'"
        text.refuse_any(np.abs(numbers) >= (2**63 - 1) // tick, cells, problem)
        whole, fraction = np.divmod(numbers, 1)
        ticks = whole.astype(np.int64) * tick + np.round(fraction * tick, -3).astype(np.int64)
        return Times(ticks.view("M8[ns]"), known, self._spelling.timezone or "UTC")

    def _from_temporal(self, cells: pa.Array) -> Times:
        zone, of_day = getattr(cells.type, "tz", None), pa.types.is_time(cells.type)
        if of_day:
            cells = cells.cast(pa.time64("ns")).cast(pa.int64()).cast(pa.duration("ns"))
        elif pa.types.is_timestamp(cells.type):
            with suppress(pa.ArrowInvalid):  # quicker than NumPy, but it fails for a far year
                cells = cells.cast(pa.timestamp("ns", zone))
        values = cells.to_numpy(zero_copy_only=False)
        if values.dtype.kind == "m":
            return self._durations(clock.as_times(values)[0], of_day)
        return self._dates(values, np.full(len(cells), zone is not None), zone, cells)

    def _durations(self, values: np.ndarray, of_day: bool) -> Times:
        return Times(values, ~np.isnat(values), None, of_day and not self._spelling.time_format)

    def _dates(
        self, values: np.ndarray, in_utc: np.ndarray, zone: str | None, cells: pa.Array
    ) -> Times:
        """Checks the range, and moves wall-clock times to UTC where their zone is given."""
        if (outside := clock.out_of_range(values)).any():
            marked = pc.utf8_slice_codeunits(text.as_text(cells), 0, 10)
            unknown = ~text.present(text.without_blanks(marked, self._spelling.missing))
            text.refuse_any(outside & ~unknown, cells, OUT_OF_RANGE)
            values = np.where(outside, np.datetime64("NaT", "s"), values)
        values = values.astype("M8[ns]", copy=False)
        known, given = ~np.isnat(values), self._spelling.timezone
        local = known & ~in_utc
        if not (known.any() and (given or in_utc.any())):
            return Times(values, known)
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
        cells = text.without_blanks(spelled, self._spelling.missing)
        known = text.present(cells)
        if self._kind == "duration":
            parts = _parts(cells, DURATION)
            no_days = _is(parts["day"], "")
            text.refuse_any(known & no_days & _is(parts["hour"], ""), spelled, NOT_A_TIME)
            ticks = _ticks(_whole(parts["hour"]), parts) * np.where(_is(parts["sign"], "-"), -1, 1)
            ticks += _whole(parts["day"]) * 24 * HOUR
            values = np.where(known, ticks.view("m8[ns]"), np.timedelta64("NaT", "ns"))
            return self._durations(values, bool(no_days.all()))
        if self._kind == "date":
            values, in_utc = self._from_day_and_clock(cells, spelled)
        else:
            values = _strptime(text.without(spelled, ~known).to_pandas(), str(self._kind))
            in_utc = np.full(len(cells), "%z" in str(self._kind).lower())
        if (unread := known & np.isnat(values)).any():  # pandas 2 cannot hold a far year
            far = unread & text.matches(cells, FAR_YEAR)
            text.refuse_any(far, spelled, OUT_OF_RANGE)
            text.refuse(unread, spelled, NOT_A_TIME)
        return self._dates(values, in_utc, "UTC", spelled)

    def _from_day_and_clock(
        self, cells: pa.Array, spelled: pa.Array
    ) -> tuple[np.ndarray, np.ndarray]:
        """Datetimes, NaT where a cell is none, and which of them had a UTC offset."""
        parts = _parts(cells, DATE)
        written, places = text.distinct(parts["day"])
        new = written.filter(pc.invert(pc.is_in(written, self._written_days)))
        if len(new):
            self._read_days = np.append(self._read_days, self._days(new, parts["day"], spelled))
            self._written_days = pa.concat_arrays([self._written_days, new])
        days = self._read_days[pc.index_in(written, self._written_days).to_numpy()]
        text.refuse_any(clock.out_of_range(days)[places], spelled, OUT_OF_RANGE)

        hour, has_half = _whole(parts["hour"]), ~_is(parts["half"], "")
        valid = hour <= np.where(has_half, 12, 24)
        hour = np.where(has_half, hour % 12 + 12 * _is(parts["half"], "p"), hour)
        offsets, offset_places = text.distinct(parts["offset"])
        east = np.array([_offset_ticks(offset) for offset in offsets.to_pylist()])[offset_places]
        values = days.astype("M8[ns]")[places] + (_ticks(hour, parts) - east).view("m8[ns]")
        return np.where(valid, values, np.datetime64("NaT", "ns")), ~_is(parts["offset"], "")

    def _days(self, written: pa.Array, each: pa.Array, spelled: pa.Array) -> np.ndarray:
        """These days as dates. ``each`` holds the day of every cell of ``spelled``."""
        words = _day_words(written)
        days = _by_formats(words, CLEAR_FORMATS)
        unclear = np.isnat(days) & words.str.fullmatch(r"\d\d? \d\d? \d+").to_numpy(bool)
        doubtful = (at for at in np.flatnonzero(unclear) if not SYMMETRIC.fullmatch(words[at]))
        if self._dayfirst is None and (place := next(doubtful, None)) is not None:
            self._dayfirst = self._find_order(words[unclear])
            if self._dayfirst is None:
                text.refuse(pc.equal(each, written[place]), spelled, AMBIGUOUS)
        days[unclear] = _by_formats(words[unclear], DAY_FIRST if self._dayfirst else MONTH_FIRST)
        return days

    def _find_order(self, words: pd.Series) -> bool | None:
        """Whether the day comes first. Reads on in the file until its dates settle that."""
        seen = words[:0]
        # The first few are usually enough.
        for more in chain([words[:512], words[512:]], map(_distinct_days, self._scan())):
            seen = pd.concat([seen, more]).drop_duplicates(ignore_index=True)
            day_first, month_first = _by_formats(seen, DAY_FIRST), _by_formats(seen, MONTH_FIRST)
            fits_one_order = np.isnat(day_first) != np.isnat(month_first)
            if fits_one_order.any():
                dayfirst = bool(np.isnat(month_first[fits_one_order.argmax()]))
                if not _year_may_lead(seen, day_first if dayfirst else month_first):
                    return dayfirst
        return None


def kind_of(cells: pa.Array) -> str | None:
    """Whether the first cells are of "number", "date" or "duration"; None if all are missing."""
    if not pa.types.is_string(cells.type) and not pa.types.is_integer(cells.type):
        return "number"
    spelled = text.without_blanks(text.as_text(cells.unique()[:4096]), ()).drop_null()
    if not len(spelled):
        return None
    first = spelled[0].as_py()
    if re.match(DURATION, first):
        return "duration"
    if text.matches(spelled, COMPACT_DATE).all() or re.match(DIGITS_OF_A_DATE, first):
        return "date"
    return "number" if re.fullmatch(r"[-+]?[\d.,' ]*\d(e[-+]?\d+)?", first) else "date"


def look_like_times(cells: pa.Array) -> bool:
    """Whether a column that nobody asked for holds dates or clock times."""
    cells = text.plain(cells)
    if pa.types.is_temporal(cells.type):
        return True
    if kind_of(cells) not in ("date", "duration"):
        return False
    spelled = text.without_blanks(text.as_text(cells), ()).drop_null()
    day = r"(\d{1,4}|[a-z]{3,9})[-/., ]+(\d\d?|[a-z]{3,9})[-/., ]+\d{1,4}|\d{8}"
    return bool(text.matches(spelled, rf"([a-z]+,? )?({day})([ t,].*)?|\d+:\d\d.*").all())


def _from_iso(cells: pa.Array) -> pa.Array | None:
    if not pa.types.is_string(cells.type):
        return None
    for zone in None, "UTC":
        if (stamps := text.try_cast(cells, pa.timestamp("us", zone))) is not None:
            return stamps
        if (stamps := text.try_cast(cells, pa.timestamp("ns", zone))) is not None:
            least, most = pc.min_max(cells).as_py().values()  # far years may have wrapped around
            return stamps if least >= "1678" and most < "2262" else None
    return None


def _strptime(cells: pd.Series, format: str) -> np.ndarray:
    stamps = pd.to_datetime(cells, format=format, errors="coerce", utc=True)
    return stamps.dt.tz_convert(None).to_numpy()


def _day_words(days: pa.Array) -> pd.Series:
    """The days, spelled like "13 mar 2024"."""
    days = pc.replace_substring_regex(days, r"(\d)(?:st|nd|rd|th)", r"\1")  # 13th
    days = pc.replace_substring_regex(days, "([a-z]{3})[a-z]+", r"\1")  # march
    return pc.replace_substring_regex(days, r"\W+", " ").to_pandas()


def _distinct_days(cells: pa.Array) -> pd.Series:
    dates = text.without_blanks(text.as_text(cells).unique(), ())
    return _day_words(_parts(dates, DATE)["day"].unique())


def _by_formats(words: pd.Series, formats: tuple[str, ...]) -> np.ndarray:
    """Each day by the first format that fits it, or NaT."""
    days = np.full(len(words), "NaT", "M8[s]")
    for format in formats:
        pattern = re.sub("%.", lambda field: FIELD_PATTERNS[field[0]], format)
        chosen = words.str.fullmatch(pattern).to_numpy(bool) & np.isnat(days)
        if chosen.any():
            days[chosen] = _strptime(words[chosen], format)
    return days


def _year_may_lead(words: pd.Series, days: np.ndarray) -> bool:
    """Whether days like 21/06/29 also make sense as 2021-06-29, and lie about as close together."""
    known = ~np.isnat(days)
    other = _by_formats(words[known], ("%y %m %d",))
    return not np.isnat(other).any() and bool(np.ptp(other) <= 4 * np.ptp(days[known]))


def _offset_ticks(offset: str) -> int:
    """How far east of UTC "+01:00" or "gmt-5" is."""
    found = re.search(r"([-+])(\d\d?):?(\d\d)?$", offset)
    if found is None:
        return 0
    sign, hours, minutes = found.groups("0")
    return (int(sign + hours) * 60 + int(sign + minutes)) * HOUR // 60


def _parts(cells: pa.Array, pattern: str) -> dict[str, pa.Array]:
    """The named groups of a pattern; "" where one is absent, or the cell does not match."""
    groups = pc.extract_regex(cells, pattern)
    fields = zip(groups.type, groups.flatten(), strict=True)
    return {field.name: group.fill_null("") for field, group in fields}


def _ticks(hours: np.ndarray, parts: dict[str, pa.Array]) -> np.ndarray:
    seconds = pc.ascii_lpad(pc.replace_substring(parts["seconds"], ",", "."), 1, "0")
    nanoseconds = np.rint(seconds.cast(pa.float64()).to_numpy() * 1e9).astype(np.int64)
    return hours * HOUR + _whole(parts["minute"]) * (HOUR // 60) + nanoseconds


def _whole(part: pa.Array) -> np.ndarray:
    return pc.ascii_lpad(part, 1, "0").cast(pa.int64()).to_numpy()


def _is(part: pa.Array, value: str) -> np.ndarray:
    return pc.equal(part, value).to_numpy(zero_copy_only=False)
