"""64-bit hashes of labels, which are the same in any process."""

from typing import Any

import numpy as np

from dimpipe.arrays.core import Array

_BAND = 2**16
_MIXERS = np.array([0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)
# For 0 to 8 bytes, the mask of that many at the low end of a word.
_LOW_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)


def hashes_of(labels: Array) -> Array:
    """That of "" is 0, which stands for no value."""
    if labels.dtype.kind in "biu":
        return mixed(labels.astype(np.uint64) ^ _MIXERS[0])
    if labels.dtype.kind == "f":
        bits = np.add(labels, 0.0, dtype=float).view(np.uint64)  # -0.0 becomes 0.0
        return mixed(bits ^ _MIXERS[0])
    hashes = np.empty(len(labels), np.uint64)
    for start in range(0, len(labels), _BAND):
        texts = [str(one).encode() for one in labels[start : start + _BAND].tolist()]
        offsets = np.cumsum([0, *map(len, texts)])
        hashes[start : start + _BAND] = hash_texts(b"".join(texts), offsets)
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
