"""Dates as people save them: 31/01/2024, 31.01.2024, 31 Jan 2024, 20240131 or a day's number."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dimpipe.arrays.core import Array
from dimpipe.io.tables.arrow import from_numbers, from_texts, stored_numbers, unchunked

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_YEAR, _MONTH, _DAY = "(?P<year>[0-9]{4})", "(?P<month>[0-9]{1,2})", "(?P<day>[0-9]{1,2})"
_NAME = rf"(?P<name>{'|'.join(_MONTHS)})[a-z]*\.?"
_TIME = (
    "(?:,?[ T](?P<hour>[01]?[0-9]|2[0-3]):(?P<minute>[0-5][0-9])(?::(?P<second>[0-5][0-9]))?"
    " ?(?P<half>[ap]m)?)?"
)
_FORMS = [
    f"(?i)^{date}{_TIME}$"
    for date in (
        f"{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}",
        f"{_DAY}[-/.]{_MONTH}[-/.]{_YEAR}",
        f"{_MONTH}[-/]{_DAY}[-/]{_YEAR}",  # nobody writes points with the month first
        f"{_DAY}[- ]?{_NAME}[- ]?{_YEAR}",
        f"{_NAME} {_DAY},? {_YEAR}",
    )
]
_LOOKS_LIKE_A_DATE = re.compile(
    r"([0-9]{4}([-/.])[0-9]{1,2}\2[0-9]{1,2}|[0-9]{1,2}([-/.])[0-9]{1,2}\3[0-9]{4}"
    rf"|[0-9]{{1,2}}/[0-9]{{1,2}}/[0-9]{{2}}|[0-9]{{1,2}}[- ]?({'|'.join(_MONTHS)})[a-z]*[- .]*"
    rf"[0-9]{{2,4}}|{_NAME} [0-9]{{1,2}},? [0-9]{{4}})(,?[ T][0-9]{{1,2}}:.*)?",
    re.IGNORECASE,
)

_COMPACT = "^(?P<year>(?:19|20)[0-9]{2})(?P<month>0[1-9]|1[0-2])(?P<day>0[1-9]|[12][0-9]|3[01])$"
_NAMED_LIKE_A_DATE = re.compile("date|day|datum", re.I)
# Spreadsheets' day numbers from 1910 to 2099. Measurements lie here too, so a stricter name counts.
_SERIAL_DAYS, _SERIAL_1970 = range(3654, 73051), 25569
_NAMED_A_DATE = re.compile(
    r"(?i:(?<![a-z])(?<!to.)(birth|start|end)?(date|datum|datetime|timestamp|dob)(?![a-z]))"
    r"|(?<=[a-z])(?<!To)Date(?![a-z])"
)
# Under any name, a column is remarked on if this many distinct day numbers lie in 2000 to 2035.
_RECENT_DAYS, _FEWEST_DAYS = range(36526, 49675), 10
_DAY_SECONDS = 86400

Seconds = Callable[[Any], Array]
"""Turns text with no gaps into seconds since 1970, or raises `ArrowInvalid`."""


def may_be_dates(name: str) -> bool:
    """Whether numbers under this name may be dates."""
    return any(map(name.lower().__contains__, ("dat", "day", "timestamp", "dob")))


def are_dates(name: str, cells: Sequence[str]) -> bool:
    """Whether a column's first cells look like dates. Plain numbers do only under a date's name."""
    if all(map(_LOOKS_LIKE_A_DATE.fullmatch, cells)):
        return bool(cells)
    if _NAMED_LIKE_A_DATE.search(name) and all(map(re.compile(_COMPACT).match, cells)):
        return True
    days = (re.split("[.,]", cell)[0] for cell in cells)
    serial = all(day.isdecimal() and int(day[:9]) in _SERIAL_DAYS for day in days)
    return serial and bool(_NAMED_A_DATE.search(name))


def resemble_dates(cells: Sequence[str]) -> bool:
    """Whether integers are all as recent dates would be, whatever their column is called."""
    recent = (len(cell) == 5 and cell.isdecimal() and int(cell) in _RECENT_DAYS for cell in cells)
    alike = all(recent) or all(map(re.compile(_COMPACT).match, cells))
    return alike and len(set(cells)) >= _FEWEST_DAYS


def date_parser(name: str, bands: Callable[[], Iterator[Any]]) -> Callable[[Any], Any] | None:
    """What turns a column's text into dates, if all of it can be read in one way and no other."""
    first = next((band.drop_null()[0].as_py() for band in bands() if len(band.drop_null())), "")
    if not are_dates(name, [first]) or first[4:5] == first[7:8] == "-":  # Arrow reads ISO 8601
        return None
    ways: list[Seconds] = [
        partial(_in_form, form) for form in (*_FORMS, _COMPACT) if re.match(form, first)
    ]
    ways = ways or [_from_serial]
    differ = timed = False
    for band in bands():
        texts, read = band.drop_null().unique(), {}
        for way in ways:
            with suppress(pa.ArrowInvalid):
                read[way] = way(texts)
        if not (ways := list(read)):
            return None
        differ |= not np.array_equal(read[ways[0]], read[ways[-1]])
        timed |= bool((read[ways[0]] % _DAY_SECONDS).any())
    return None if differ and len(ways) > 1 else partial(_dates, ways[0], timed)


def _dates(way: Seconds, timed: bool, band: Any) -> Any:
    coded = unchunked(band).dictionary_encode()
    times = from_numbers(way(coded.dictionary)).cast(pa.timestamp("s"))
    return (times if timed else times.cast(pa.date32())).take(coded.indices)


def _in_form(form: str, texts: Any) -> Array:
    if (found := pc.extract_regex(texts, form)).null_count:
        raise pa.ArrowInvalid("a cell is written in another way")
    parts = {field.name: pc.ascii_lower(found.field(field.name)) for field in found.type}

    def number(part: str) -> Any:
        if part not in parts:
            return 0
        return stored_numbers(pc.ascii_lpad(parts[part], 1, "0").cast(pa.int64()))

    def position(part: str, words: Sequence[str]) -> Any:
        return stored_numbers(pc.index_in(parts[part], from_texts(words))) if part in parts else 0

    month = number("month") - 1 + position("name", ("", *_MONTHS))
    months = (12 * (number("year") - 1970) + month).astype("M8[M]")
    days = months.astype("M8[D]") + (number("day") - 1)
    if ((month < 0) | (month > 11) | (days.astype("M8[M]") != months)).any():
        raise pa.ArrowInvalid("there is no such day")
    half = position("half", ("", "am", "pm"))
    hour = np.where(half, number("hour") % 12 + 12 * (half - 1), number("hour"))
    seconds = 3600 * hour + 60 * number("minute") + number("second")
    return _DAY_SECONDS * days.astype(np.int64) + seconds


def _from_serial(texts: Any) -> Array:
    days = stored_numbers(pc.replace_substring(texts, ",", ".").cast(pa.float64()))
    if not ((days >= _SERIAL_DAYS.start) & (days < _SERIAL_DAYS.stop)).all():
        raise pa.ArrowInvalid("there is no such day")
    return np.rint(_DAY_SECONDS * (days - _SERIAL_1970)).astype(np.int64)
