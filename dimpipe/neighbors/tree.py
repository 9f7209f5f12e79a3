"""A k-d tree on the few principal axes along which some rows really spread.

A distance along those axes is never more than the whole distance, so the tree's candidates come
with a proof: no other row is nearer than the last of them was along the axes.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.points import squared_lengths
from dimpipe.linalg.eigen import leading_eigenpairs

MOST_AXES = 8
# A tree's work doubles with each axis; with one axis it beats BLAS from twice this many rows.
_ROWS_FOR_NO_AXES = 1000
_AXIS_SAMPLE = 256
# The tree is kept if it would prove the answer for nearly all of a few trial searches.
_TRIALS, _TRIAL_COUNT, _PROVED_SHARE = 16, 12, 0.85
_BAND_CELLS = 2**18


def candidate_count(count: int) -> int:
    return count + count // 2 + 4


@dataclass(frozen=True, eq=False)
class ProjectedTree:
    centre: Array
    axes: Array
    tree: Any
    slack: float
    """More than rounding can move a projected distance."""

    @classmethod
    def if_quicker(cls, rows: Array, centre: Array, rounded: Array) -> Self | None:
        """`rounded` is `rows - centre` in float32, in any unit."""
        most = min(int(np.log2(len(rows) / _ROWS_FOR_NO_AXES)), MOST_AXES, rows.shape[1])
        if most < 1:
            return None
        sample = rounded[:: len(rows) // _AXIS_SAMPLE].astype(float)
        sample -= sample.mean(axis=0)
        left = leading_eigenpairs(sample @ sample.T, len(sample)).vectors[:, :most]
        axes = np.linalg.qr(sample.T @ left)[0]
        needed = _axes_needed(rounded, axes)
        if needed is None:
            return None
        from scipy.spatial import KDTree

        axes = np.ascontiguousarray(axes[:, :needed])
        projected = _projected(rows, centre, axes)
        return cls(centre, axes, KDTree(projected), 1e-12 * float(np.abs(projected).max()))

    def candidates(self, queries: Array, count: int) -> tuple[Array, Array]:
        """Rows for each query, and a distance under which there is no other."""
        distances, rows = self.tree.query(_projected(queries, self.centre, self.axes), count)
        return np.where(rows < self.tree.n, rows, -1), distances[:, -1] * (1 - 1e-9) - self.slack


def _projected(rows: Array, centre: Array, axes: Array) -> Array:
    height = max(_BAND_CELLS // rows.shape[1], 1)
    tops = range(0, len(rows), height)
    return np.concatenate([(rows[top : top + height] - centre) @ axes for top in tops])


def _axes_needed(rounded: Array, axes: Array) -> int | None:
    projected = axes.T.astype(rounded.dtype) @ rounded.T
    lengths, proved = squared_lengths(rounded), np.zeros(len(projected))
    trials = np.linspace(0, len(rounded) - 1, _TRIALS).astype(int)
    for trial, products in zip(trials, rounded[trials] @ rounded.T, strict=True):
        nearest = np.argpartition(lengths - 2 * products, _TRIAL_COUNT)[: _TRIAL_COUNT + 1]
        reach = squared_lengths(rounded[nearest] - rounded[trial]).max()
        along = np.cumsum(np.square(projected - projected[:, trial, None]), axis=0)
        proved += np.count_nonzero(along <= reach, axis=1) < candidate_count(_TRIAL_COUNT)
    enough = np.flatnonzero(proved >= _PROVED_SHARE * _TRIALS)
    return int(enough[0]) + 1 if len(enough) else None
