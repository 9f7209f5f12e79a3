"""Dates in any calendar: their parts, their text, and the period that a partial date covers.

`attributes` are those of an `Annotation`. Parts and periods are in its local time.
"""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array

EPOCH = "seconds since 1970-01-01"
"""The units of a date in a calendar that datetime64 cannot hold."""
LEVELS = {
    "season": np.array(["DJF", "MAM", "JJA", "SON"], object),
    "month": np.arange(1, 13),
    "dayofyear": np.arange(1, 367),
}
PARTS = ("year", *LEVELS)

CF_UNITS = {
    "D": "days",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
}
"""By NumPy's names, from the coarsest."""


_PARTIAL_DATE = re.compile(
    r"(\d{1,4})(?:-(\d\d?)(?:-(\d\d?)(?:[T ](\d\d?)(?::(\d\d)(?::(\d\d)(?:\.(\d+))?)?)?)?)?)?"
)
_WITH_OFFSET = re.compile(r"(.*:[\d.]+) ?(?:Z|([-+])(\d\d):?(\d\d))")
_NUMPY_UNITS = ("Y", "M", "D", "h", "m", "s")
_SECONDS = (86400, 3600, 60, 1)


def part_of(part: str, attributes: Mapping[str, Any], values: Array) -> Array:
    """The years, or the codes into `LEVELS` of another part, masked where there is no date."""
    if "calendar" in attributes:
        times, gaps = _in_calendar(values, attributes), np.ma.getmaskarray(values)
        fields = np.array([(time.year, time.month - 1, time.dayofyr - 1) for time in times])
        year, month, day = fields.reshape(-1, 3).T
    else:
        local, gaps = local_times(values, attributes), np.isnat(values)
        years = local.astype("M8[Y]")
        year = years.astype(np.int64) + 1970
        month, day = ((local.astype(f"M8[{unit}]") - years).astype(np.int64) for unit in "MD")
    found = {"year": year, "season": (month + 1) % 12 // 3, "month": month, "dayofyear": day}
    return np.ma.masked_array(found[part].astype(np.int32), gaps)


def as_text(values: Array, attributes: Mapping[str, Any]) -> Array:
    """The dates in ISO 8601."""
    if "calendar" in attributes:
        return np.array([time.isoformat() for time in _in_calendar(values, attributes)], object)
    return np.datetime_as_string(local_times(values, attributes), "auto").astype(object)


def cf_attributes(unit: str, attributes: Mapping[str, Any]) -> dict[str, str]:
    """Those of dates that are stored as integers, in one of `CF_UNITS`."""
    calendar = attributes.get("calendar", "proleptic_gregorian")
    return {"units": f"{CF_UNITS[unit]} since 1970-01-01", "calendar": calendar}


def local_times(values: Array, attributes: Mapping[str, Any]) -> Array:
    """Times as the clocks of their zone show them."""
    if "timezone" not in attributes:
        return values
    import pyarrow as pa
    import pyarrow.compute as pc

    zoned = pa.timestamp(np.datetime_data(values.dtype)[0], attributes["timezone"])
    return pc.local_timestamp(pa.array(values).cast(zoned)).to_numpy(zero_copy_only=False)


def compared(values: Array, attributes: Mapping[str, Any], text: str) -> tuple[Array, Array]:
    """Which dates are not before the period that a text names, and which are not after it."""
    if (zoned := _WITH_OFFSET.fullmatch(text.strip())) and "timezone" in attributes:
        text, sign, hours, minutes = zoned.groups("0")
        offset = np.timedelta64(60 * int(hours) + int(minutes), "m")
        values = values - offset if sign == "-" else values + offset
    else:
        values = local_times(values, attributes)
    first, after = _period(text, attributes)
    if values.dtype.kind == "M":  # in nanoseconds, a limit such as 9999-12-31 would overflow
        values = values.astype("M8[us]")
    return values >= first, values < after


def _period(text: str, attributes: Mapping[str, Any]) -> tuple[Any, Any]:
    """The start of a date such as 2024-03, and that of the next; else a ValueError."""
    if (match := _PARTIAL_DATE.fullmatch(text.strip())) is None:
        raise ValueError(text)
    *whole_fields, fraction = match.groups()
    given = [int(field) for field in whole_fields if field is not None]
    fields = [*given, *(1, 1, 0, 0, 0)[len(given) - 1 :]]
    if "calendar" not in attributes:
        whole = np.datetime64("{:04}-{:02}-{:02}T{:02}:{:02}:{:02}".format(*fields))
        if digits := (fraction or "")[:6]:
            step = np.timedelta64(10 ** (6 - len(digits)), "us")
            return whole + int(digits) * step, whole + (int(digits) + 1) * step
        start = whole.astype(f"M8[{_NUMPY_UNITS[len(given) - 1]}]")
        return start.astype("M8[s]"), (start + 1).astype("M8[s]")
    start = _seconds(fields, attributes)
    if len(given) > 2:
        return start, start + _SECONDS[len(given) - 3]
    years, month = divmod(fields[1] - 1 + (12 if len(given) == 1 else 1), 12)
    return start, _seconds([fields[0] + years, month + 1, 1], attributes)


def _seconds(fields: list[int], attributes: Mapping[str, Any]) -> Any:
    import cftime

    in_calendar: Any = partial(cftime.datetime, calendar=attributes["calendar"])
    return cftime.date2num(in_calendar(*fields), EPOCH)


def _in_calendar(values: Array, attributes: Mapping[str, Any]) -> Any:
    import cftime

    return cftime.num2date(np.ma.filled(values, 0), EPOCH, attributes["calendar"])
