"""CF times: numbers of some unit since a date, in some calendar."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from dimpipe.arrays.core import Array, floats_with_nan
from dimpipe.data import dates
from dimpipe.data.cf import Attributes, attribute

# 1582-10-15 in seconds since 1970. Until then the standard calendar is Julian, and NumPy's is not.
_GREGORIAN_REFORM = -12_219_292_800
# Microseconds overflow 290,000 years from 1970. A number beyond that is an undeclared fill.
_MOST_SECONDS = 9e12
_SAME_CALENDAR = {
    "": "standard",
    "gregorian": "standard",
    "365_day": "noleap",
    "366_day": "all_leap",
    "360": "360_day",
}


@dataclass(frozen=True)
class Clock:
    """A stored number stands for `origin + number * step` seconds since 1970."""

    origin: float
    step: float
    calendar: str | None
    """None if datetime64 holds the dates."""

    @classmethod
    def of(cls, attributes: Attributes, numbers: Array) -> Self | None:
        """The clock of these numbers, or of their first ones. None if they are no dates."""
        units = attribute(attributes, "units")
        if " since " not in units:
            return None
        calendar = attribute(attributes, "calendar").lower()
        calendar = _SAME_CALENDAR.get(calendar, calendar)
        if (found := _origin_and_step(units, calendar)) is None:
            return None
        origin, step = found
        seconds = origin + step * floats_with_nan(numbers)
        julian = ((seconds > -_MOST_SECONDS) & (seconds < _GREGORIAN_REFORM)).any()
        in_numpy = calendar == "proleptic_gregorian" or (calendar == "standard" and not julian)
        return cls(origin, step, None if in_numpy else calendar)

    @property
    def attributes(self) -> dict[str, str]:
        """Those of a date annotation."""
        return {"calendar": self.calendar} if self.calendar else {}

    def dates(self, numbers: Array) -> Array:
        """The values of a date annotation."""
        seconds = self.origin + self.step * floats_with_nan(numbers)
        gaps = ~(np.abs(seconds) < _MOST_SECONDS)
        seconds[gaps] = 0
        if self.calendar:
            return np.ma.masked_array(np.rint(seconds).astype(np.int64), gaps)
        # A fraction of a day is inexact, and midnight must not fall on the day before.
        unit, per_second = ("ms", 1e3) if self.step > 1 else ("us", 1e6)
        times = np.rint(seconds * per_second).astype(np.int64).view(f"M8[{unit}]")
        times[gaps] = "NaT"
        return times

    def texts(self, numbers: Array) -> Array:
        """The dates in ISO 8601, with "" for a gap."""
        times = self.dates(numbers)
        if self.calendar:
            return np.where(np.ma.getmaskarray(times), "", dates.as_text(times, self.attributes))
        texts = np.strings.replace(np.datetime_as_string(times, "us"), ".000000", "")
        return np.where(np.isnat(times), "", texts).astype(object)


@lru_cache
def _origin_and_step(units: str, calendar: str) -> tuple[float, float] | None:
    import cftime

    coarse = units.replace("nanosecond", "second")  # cftime stops at microseconds
    try:
        zero, one = cftime.num2date([0, 1], coarse, calendar)
    except (ValueError, OverflowError, TypeError):  # such as months, which have no fixed length
        return None
    step = (one - zero).total_seconds() * (1 if coarse == units else 1e-9)
    return float(cftime.date2num(zero, dates.EPOCH, calendar)), step
