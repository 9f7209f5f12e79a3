"""Decides whether a target of many whole numbers is class codes or a quantity, from the features.

The means of neighbouring codes are as far apart as those of any two; those of neighbouring
quantities are close. Each squared distance is estimated as the product of the differences in two
halves of the rows, so that noise adds nothing to it, whatever its distribution.
"""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import scipy.sparse

from dimpipe.arrays.core import Array
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access, access
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.stats.columns import unscaled
from dimpipe.storage.labels import is_long
from dimpipe.storage.masks import thinning

# Neighbouring values share a bin where there are many, or many columns. Bins of codes still jump.
_FEWEST_BINS, _MOST_BINS, _MOST_MEANS = 21, 256, 2**19
_FEWEST_COMPARED = 8
# Thresholds, in standard errors: that one column's means differ, and that all together do.
_DIFFERING, _JUMPING = 5.0, 3.5
# No one bin, as with an outlier in each half, counts for more standard errors than this.
_CLIP = 3.0
# For codes, adjacent bins lie at least this share of the mean squared distance apart.
_ROUGH = 1 / 3
# A spread under this share of the mean is rounding.
_ROUNDING = 1e-12


def plan_means_jump(data: Dataset) -> Access:
    return access(_features(data), _footprint(data))


def means_jump(data: Dataset, values: Array, units: Array | None) -> bool:
    """Whether the features' means differ between neighbouring values, as they do among classes.

    Rows with one number in `units` are not independent. Features that say nothing show no jumps.
    """
    features, (distinct, ranks) = _features(data), np.unique(values, return_inverse=True)
    count = min(len(distinct), _bins(features))
    cells, sizes = _halves(ranks * count // len(distinct), count, units)
    del ranks
    summarize = partial(_CellSums.of, cells, 2 * count)
    sums = reduce_blocks(features, summarize, _footprint(data), label="reading the target's kind")
    means, sizes = sums.standardized_means().reshape(count, 2, -1), sizes.reshape(count, 2)
    whole = sizes.all(axis=1)
    if whole.sum() < _FEWEST_COMPARED:
        return False
    return _jump(means[whole, 0], means[whole, 1], sizes[whole].mean(axis=1))


def _features(data: Dataset) -> Dataset:
    """All the columns, or evenly spaced ones of very many."""
    width = data.shape[1]
    count = min(width, _MOST_MEANS // _FEWEST_BINS)
    return unscaled(data).select_columns(np.arange(count) * width // count).allowing_missing()


def _bins(features: Dataset) -> int:
    return min(_MOST_MEANS // features.shape[1], _MOST_BINS)


def _footprint(data: Dataset) -> Footprint:
    features, rows = _features(data), data.shape[0]
    rows //= thinning(rows) if is_long(rows) else 1  # the prescan then takes a sample
    summary = 32 * _bins(features) * features.shape[1]
    finish = max(4 * summary, 56 * rows)
    return Footprint(cell=32, line=40, summary=summary, held=2 * rows, finish=finish)


def _halves(bins: Array, count: int, units: Array | None) -> tuple[Array, Array]:
    """Each row's cell, twice its bin plus its half, and the number of units in each cell."""
    if units is None:
        firsts = places = np.arange(len(bins))
    else:
        _, firsts, places = np.unique(units, return_index=True, return_inverse=True)
    half = np.zeros(len(firsts), np.int8)
    half[np.argsort(bins[firsts], kind="stable")[::2]] = 1
    cells = (2 * bins + half[places]).astype(np.int16)
    once = cells if units is None else np.unique(places * 2 * count + cells) % (2 * count)
    return cells, np.bincount(once, minlength=2 * count)


@dataclass(eq=False)
class _CellSums:
    """Sums of the values less `origin` in each cell (half of a bin), leaving out missing ones."""

    origin: Array
    counts: Array
    """Cells x columns."""
    sums: Array
    squares: Array
    """For each column, over all the cells."""

    @classmethod
    def of(cls, cells: Array, count: int, block: Block) -> Self:
        own, (height, width) = cells[block.rows], block.shape
        members = scipy.sparse.csr_array(
            (np.ones(height), (own, np.arange(height))), (count, height)
        )
        counts = np.repeat(np.bincount(own, minlength=count)[:, None] * 1.0, width, axis=1)
        values = block.raw.astype(float)
        if block.sparse:
            gaps = values.copy()
            gaps.data = np.isnan(values.data) * 1.0
            values.data[gaps.data > 0] = 0
            squares = np.bincount(values.indices, values.data**2, width).astype(float)
            counts -= (members @ gaps).toarray()
            return cls(np.zeros(width), counts, (members @ values).toarray(), squares)
        origin = np.nan_to_num(np.fmin.reduce(values, axis=0))
        values -= origin
        if (gaps := np.isnan(values)).any():
            values[gaps] = 0
            counts -= members @ gaps
        return cls(origin, counts, members @ values, np.einsum("ij,ij->j", values, values))

    def __iadd__(self, other: Self) -> Self:
        self.origin = np.where(self.counts.any(axis=0), self.origin, other.origin)
        step = other.origin - self.origin
        moved = step * (2 * other.sums.sum(axis=0) + step * other.counts.sum(axis=0))
        self.squares += other.squares + moved
        self.sums += other.sums + other.counts * step
        self.counts += other.counts
        return self

    def standardized_means(self) -> Array:
        """Each cell's means as z-scores; 0 in a constant column, or where all are missing."""
        rows = np.maximum(self.counts.sum(axis=0), 1)
        mean = self.sums.sum(axis=0) / rows
        variance = self.squares / rows - mean**2
        varies = variance > _ROUNDING * mean**2
        spread = np.sqrt(np.where(varies, variance, np.inf))
        return (self.sums - self.counts * mean) / np.maximum(self.counts, 1) / spread


def _jump(first: Array, second: Array, sizes: Array) -> bool:
    """Whether adjacent bins differ, from each half's means (bins x columns) and sizes."""
    roots = np.sqrt(sizes)[:, None]
    one, other = (np.clip(half * roots, -_CLIP, _CLIP) for half in (first, second))
    differing = np.sum(one * other, axis=0) > _DIFFERING * np.sqrt(len(sizes))
    if differing.any():
        first, second = first[:, differing], second[:, differing]
    # The inverse variance of the difference between two bins' means.
    weights = 1 / np.add.outer(1 / sizes, 1 / sizes)
    np.fill_diagonal(weights, 0)
    products = first @ second.T
    own = np.diag(products)
    distances = np.add.outer(own, own) - products - products.T
    near = np.average(np.diag(distances, 1), weights=np.diag(weights, 1))
    if near <= _ROUGH * np.average(distances, weights=weights):
        return False
    if differing.any():
        return True
    # No single column is significant. Test all together, against the products of unrelated bins.
    matched = products * roots * roots.T
    chance = np.sqrt(np.mean(matched[weights > 0] ** 2) * len(sizes))
    return bool(np.trace(matched) > _JUMPING * chance)
