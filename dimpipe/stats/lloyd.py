"""Lloyd's k-means for few columns, where BLAS gains nothing. Importing this module loads Numba."""

import numpy as np

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array

_MAX_ITER = 100
# So many rows' distances stay in the nearest cache.
_TILE = 512


@compiled(fastmath={"contract"})
def nearest_centers(columns: Array, centers: Array) -> Array:
    """The number of each row's nearest centre, from columns x rows and centres x columns."""
    labels = np.zeros(columns.shape[1], np.int64)
    for start in range(0, len(labels), _TILE):
        own = labels[start : start + _TILE]
        least, distances = np.full(len(own), np.inf), np.empty(len(own))
        for label, center in enumerate(centers):
            distances[:] = 0
            for column, value in enumerate(center):
                values = columns[column, start : start + _TILE]
                for at in range(len(own)):
                    distances[at] += (values[at] - value) ** 2
            for at in range(len(own)):
                own[at] = label if distances[at] < least[at] else own[at]
                least[at] = min(least[at], distances[at])
    return labels


@compiled()
def lloyd(columns: Array, centers: Array) -> Array:
    """Moves the centres until no row changes its own. An empty cluster's stays where it is."""
    labels, sums, sizes = (
        np.full(columns.shape[1], -1),
        np.zeros(centers.shape),
        np.zeros(len(centers)),
    )
    for _ in range(_MAX_ITER):
        before, labels = labels, nearest_centers(columns, centers)
        moved = np.flatnonzero(labels != before)
        if not len(moved):
            break
        for row in moved:
            for label, share in ((before[row], -1), (labels[row], 1)):
                if label >= 0:
                    sizes[label] += share
                    for column in range(len(columns)):
                        sums[label, column] += share * columns[column, row]
        for label in np.flatnonzero(sizes):
            centers[label] = sums[label] / sizes[label]
    return centers
