"""Each column's extremes, first five moments and products with a target, from one pass."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from dimpipe.arrays.core import FLOAT32, FLOAT64, Array, Matrix, unsigned
from dimpipe.arrays.moments import Moments
from dimpipe.arrays.weights import total_weight, weighted
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access, access
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.learners.uses_target import LabelledData
from dimpipe.stats.columns import unscaled
from dimpipe.stats.moments import check_range
from dimpipe.storage.labels import is_long, sum_bands

# A spread below this share of the mean is the mean's own rounding.
_ROUNDING = 64 * np.finfo(float).eps


@dataclass(frozen=True, eq=False)
class HigherMoments:
    """Statistics of each column, along the last axis. A constant has `std` and `products` of 0.

    The last three are those of the standardized column.
    """

    mean: Array
    std: Array
    """With a divisor of n."""
    minimum: Array
    standardized: Array
    """Five rows: the minimum, the maximum, the skewness, the kurtosis and the fifth moment."""
    end_gap: Array
    """From the minimum or the maximum to the next distinct value, whichever is further."""
    products: Array
    """The sum in each class, or in one row the dot product with a numeric target."""
    unweighted: "HigherMoments | None" = None
    """The same with each row counted once, if that was asked for."""

    @staticmethod
    def of_vector(values: Array, weights: Array | None = None) -> "HigherMoments":
        return sum_bands(_of_vector, values, weights).finish(0.0, 1.0)

    @staticmethod
    def of_means(extremes: Array, origin: Array, powers: Array, products: Array) -> "HigherMoments":
        """From the arrays of `higher_moments_loops`, if `powers` are means and not sums.

        So each column may have its own rows. `products` are about the mean already.
        """
        sums = _PowerSums(1.0, extremes, origin, powers, products, np.zeros(len(products)))
        return sums.finish(0.0, 1.0)

    def select(self, columns: list[int]) -> "HigherMoments":
        arrays = {key: one[..., columns] for key, one in vars(self).items() if key != "unweighted"}
        return HigherMoments(
            **arrays, unweighted=self.unweighted and self.unweighted.select(columns)
        )

    @property
    def kurtosis(self) -> Array:
        return self.standardized[3]


def higher_moments(
    data: Dataset, y: Array, n_classes: int, *, unweighted_too: bool = False
) -> HigherMoments:
    """One pass. `y` holds class codes, or numbers if `n_classes` is 0."""
    summarize = partial(_summarize, y, n_classes, unweighted_too)
    footprint = _footprint(data, n_classes)
    sums = reduce_blocks(unscaled(data), summarize, footprint, label="shapes of columns")
    # Values are divided by their range before they are squared, so only a sum can overflow.
    totals = Moments(sums.count, sums.powers[0], sums.products.sum(axis=0), offset=sums.powers[1])
    check_range(data, totals)
    shift, scale = data.view.shift, data.view.scale
    return sums.finish(0.0 if shift is None else shift, 1.0 if scale is None else scale)


def plan_higher_moments(labelled: LabelledData) -> Access:
    return access(unscaled(labelled.dataset), _footprint(labelled.dataset, labelled.n_classes))


def _footprint(data: Dataset, n_classes: int) -> Footprint:
    rows, width = data.shape
    # Beside its products, a column has ten numbers in the summary, and as many while that is made.
    summary = 8 * width * (20 + max(n_classes, 1)) * (1 if data.weights is None else 2)
    rows = 0 if is_long(rows) else rows  # then the target is read block by block
    target = rows * ((2 if n_classes else 32) + (0 if data.weights is None else 24))
    return Footprint(8, 16, summary, target, finish=4 * summary, sums_in_float32=False)


@dataclass(eq=False)
class _PowerSums:
    """The summary of some rows. `higher_moments_loops` describes its arrays."""

    count: float
    extremes: Array
    origin: Array
    powers: Array
    products: Array
    label_weights: Array
    unweighted: "_PowerSums | None" = None

    @classmethod
    def of(cls, values: Matrix, y: Array, n_classes: int, copies: Array | None) -> Self:
        from dimpipe.selection.filter.higher_moments_loops import of_dense, of_sparse

        count, width = values.shape
        if n_classes:
            labels, weights = y.astype(np.intp), np.ones(count)
        else:
            labels, weights = np.zeros(count, np.intp), y.astype(FLOAT64)
        weights, products = weighted(weights, copies), np.zeros((n_classes or 1, width))
        # The loops are compiled for these two types only.
        dtype = FLOAT32 if np.can_cast(values.dtype, FLOAT32) else FLOAT64
        if isinstance(values, np.ndarray):
            sums = of_dense(np.ascontiguousarray(values, dtype), labels, weights, copies, products)
        else:
            entries, indices = values.data.astype(dtype, copy=False), unsigned(values.indices)
            sums = of_sparse(entries, indices, values.indptr, labels, weights, copies, products)
        extremes, origin, powers = sums
        label_weights = np.bincount(labels, weights, len(products))
        total = float(total_weight(copies, count))
        return cls(total, extremes, origin, powers, products, label_weights)

    @property
    def _arrays(self) -> tuple[Array, ...]:
        return self.extremes, self.origin, self.powers, self.products, self.label_weights

    def __iadd__(self, other: Self) -> Self:
        from dimpipe.selection.filter.higher_moments_loops import merge

        merge(self._arrays, self.count, other._arrays, other.count)
        self.count += other.count
        if self.unweighted and other.unweighted:
            self.unweighted += other.unweighted
        return self

    def finish(self, shift: Array | float, scale: Array | float) -> HigherMoments:
        """The statistics of `(x - shift) / scale`."""
        from dimpipe.selection.filter.higher_moments_loops import central_moments

        low, next_low, next_high, high = self.extremes
        moments = central_moments(self.powers, self.count)  # in units of the range
        offset = (high - low) * (self.powers[0] / self.count)  # from the origin to the mean
        std = (high - low) * np.sqrt(np.maximum(moments[1], 0))
        varies = (std > _ROUNDING * np.abs(self.origin + offset)) & np.isfinite(scale)
        # A negative scale turns the column round, and an infinite unit makes a constant one zero.
        unit = np.sign(scale) * np.where(varies, std, np.inf)
        relative_unit = np.sign(scale) * np.sqrt(np.where(varies, moments[1], 1))
        ends = np.sort((np.array([low, high]) - self.origin - offset) / unit, axis=0)
        higher = moments[2:] / relative_unit ** np.array([[3], [4], [5]])
        products = self.products - np.outer(self.label_weights, offset)
        products /= unit
        return HigherMoments(
            mean=(self.origin - shift + offset) / scale,
            std=np.where(varies, std, 0) / np.abs(scale),
            minimum=np.minimum((low - shift) / scale, (high - shift) / scale),
            standardized=np.vstack([ends, higher]),
            end_gap=np.where(varies, np.maximum(next_low - low, high - next_high), 0) / abs(unit),
            products=products,
            unweighted=self.unweighted.finish(shift, scale) if self.unweighted else None,
        )


def _of_vector(values: Array, weights: Array | None) -> _PowerSums:
    return _PowerSums.of(values[:, None], np.zeros(len(values)), 0, weights)


def _summarize(y: Array, n_classes: int, unweighted_too: bool, block: Block) -> _PowerSums:
    sums = _PowerSums.of(block.raw, y[block.rows], n_classes, block.weights)
    if unweighted_too:
        sums.unweighted = _PowerSums.of(block.raw, y[block.rows], n_classes, None)
    return sums
