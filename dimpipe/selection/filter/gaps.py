"""Rows with gaps, for criteria that have no bin to put them in."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.weights import divisor
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import RowMap
from dimpipe.data.row_edits import Filling
from dimpipe.engine.rows import stays_sparse
from dimpipe.learners.uses_target import LabelledData
from dimpipe.stats.column_stats import ColumnStats, column_stats
from dimpipe.stats.columns import StackedRows


@dataclass(frozen=True, eq=False)
class GappyData(LabelledData):
    """`rows` has its column's mean in each gap, which speaks for no class and no direction.

    A criterion that scores columns alone then corrects for the gaps, from the other fields.
    """

    original: Dataset
    stats: ColumnStats
    means: Array

    @classmethod
    def of(cls, labelled: LabelledData) -> Self:
        """One pass."""
        data = labelled.dataset.allowing_missing()
        stats, dtype, width = column_stats(data), data.float_dtype, data.shape[1]
        # Clipping keeps a constant column constant, whatever the rounding of its sum.
        means = np.clip(stats.total / divisor(stats.present), stats.lowest, stats.highest)
        means = np.nan_to_num(means)
        density = data.density if stays_sparse(data) else None
        row_bytes = round(16 * width * (1 if density is None else density))
        filling = RowMap(Filling(means, dtype), width, dtype, density, row_bytes)
        rows = StackedRows((data.mapped(filling, data.columns),))
        return cls(rows, labelled.target, data, stats, means, weights=labelled.weights)

    @property
    def gappy(self) -> Array:
        """The features that have gaps."""
        return np.flatnonzero(self.stats.missing)
