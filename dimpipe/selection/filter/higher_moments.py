"""The shape of each column's distribution, and its products with a target, from one pass."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from dimpipe.arrays.core import FLOAT32, FLOAT64, Array, Matrix
from dimpipe.arrays.moments import Moments
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access, access
from dimpipe.engine.memory import NUMBA_BYTES, Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.session import reserving
from dimpipe.stats.columns import unscaled
from dimpipe.stats.moments import check_range

# A spread below this share of the mean is the mean's own rounding.
_ROUNDING = 64 * np.finfo(float).eps
# For each column, beside its products: the summary's ten numbers, and as many to make them.
_FIGURES = 20


@dataclass(frozen=True, eq=False)
class Shapes:
    """Columns lie along the last axis. A constant one has a deviation of 0 and no products."""

    mean: Array
    deviation: Array
    """The standard deviation, with a divisor of n."""
    least: Array
    outline: Array
    """Of the standardized column: its least and greatest values, and its moments 3, 4 and 5."""
    chunk_shape: Array
    """Of the standardized column: the wider of the gaps from its ends to the next value."""
    products: Array
    """Of the standardized column: its sum in each class, or its product with a numeric target."""

    @property
    def kurtosis(self) -> Array:
        return self.outline[3]


@dataclass(eq=False)
class _Sums:
    """Laid out as `selection.filter.higher_moments_loops` says."""

    count: int
    extremes: Array
    origin: Array
    powers: Array
    products: Array
    weights: Array

    @classmethod
    def of(cls, values: Matrix, y: Array, n_classes: int) -> Self:
        from dimpipe.selection.filter.higher_moments_loops import of_dense, of_sparse

        count, width = values.shape
        labels = y.astype(np.intp) if n_classes else np.zeros(count, np.intp)
        weights = np.ones(count) if n_classes else y.astype(FLOAT64)
        products = np.zeros((n_classes or 1, width))
        # Two types are compiled, whatever is stored.
        dtype = FLOAT32 if np.can_cast(values.dtype, FLOAT32) else FLOAT64
        if isinstance(values, np.ndarray):
            found = of_dense(np.ascontiguousarray(values, dtype), labels, weights, products)
        else:
            columns = values.indices.view(f"u{values.indices.itemsize}")
            entries = values.data.astype(dtype, copy=False), columns, values.indptr
            found = of_sparse(*entries, labels, weights, products)
        extremes, origin, powers = found
        totals = np.bincount(labels, weights, len(products))
        return cls(count, extremes, origin, powers, products, totals)

    @property
    def _arrays(self) -> tuple[Array, ...]:
        return self.extremes, self.origin, self.powers, self.products, self.weights

    def __iadd__(self, other: Self) -> Self:
        from dimpipe.selection.filter.higher_moments_loops import merge

        merge(self._arrays, self.count, other._arrays, other.count)
        self.count += other.count
        return self

    def shapes(self, shift: Array | float, scale: Array | float) -> Shapes:
        """Of `(x - shift) / scale`."""
        from dimpipe.selection.filter.higher_moments_loops import central_moments

        low, above, below, high = self.extremes
        moments = central_moments(self.powers, self.count)
        offset = (high - low) * (self.powers[0] / self.count)
        deviation = (high - low) * np.sqrt(np.maximum(moments[1], 0))
        varies = (deviation > _ROUNDING * np.abs(self.origin + offset)) & np.isfinite(scale)
        unit, variance = np.where(varies, deviation, np.inf), np.where(varies, moments[1], 1)
        sign = np.sign(scale)
        ends = np.sort((np.array([low, high]) - self.origin - offset) / (sign * unit), axis=0)
        higher = moments[2:] / (sign * np.sqrt(variance)) ** np.array([[3], [4], [5]])
        products = self.products - np.outer(self.weights, offset)
        products /= sign * unit
        return Shapes(
            (self.origin - shift + offset) / scale,
            varies * deviation / np.abs(scale),
            np.minimum((low - shift) / scale, (high - shift) / scale),
            np.vstack([ends, higher]),
            np.where(varies, np.maximum(above - low, high - below), 0) / unit,
            products,
        )


def plan_shapes(data: Dataset, n_classes: int) -> Access:
    with reserving(_compiler_bytes(data)):
        return access(unscaled(data), _footprint(data, n_classes))


def column_shapes(data: Dataset, y: Array, n_classes: int) -> Shapes:
    """`y` holds the codes of so many classes, or numbers if there are none."""
    summarize, footprint = partial(_summarize, y, n_classes), _footprint(data, n_classes)
    with reserving(_compiler_bytes(data)):
        sums = reduce_blocks(unscaled(data), summarize, footprint, label="shapes of columns")
    # Nothing is squared in the column's own units, so only a sum can overflow.
    totals = Moments(sums.count, sums.powers[0], sums.products.sum(axis=0), offset=sums.powers[1])
    check_range(data, totals)
    shift, scale = data.view.shift, data.view.scale
    return sums.shapes(0.0 if shift is None else shift, 1.0 if scale is None else scale)


def shape_of(values: Array) -> Shapes:
    """Of one column that is in memory."""
    return _Sums.of(values[:, None], values, 0).shapes(0.0, 1.0)


def _summarize(y: Array, n_classes: int, block: Block) -> _Sums:
    return _Sums.of(block.raw, y[block.rows], n_classes)


def _footprint(data: Dataset, n_classes: int) -> Footprint:
    rows, width = data.shape
    summary = 8 * width * (_FIGURES + max(n_classes, 1))
    held = rows * (2 if n_classes else 32)
    return Footprint(8, 16, summary, held, finish=4 * summary, sums_in_float32=False)


def _compiler_bytes(data: Dataset) -> int:
    """The budget already counts it for sparse data."""
    return 0 if data.sparse or data.source.density is not None else NUMBA_BYTES
