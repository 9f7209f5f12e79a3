"""The Climate and Forecast conventions, by which NetCDF and Xarray describe stored numbers."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, DType, Workspace
from dimpipe.data.cf import attribute, text_of
from dimpipe.io.arrays.times import Clock
from dimpipe.storage.flat import Coding
from dimpipe.storage.labels import as_text, with_missing
from dimpipe.storage.source import Source, first_rows
from dimpipe.storage.stored import RawArray
from dimpipe.units import MB

LIMITS = ("valid_range", "valid_min", "valid_max")
_MOST_FLAGS = 20
_SEARCHED_BYTES = 2 * MB


def referenced(attributes: Mapping[str, Any]) -> list[str]:
    """The names of a variable's bounds, coordinates and the like, which are not data themselves."""
    keys = ("bounds", "climatology", "coordinates", "cell_measures", "ancillary_variables")
    return [name for key in keys for name in attribute(attributes, key).split()]


def coding_of(attributes: Mapping[str, Any], dtype: DType) -> Coding:
    """How to decode a variable: its missing values, scale, offset and valid range."""
    coding = _without_range(attributes, dtype)
    if attributes.keys().isdisjoint(LIMITS):
        return coding
    return replace(coding, valid=_valid_range(attributes, dtype, coding))


def _without_range(attributes: Mapping[str, Any], dtype: DType) -> Coding:
    def numbers(key: str) -> list[float]:
        if key in attributes:
            with suppress(TypeError, ValueError):
                values = np.array(attributes[key], float).flat
                return [float(value) for value in values if not math.isnan(value)]
        return []

    return Coding(
        tuple(dict.fromkeys(numbers("_FillValue") + numbers("missing_value"))),
        next(iter(numbers("scale_factor")), 1.0),
        next(iter(numbers("add_offset")), 0.0),
        dtype.kind == "i" and text_of(attributes.get("_Unsigned", "")).lower() == "true",
    )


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


def needs_no_decoding(coding: Coding, source: Source) -> bool:
    """Whether these are uncompressed integers that might have gaps, but prove to have none.

    Any NetCDF integers might. Searching once is quicker than making them floats in every pass.
    """
    only_gaps = coding.missing and coding == Coding(coding.missing)
    raw = source.readable and source.density is None and source.read_rate >= RawArray.read_rate
    height, width = source.shape
    rows = _SEARCHED_BYTES // source.dtype.itemsize // width
    if not (only_gaps and raw and source.dtype.kind in "iu" and rows):
        return False
    workspace = Workspace()
    for start in range(0, height, rows):
        band = source.read_rows(slice(start, start + rows), workspace)
        low, high = float(band.min()), float(band.max())
        if any(low <= code <= high for code in coding.missing):
            return False
    return True


def decoded_labels(attributes: Mapping[str, Any], stored: Array) -> Array:
    """A coordinate's or a label's numbers. Integers stay so, and are masked where missing."""
    # A coordinate's valid range is ignored, since it is often stale, as after shifting longitudes.
    coding = _without_range(attributes, stored.dtype)
    if coding == Coding(coding.missing):
        with np.errstate(over="ignore"):  # a code may be too large for the type
            absent = [stored == code for code in coding.missing]
        if not any(map(np.count_nonzero, absent)):
            return stored
        if stored.dtype.kind in "iu":
            return np.ma.masked_array(stored, np.any(absent, axis=0))
    return coding.decode(stored, np.empty(stored.shape, coding.dtype(stored.dtype)))


def readable_values(stored: Array, attributes: Mapping[str, Any]) -> Array:
    """A coordinate or a label, decoded. Times become ISO 8601 text, in any calendar."""
    if stored.dtype.kind not in "biuf":
        return as_text(stored)
    numbers = decoded_labels(attributes, stored)
    if (clock := Clock.of(attributes, numbers)) is not None:
        return clock.texts(numbers)
    if not np.ma.isMA(numbers):
        return numbers
    return with_missing(np.ma.getdata(numbers), np.ma.getmaskarray(numbers))
