"""The pass that counts each column's gaps and finds its range and sum."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dimpipe.core.block import Block
from dimpipe.core.budget import Footprint
from dimpipe.core.dataset import Dataset
from dimpipe.core.passes import reduce_blocks
from dimpipe.core.rows import stays_sparse
from dimpipe.numerics.arrays import FLOAT64, Array


@dataclass(eq=False)
class Census:
    missing: Array
    lowest: Array
    """NaN for a column with no values."""
    highest: Array
    total: Array
    unstored: Array
    """The zeros that sparse blocks leave out."""

    @classmethod
    def of(cls, block: Block) -> Self:
        values = block.values(FLOAT64)
        if isinstance(values, np.ndarray):
            gaps = np.isnan(values)
            lowest, highest = np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)
            total = np.where(gaps, 0, values).sum(axis=0)
            return cls(gaps.sum(axis=0), lowest, highest, total, np.zeros(len(total), np.intp))
        (rows, width), gaps = values.shape, np.isnan(values.data)
        unstored = rows - np.bincount(values.indices, minlength=width)
        lowest = np.where(unstored > 0, 0, np.nan)
        highest = lowest.copy()
        np.fmin.at(lowest, values.indices, values.data)
        np.fmax.at(highest, values.indices, values.data)
        total = np.bincount(values.indices, np.where(gaps, 0, values.data), width).astype(float)
        missing = np.bincount(values.indices[gaps], minlength=width)
        return cls(missing, lowest, highest, total, unstored)

    def __iadd__(self, other: Self) -> Self:
        self.missing += other.missing
        self.total += other.total
        self.unstored += other.unstored
        np.fmin(self.lowest, other.lowest, out=self.lowest)
        np.fmax(self.highest, other.highest, out=self.highest)
        return self


def census_footprint(data: Dataset) -> Footprint:
    return Footprint(cell=18, summary=40 * data.shape[1], densifies=not stays_sparse(data))


def census(data: Dataset) -> Census:
    footprint = census_footprint(data)
    return reduce_blocks(data.allowing_missing(), Census.of, footprint, label="finding gaps")
