"""The distinct values of a vector with their counts, and hashes for when they are too many."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.storage.labels import (
    BAND,
    StoredLabels,
    in_bands,
    is_long,
    mapped_labels,
    sum_bands,
)

MOST_LEVELS = 2**15
"""A long vector with more distinct values than this is not tallied."""

_MIXERS = np.array([0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)
# For 0 to 8 bytes, the mask of that many at the low end of a word.
_LOW_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)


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


def coded(labels: Any) -> StoredLabels:
    """Objects as codes into their distinct values. The codes are in memory, unless they exist."""
    if isinstance(labels, StoredLabels) and labels.levels is not None:
        return labels
    code_of: dict[Any, int] = {}
    codes = np.empty(len(labels), np.int32)
    for number, band in enumerate(in_bands(labels)):
        entries = band.tolist()
        for entry in dict.fromkeys(entries):
            code_of.setdefault(entry, len(code_of))
        codes[number * BAND : (number + 1) * BAND] = list(map(code_of.__getitem__, entries))
    return StoredLabels.of(codes, np.fromiter(code_of, object, len(code_of)))


def hashed(labels: Any) -> Any:
    """A 64-bit hash of each label, which is the same in any process. That of "" is 0."""
    if isinstance(labels, StoredLabels) and labels.hashes is not None:
        return labels.hashes
    return mapped_labels(_hashes, labels)


def _hashes(labels: Array) -> Array:
    if labels.dtype.kind in "biu":
        return mixed(labels.astype(np.uint64))
    if labels.dtype.kind == "f":
        return mixed(np.add(labels, 0.0, dtype=float).view(np.uint64))  # -0.0 becomes 0.0
    hashes = np.empty(len(labels), np.uint64)
    for start in range(0, len(labels), BAND):
        texts = [str(one).encode() for one in labels[start : start + BAND].tolist()]
        offsets = np.cumsum([0, *map(len, texts)])
        hashes[start : start + BAND] = hash_texts(b"".join(texts), offsets)
    return hashes


def hash_texts(letters: Any, offsets: Array) -> Array:
    """The hash of each span of a buffer, taken eight bytes at a time."""
    padded = np.zeros(offsets[-1] - offsets[0] + 8, np.uint8)
    padded[:-8] = np.frombuffer(letters, np.uint8)[offsets[0] : offsets[-1]]
    words: Array = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
    left = np.diff(offsets)
    hashes = mixed(left.astype(np.uint64))
    rows, starts = np.arange(len(left)), offsets[:-1] - offsets[0]
    while len(rows):
        hashes[rows] = mixed(hashes[rows] ^ (words[starts] & _LOW_BYTES[np.minimum(left, 8)]))
        longer = left > 8
        rows, starts, left = rows[longer], starts[longer] + 8, left[longer] - 8
    return hashes


def mixed(bits: Array) -> Array:
    """SplitMix64's finalizer, in place: a bijection in which each bit changes all the others."""
    for shift, mixer in zip((30, 27), _MIXERS, strict=True):
        bits ^= bits >> np.uint64(shift)
        bits *= mixer
    bits ^= bits >> np.uint64(31)
    return bits
