"""Integers of more than 53 bits, which float64 rounds."""

from collections.abc import Iterable

import numpy as np

from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError, listing
from dimpipe.storage.labels import LONGEST_EXACT, too_long
from dimpipe.storage.source import Source, first_rows

Extent = tuple[int, int]
"""The least and the greatest of a column's first values."""

# Rounding harms a column that spans fewer steps of float64 than this.
_FEWEST_STEPS = 2**20


def long_extent(values: Iterable[int]) -> Extent | None:
    """None if float64 holds them all. Later, longer ones then dwarf their own rounding."""
    ordered = sorted(values)
    if not ordered or max(-ordered[0], ordered[-1]) <= LONGEST_EXACT:
        return None
    return ordered[0], ordered[-1]


def check_rounding(name: str, extents: Iterable[tuple[object, Extent | None]]) -> list[str]:
    """Refuse a feature that varies only in the digits that it would lose, and report the others."""
    rounded = {column: extent for column, extent in extents if extent}
    for column, (low, high) in rounded.items():
        if 0 < (high - low) * LONGEST_EXACT < _FEWEST_STEPS * max(-low, high):
            raise DataError(
                f'{name}, column "{column}": its integers, such as {high}, differ only in their '
                'last digits, which float64 cannot hold. Subtract an offset, or "exclude" it.'
            )
    notice = f"{name}: the integers of {listing(rounded)} are rounded to 16 digits."
    return [notice] if rounded else []


def check_stored_integers(data: Dataset, stored: Source) -> list[str]:
    """The same for a dense matrix, of which `data` is some columns, decoded."""
    wide = stored.dtype.kind in "iu" and stored.dtype.itemsize == 8
    if not wide or not stored.readable or data.sparse:
        return []
    places = np.arange(data.shape[1]) if data.view.columns is None else data.view.columns
    if not too_long(values := first_rows(stored)[:, places]):
        return []
    present = ~np.isnan(first_rows(data.source)[:, places])
    extents = (
        long_extent(one[kept].tolist()) for one, kept in zip(values.T, present.T, strict=True)
    )
    names = places if data.columns is None else data.columns
    return check_rounding(data.name, zip(names, extents, strict=True))
