"""The distinct values of a vector with their counts."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.storage.labels import BAND, StoredLabels, is_long, located_bands, sum_bands

MOST_LEVELS = 2**15
"""A long vector with more distinct values than this is not tallied."""


@dataclass(eq=False)
class Tally:
    """A summary. Once it has more than `most` values, it stops counting."""

    values: Array
    """In rising order."""
    counts: Array
    most: float = np.inf

    @classmethod
    def of(cls, values: Array, most: float = np.inf) -> Self:
        return cls(*np.unique(values, return_counts=True), most)

    @property
    def overflows(self) -> bool:
        return len(self.values) > self.most

    def __iadd__(self, other: Self) -> Self:
        if not self.overflows:
            self.values, places = np.unique(np.r_[self.values, other.values], return_inverse=True)
            self.counts = np.bincount(places, np.r_[self.counts, other.counts]).astype(np.int64)
        return self


def tally(labels: Any) -> Tally | None:
    """Of numbers, or of labels with `levels`. None if a long vector has too many values."""
    if not isinstance(labels, StoredLabels):
        return _tally(labels)
    # A job asks about one target many times over: to plan, to fit and to score.
    if "tally" not in (cache := vars(labels)):
        cache["tally"] = _tally(labels) if labels.levels is None else _tally_levels(labels)
    return cache["tally"]


def _tally(labels: Any) -> Tally | None:
    if not is_long(len(labels)):
        return Tally.of(labels[:])
    of_band = partial(Tally.of, most=MOST_LEVELS)
    if of_band(labels[:BAND]).overflows:  # which saves reading the rest
        return None
    found = sum_bands(of_band, labels)
    return None if found.overflows else found


def _tally_levels(labels: StoredLabels) -> Tally:
    assert labels.levels is not None
    counts = sum_bands(partial(np.bincount, minlength=len(labels.levels)), labels.codes)
    values, places = np.unique(labels.levels[counts > 0], return_inverse=True)
    return Tally(values, np.bincount(places, counts[counts > 0]).astype(np.int64))


def places_in(levels: Array, values: Array) -> Array:
    """Each value's place among these sorted levels, in the smallest signed type."""
    return np.searchsorted(levels, values).astype(np.min_scalar_type(-len(levels)))


def coded(labels: Any) -> StoredLabels:
    """Objects as codes into their distinct values. The codes are in memory, unless they exist."""
    if isinstance(labels, StoredLabels) and labels.levels is not None:
        return labels
    code_of: dict[Any, int] = {}
    codes = np.empty(len(labels), np.int32)
    for rows, band in located_bands(labels):
        entries = band.tolist()
        for entry in dict.fromkeys(entries):
            code_of.setdefault(entry, len(code_of))
        codes[rows] = list(map(code_of.__getitem__, entries))
    return StoredLabels.of(codes, np.fromiter(code_of, object, len(code_of)))
