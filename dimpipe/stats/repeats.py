"""Finds hashes that occur twice in a vector, inside the budget however long it is.

Many hashes are cut into ranges that fit, and a task reads them all to sort those in one range.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.engine.executor import capacity
from dimpipe.engine.passes import map_tasks
from dimpipe.engine.session import current
from dimpipe.storage.labels import BAND, in_bands, is_long, persisted

# A row's number as it is gathered and again as it is sorted, and room for all else that is held.
_BYTES_PER_NUMBER = 48
# Hashes from 1 up are searched, since 0 stands for no value.
Limits = tuple[int, int]


def repeated_hashes(hashes: Any) -> Array:
    """Some of the hashes that occur twice, if any do."""
    return max(_by_ranges(_repeats_in, persisted(hashes)), key=len)


def linked_groups(hashes: Any, groups: Any) -> Array | None:
    """Rows of two groups' keys, which connect all that share a hash. None if those are long."""
    found = _by_ranges(_links_in, hashes, groups)
    if any(links is None for links in found):
        return None
    links = _distinct(np.concatenate(found))
    return None if is_long(len(links)) else links


def _by_ranges(function: Callable[[Any, Limits], Any], *vectors: Any) -> list[Any]:
    if not is_long(length := len(vectors[0])):
        return [function(vectors, (1, 2**64 - 1))]
    spare = (current().memory - current().reserved) // capacity().threads
    count = -(-length // max(spare // (_BYTES_PER_NUMBER * len(vectors)), BAND))
    ranges = [(max(2**64 * at // count, 1), 2**64 * (at + 1) // count - 1) for at in range(count)]
    return map_tasks(function, vectors, ranges, label="looking for repeats")


def _inside(hashes: Array, limits: Limits) -> Array:
    low, high = np.array(limits, np.uint64)
    return (hashes >= low) & (hashes <= high)


def _repeats_in(vectors: tuple[Any], limits: Limits) -> Array:
    parts = []
    for band in in_bands(vectors[0]):
        # A third copy in a band tells no more, and a very common value must not fill the memory.
        values, counts = np.unique(band[_inside(band, limits)], return_counts=True)
        parts.append(values.repeat(np.minimum(counts, 2)))
    inside = np.concatenate(parts)
    inside.sort()
    return np.unique(inside[1:][inside[1:] == inside[:-1]])[:BAND]


def _links_in(vectors: tuple[Any, Any], limits: Limits) -> Array | None:
    parts = []
    for band, groups in zip(*map(in_bands, vectors), strict=True):
        rows = np.flatnonzero(_inside(band, limits))
        parts.append(_distinct(np.column_stack([band[rows], groups[rows]])))
    pairs = np.concatenate(parts)
    del parts
    hashes, groups = _distinct(pairs).T
    shared = np.flatnonzero(hashes[1:] == hashes[:-1])
    links = _distinct(np.column_stack([groups[shared], groups[shared + 1]]))
    return None if is_long(len(links)) else links


def _distinct(pairs: Array) -> Array:
    """As `np.unique` of rows, which is far slower."""
    pairs = pairs[np.lexsort(pairs.T[::-1])]
    return pairs[np.append(True, (pairs[1:] != pairs[:-1]).any(axis=1))[: len(pairs)]]
