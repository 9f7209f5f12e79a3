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
from dimpipe.io.tables.date_signs import COMPACT, MONTH_NAME, MONTHS, SERIAL_DAYS, are_dates

_YEAR, _MONTH, _DAY = "(?P<year>[0-9]{4})", "(?P<month>[0-9]{1,2})", "(?P<day>[0-9]{1,2})"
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
        f"{_DAY}[- ]?{MONTH_NAME}[- ]?{_YEAR}",
        f"{MONTH_NAME} {_DAY},? {_YEAR}",
    )
]
_SERIAL_1970 = 25569
_DAY_SECONDS = 86400

Seconds = Callable[[Any], Array]
"""Turns text with no gaps into seconds since 1970, or raises `ArrowInvalid`."""


def date_parser(name: str, bands: Callable[[], Iterator[Any]]) -> Callable[[Any], Any] | None:
    """What turns a column's text into dates, if all of it can be read in one way and no other."""
    first = next((band.drop_null()[0].as_py() for band in bands() if len(band.drop_null())), "")
    if not are_dates(name, [first]) or first[4:5] == first[7:8] == "-":  # Arrow reads ISO 8601
        return None
    ways: list[Seconds] = [
        partial(_in_form, form) for form in (*_FORMS, COMPACT) if re.match(form, first)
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

    month = number("month") - 1 + position("name", ("", *MONTHS))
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
    if not ((days >= SERIAL_DAYS.start) & (days < SERIAL_DAYS.stop)).all():
        raise pa.ArrowInvalid("there is no such day")
    return np.rint(_DAY_SECONDS * (days - _SERIAL_1970)).astype(np.int64)
