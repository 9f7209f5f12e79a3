"""A k-d tree on the leading principal axes, for rows that spread along only a few.

Projection never lengthens a distance. So a row that is not among a query's candidates is at least
as far as the last candidate was in projection, which proves when the candidates suffice.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.points import squared_lengths
from dimpipe.linalg.eigen import leading_eigenpairs

MAX_AXES = 8
# A tree on d axes beats BLAS from this many rows times 2**d.
_BREAK_EVEN_ROWS = 1000
# The axes are found from about this many rows.
_AXIS_SAMPLE = 256
# A tree is built if its candidates would suffice for nearly all of a few trial queries.
_TRIAL_QUERIES, _TRIAL_NEIGHBORS, _MIN_SUCCESS_RATE = 16, 12, 0.85
_BAND_CELLS = 2**18


@dataclass(frozen=True, eq=False)
class ProjectedTree:
    center: Array
    axes: Array
    tree: Any
    tolerance: float
    """A bound on the rounding error of a projected distance."""

    @classmethod
    def if_quicker(cls, rows: Array, center: Array, rounded: Array) -> Self | None:
        """A tree, or None if BLAS would be quicker. `rounded` is as in `DenseIndex`."""
        max_axes = min(int(np.log2(len(rows) / _BREAK_EVEN_ROWS)), MAX_AXES, rows.shape[1])
        if max_axes < 1:
            return None
        sample = rounded[:: len(rows) // _AXIS_SAMPLE].astype(float)
        sample -= sample.mean(axis=0)
        left = leading_eigenpairs(sample @ sample.T, len(sample)).vectors[:, :max_axes]
        axes = np.linalg.qr(sample.T @ left)[0]
        n_axes = _axes_needed(rounded, axes)
        if n_axes is None:
            return None
        from scipy.spatial import KDTree

        axes = np.ascontiguousarray(axes[:, :n_axes])
        projected = _projected(rows, center, axes)
        return cls(center, axes, KDTree(projected), 1e-12 * float(np.abs(projected).max()))

    def candidates(self, queries: Array, n_neighbors: int) -> tuple[Array, Array]:
        """For each query, candidate rows (-1 if too few), and a radius that holds no others."""
        projected = _projected(queries, self.center, self.axes)
        distances, rows = self.tree.query(projected, _candidate_count(n_neighbors))
        radius = distances[:, -1] * (1 - 1e-9) - self.tolerance
        return np.where(rows < self.tree.n, rows, -1), radius


def _candidate_count(n_neighbors: int) -> int:
    return n_neighbors + n_neighbors // 2 + 4


def _projected(rows: Array, center: Array, axes: Array) -> Array:
    height = max(_BAND_CELLS // rows.shape[1], 1)
    tops = range(0, len(rows), height)
    return np.concatenate([(rows[top : top + height] - center) @ axes for top in tops])


def _axes_needed(rounded: Array, axes: Array) -> int | None:
    """The fewest leading axes with which the trial queries succeed, or None if all are too few."""
    projected = axes.T.astype(rounded.dtype) @ rounded.T
    norms = squared_lengths(rounded)
    successes = np.zeros(len(projected))
    trials = np.linspace(0, len(rounded) - 1, _TRIAL_QUERIES).astype(int)
    for trial, products in zip(trials, rounded[trials] @ rounded.T, strict=True):
        nearest = np.argpartition(norms - 2 * products, _TRIAL_NEIGHBORS)[: _TRIAL_NEIGHBORS + 1]
        squared_radius = squared_lengths(rounded[nearest] - rounded[trial]).max()
        # Squared distances to every row on the first axis, the first two, and so on.
        squares = np.cumsum(np.square(projected - projected[:, trial, None]), axis=0)
        n_inside = np.count_nonzero(squares <= squared_radius, axis=1)
        successes += n_inside < _candidate_count(_TRIAL_NEIGHBORS)
    enough = np.flatnonzero(successes >= _MIN_SUCCESS_RATE * _TRIAL_QUERIES)
    return int(enough[0]) + 1 if len(enough) else None
