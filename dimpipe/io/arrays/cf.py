"""The Climate and Forecast conventions, by which NetCDF and Xarray describe stored numbers."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, DType
from dimpipe.storage.flat import Coding
from dimpipe.storage.labels import as_text, too_long, with_missing
from dimpipe.storage.source import Source, first_rows

_MOST_FLAGS = 20


def text_of(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def is_time(dimension: str) -> bool:
    return dimension.lower() in ("time", "valid_time")


def referenced(attributes: Mapping[str, Any]) -> list[str]:
    """The names of a variable's bounds and coordinates, which are not data themselves."""
    keys = ("bounds", "climatology", "coordinates")
    return [name for key in keys for name in text_of(attributes.get(key, "")).split()]


def coding_of(attributes: Mapping[str, Any], dtype: DType) -> Coding:
    """How to decode a variable: its missing values, scale, offset and valid range."""

    def numbers(key: str) -> list[float]:
        with suppress(TypeError, ValueError):
            values = np.ravel(attributes.get(key, ())).astype(float)
            return values[~np.isnan(values)].tolist()
        return []

    coding = Coding(
        tuple(dict.fromkeys(numbers("_FillValue") + numbers("missing_value"))),
        next(iter(numbers("scale_factor")), 1.0),
        next(iter(numbers("add_offset")), 0.0),
        dtype.kind == "i" and text_of(attributes.get("_Unsigned", "")).lower() == "true",
    )
    return replace(coding, valid=_valid_range(attributes, dtype, coding))


def _valid_range(
    attributes: Mapping[str, Any], dtype: DType, coding: Coding
) -> tuple[float, float]:
    """The valid range in stored units. Float limits on packed integers are in unpacked units."""
    whole = np.ravel(attributes.get("valid_range", ()))
    given = whole if len(whole) == 2 else (attributes.get(f"valid_{end}") for end in ("min", "max"))
    limits = [-math.inf, math.inf]
    for side, limit in enumerate(np.ravel(np.asarray(one)) for one in given):
        if limit.size != 1 or limit.dtype.kind not in "iuf" or np.isnan(limit[0]):
            continue
        value = float(limit[0])
        if limit.dtype.kind == "f" and dtype.kind in "iu" and coding.scale:
            value = round((value - coding.offset) / coding.scale, 0)
            if coding.scale < 0:
                side = 1 - side
        elif coding.unsigned:
            value %= 2 ** (8 * dtype.itemsize)
        limits[side] = value
    low, high = limits
    whole_type = dtype.kind == "u" and low <= 0 and high >= np.iinfo(dtype).max
    return (low, high) if low < high and not whole_type else Coding().valid


def has_stale_range(coding: Coding, source: Source) -> bool:
    """Whether most of the values in the first rows are invalid, and too varied to be flags.

    Files keep their attributes through a change of units, and some give limits in other units.
    """
    if coding.valid == Coding().valid or not source.readable or source.density is not None:
        return False
    distinct = np.unique(first_rows(source))
    plain = Coding(coding.missing, unsigned=coding.unsigned)
    values = plain.decode(distinct, np.empty(len(distinct), plain.dtype(distinct.dtype)))
    outside = np.count_nonzero((values < coding.valid[0]) | (values > coding.valid[1]))
    return bool(outside > max(_MOST_FLAGS, np.count_nonzero(np.isfinite(values)) / 2))


def readable_values(stored: Array, attributes: Mapping[str, Any]) -> Array:
    """A coordinate or a label, decoded. Times become ISO 8601 text, in any calendar."""
    if stored.dtype.kind not in "biuf":
        return as_text(stored)
    # A coordinate's valid range is ignored, since it is often stale, as after shifting longitudes.
    coding = replace(coding_of(attributes, stored.dtype), valid=Coding().valid)
    if too_long(stored) and coding == Coding(coding.missing):
        stored = with_missing(stored, np.isin(stored, [int(code) for code in coding.missing]))
    elif coding != Coding():
        stored = coding.decode(stored, np.empty(stored.shape, coding.dtype(stored.dtype)))
    units = text_of(attributes.get("units", ""))
    if " since " not in units or stored.dtype.kind == "O" or np.isnan(stored).any():
        return stored
    import cftime

    try:
        times = cftime.num2date(stored, units, text_of(attributes.get("calendar", "standard")))
    except (ValueError, OverflowError):  # such as months, which have no fixed length
        return stored
    return np.array([time.isoformat() for time in times], object)
