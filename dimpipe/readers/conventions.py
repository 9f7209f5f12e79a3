"""The Climate and Forecast conventions, by which NetCDF and Xarray describe stored numbers."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from dimpipe.numerics.arrays import Array, DType
from dimpipe.store.flat import Coding
from dimpipe.store.labels import as_text


def text_of(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def is_time(dimension: str) -> bool:
    return dimension.lower() in ("time", "valid_time")


def referenced(attributes: Mapping[str, Any]) -> list[str]:
    """The arrays that serve this one, and so are not data themselves."""
    keys = ("bounds", "climatology", "coordinates")
    return [name for key in keys for name in text_of(attributes.get(key, "")).split()]


def coding_of(attributes: Mapping[str, Any], dtype: DType) -> Coding:
    def numbers(key: str) -> list[float]:
        with suppress(TypeError, ValueError):
            return [x for x in np.ravel(attributes.get(key, ())).astype(float).tolist() if x == x]
        return []

    return Coding(
        tuple(dict.fromkeys(numbers("_FillValue") + numbers("missing_value"))),
        next(iter(numbers("scale_factor")), 1.0),
        next(iter(numbers("add_offset")), 0.0),
        dtype.kind == "i" and text_of(attributes.get("_Unsigned", "")).lower() == "true",
    )


def readable_values(stored: Array, attributes: Mapping[str, Any]) -> Array:
    """A coordinate or a label, decoded. Times become ISO 8601 text, in any calendar."""
    if stored.dtype.kind not in "biuf":
        return as_text(stored)
    coding = coding_of(attributes, stored.dtype)
    if coding != Coding():
        stored = coding.decode(stored, np.empty(stored.shape, coding.dtype(stored.dtype)))
    units = text_of(attributes.get("units", ""))
    if " since " not in units or np.isnan(stored).any():
        return stored
    import cftime

    try:
        times = cftime.num2date(stored, units, text_of(attributes.get("calendar", "standard")))
    except (ValueError, OverflowError):  # such as months, which have no fixed length
        return stored
    return np.array([time.isoformat() for time in times], object)
