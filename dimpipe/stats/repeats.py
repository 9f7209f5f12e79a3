"""Finds hashes that occur twice in a vector, inside the budget however long it is."""

from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.engine.executor import capacity
from dimpipe.engine.passes import map_tasks
from dimpipe.engine.session import current
from dimpipe.storage.labels import BAND, in_bands, is_long, persisted

# A hash as it is gathered and again as it is sorted, and room for all else that is held.
_BYTES_PER_HASH = 40


def repeated_hashes(hashes: Any) -> Array:
    """Some of the hashes that occur twice, if any do, other than 0, which stands for no value.

    Many are cut into ranges that fit, and a task reads them all to sort those in one range.
    """
    if not is_long(len(hashes)):
        return _repeat_in(hashes, (1, 2**64 - 1))
    spare = (current().memory - current().reserved) // capacity().threads
    count = -(-len(hashes) // max(spare // _BYTES_PER_HASH, BAND))
    ranges = [(max(2**64 * at // count, 1), 2**64 * (at + 1) // count - 1) for at in range(count)]
    found = map_tasks(_repeat_in, persisted(hashes), ranges, label="looking for repeats")
    return max(found, key=len)


def _repeat_in(hashes: Any, limits: tuple[int, int]) -> Array:
    (low, high), parts = np.array(limits, np.uint64), []
    for band in in_bands(hashes):
        # A third copy in a band tells no more, and a very common value must not fill the memory.
        values, counts = np.unique(band[(band >= low) & (band <= high)], return_counts=True)
        parts.append(values.repeat(np.minimum(counts, 2)))
    inside = np.concatenate(parts)
    inside.sort()
    return np.unique(inside[1:][inside[1:] == inside[:-1]])[:BAND]
