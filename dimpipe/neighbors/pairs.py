"""Candidates for each row's nearest neighbours among the others, from one product for each pair.

The rows are cut into bands. A task takes a band with itself or with a later one, and lists
candidates for the rows of both.
"""

import math
from itertools import combinations, pairwise

import numpy as np

from dimpipe.arrays.core import FLOAT32, Array
from dimpipe.engine.executor import capacity
from dimpipe.engine.passes import map_tasks

# A square tile of products is 4 MB: it is still in the processor's cache when it is scanned.
_TILE = 1024


def nearest_pairs(rounded: Array, norms: Array, count: int, label: str) -> tuple[Array, Array]:
    """For each row, the `count` others with the lowest `norms[i] + norms[j] - 2 * product`.

    Also gives a value under which no other row's lies. Where rows are too few, -1 fills the list.
    """
    total, parts = len(rounded), _band_count(len(rounded))
    bands = [range(*ends) for ends in pairwise(total * part // parts for part in range(parts + 1))]
    # The longer tasks go first, so that the threads end together.
    tasks = [*combinations(bands, 2), *((band, band) for band in bands)]
    found = map_tasks(_between, (rounded, norms, count), tasks, label=label)
    candidates, reach = np.empty((total, count), np.intp), np.empty(total)
    for band in bands:
        lists = [one[band.start] for one in found if band.start in one]
        bounds, rows = (np.hstack(side) for side in zip(*lists, strict=True))
        lowest = np.argpartition(bounds, count - 1, axis=1)[:, :count]
        candidates[band] = np.take_along_axis(rows, lowest, axis=1)
        reach[band] = np.take_along_axis(bounds, lowest[:, -1:], axis=1)[:, 0]
    return candidates, reach


def pair_bytes(rows: int, count: int) -> int:
    """Each row has a list for every band, besides those of running tasks and of the merge."""
    return 12 * rows * count * (_band_count(rows) + capacity().threads + 3)


def _band_count(rows: int) -> int:
    """Enough for a few tasks in each thread. More would each start their lists afresh."""
    slots = capacity().workers * capacity().threads
    return min(2 * math.ceil(slots**0.5), -(-rows // _TILE))


def _between(
    shared: tuple[Array, Array, int], bands: tuple[range, range]
) -> dict[int, tuple[Array, Array]]:
    """The lists of both bands, by their first rows."""
    from dimpipe.neighbors.loops import offer_pairs

    (rounded, norms, count), (upper, lower) = shared, bands
    bounds = np.full((len(rounded), count), np.inf)
    rows, buffer = np.full(bounds.shape, -1, np.int32), np.empty(_TILE**2, FLOAT32)
    for top in upper[::_TILE]:
        queries = rounded[top : min(top + _TILE, upper.stop)]
        for left in range(max(top, lower.start), lower.stop, _TILE):
            others = rounded[left : min(left + _TILE, lower.stop)]
            products = buffer[: len(queries) * len(others)].reshape(len(queries), -1)
            offer_pairs(np.matmul(queries, others.T, out=products), norms, top, left, bounds, rows)
    return {band.start: (bounds[band], rows[band]) for band in bands}
