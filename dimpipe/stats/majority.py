"""How common each column's commonest value is, in two passes and a few numbers for each column.

Boyer and Moore's vote (1991) finds the only value that can be in over half the rows, and merges
as a summary must. A second pass counts it.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.engine.memory import Footprint
from dimpipe.stats.column_stats import reduce_by_column


def majority_footprint(data: Dataset) -> Footprint:
    return Footprint(cell=40, summary=32 * data.shape[1], densifies=True)


def majority_shares(data: Dataset) -> Array:
    """The share of each column's values that are the same, wherever that is over a half."""
    data, footprint = data.allowing_missing(), majority_footprint(data)
    leaders, _ = reduce_by_column(data, _Vote.of, footprint, label="finding common values")
    count = partial(_count_leaders, leaders)
    equal, present = reduce_by_column(data, count, footprint, label="counting common values")
    return np.divide(equal, present, out=np.ones(len(equal)), where=present > 0)


@dataclass(eq=False)
class _Vote:
    leader: Array
    lead: Array
    """By how much its rows outweigh all the others, or 0."""

    @classmethod
    def of(cls, block: Block) -> Self:
        """A value that has a majority is also the median."""
        values, columns = block.dense(FLOAT64), np.arange(block.shape[1])
        present = ~np.isnan(values)
        if block.weights is None:
            leader = np.sort(values, axis=0)[present.sum(axis=0) // 2, columns]
        else:
            order = np.argsort(values, axis=0)
            below = np.cumsum(block.weights[order] * np.take_along_axis(present, order, 0), axis=0)
            leader = values[order[(2 * below > below[-1]).argmax(axis=0), columns], columns]
        lead = 2 * block.column_sums(values == leader) - block.column_sums(present)
        return cls(leader, np.maximum(lead, 0))

    def __iadd__(self, other: Self) -> Self:
        lead = self.lead + np.where(self.leader == other.leader, other.lead, -other.lead)
        self.leader, self.lead = np.where(lead < 0, other.leader, self.leader), np.abs(lead)
        return self

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.stack([self.leader, self.lead])


def _count_leaders(leaders: Array, block: Block) -> Array:
    values = block.dense(FLOAT64)
    masks = values == leaders[block.columns], ~np.isnan(values)
    return np.stack([block.column_sums(mask) for mask in masks])
