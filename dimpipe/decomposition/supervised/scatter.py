"""The shrunk within-class covariance of `lda`, and two ways to apply its inverse.

Both work on columns of unit within-class variance, where it is (1 - a) R + a I for the
correlations R and the shrinkage a.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import scipy.linalg

from dimpipe.arrays.core import FLOAT32, FLOAT64, Array, DType, roundoff
from dimpipe.arrays.moments import Moments
from dimpipe.arrays.weights import weighted
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access, access, highest
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.persist import cache_bytes, persist_source
from dimpipe.learners.gaussian.models import (
    LEAST_WITHIN_SHARE,
    Shrinkage,
    correlation_stride,
    oas_shrinkage,
)
from dimpipe.learners.linear.solving import JITTER
from dimpipe.learners.target import Target
from dimpipe.stats.columns import StackedRows
from dimpipe.stats.grouped import Grouping

SOLVED = 1e-8
"""The relative residual at which iteration stops."""
_MOST_PASSES = 1000
# Products in float32 stand if they move the axes by less than about this.
_FLOAT32_ERROR = 1e-4
# A search direction under this share of the largest is a combination of the others.
_DEPENDENT = 1e-10
# Columns were made uncorrelated if their squared correlations are this share of those in classes.
_DECORRELATED = 1e-4


@dataclass(frozen=True, eq=False)
class ClassMeans:
    mean: Array
    centres: Array
    """Classes x columns: each class's mean, less `mean`."""
    scale: Array
    """One over each column's within-class deviation; 0 for a constant column."""
    freedom: float
    """The divisor of the within-class scatter."""
    between: Array
    """B, for which B.T @ B is the scaled covariance of the class means."""

    @classmethod
    def of(cls, by_class: Moments) -> Self:
        by_class = by_class.diagonal()
        counts = by_class.count
        together = by_class.pooled(np.ones((1, len(counts)), bool))
        mean, freedom = together.mean[0], max(counts.sum() - len(counts), 1)
        squares = np.maximum(by_class.squares.sum(axis=0), LEAST_WITHIN_SHARE * together.squares[0])
        scale = np.sqrt(freedom / np.where(together.varies[0], squares, np.inf))
        centres = by_class.origin - mean + by_class.offset
        between = np.sqrt(counts / counts.sum())[:, None] * centres * scale
        if len(between) > len(mean):
            between = np.linalg.qr(between, mode="r")
        return cls(mean, centres, scale, freedom, between)


@dataclass(frozen=True, eq=False)
class Solution:
    means: ClassMeans
    shrinkage: float
    solved: Array
    """The inverse of the shrunk covariance, times `means.between.T`."""
    residual: float = 0.0


def plan_from_moments(data: Dataset, target: Target) -> Access:
    return _by_class(data, target).plan_full_moments()


def solve_from_moments(
    data: Dataset, target: Target, shrinkage: Shrinkage, precision: DType
) -> Solution:
    """One pass and a Cholesky factor; and a second pass if float32 proves too coarse."""
    moments = replace(_by_class(data, target), precision=precision).full_moments()
    means = ClassMeans.of(moments)
    matrix = _correlations(moments.scatter[0], means.scale, means.freedom)
    del moments
    if shrinkage == "auto":
        stride = correlation_stride(len(matrix))
        shrinkage = _estimated_shrinkage(matrix[::stride, ::stride], means, data)
    amount = float(shrinkage or 0)
    matrix *= 1 - amount
    np.fill_diagonal(matrix, 1 + JITTER * max(len(matrix) / 100, 1))  # rounding grows with size
    factor, failed = scipy.linalg.lapack.dpotrf(matrix.T, overwrite_a=True)
    if precision == FLOAT32 and (failed or _rounding_error(factor) > _FLOAT32_ERROR):
        del matrix, factor
        return solve_from_moments(data, target, amount, FLOAT64)
    assert not failed, "the jitter exceeds the rounding of float64 correlations"
    return Solution(means, amount, scipy.linalg.cho_solve((factor, False), means.between.T))


def _rounding_error(factor: Array) -> float:
    """Float32's rounding, times the norm of the inverse that has this Cholesky factor."""
    reciprocal, _ = scipy.linalg.lapack.dpocon(factor, 1.0)
    return float(roundoff(FLOAT32) / max(reciprocal, JITTER))


def plan_by_passes(data: Dataset, target: Target) -> Access:
    ways = [
        _by_class(data, target, diagonal=True).plan_full_moments(),
        access(data, _product_footprint(data, target)),
        access(_sampled(data), _sample_footprint(data, target)),
    ]
    way = highest(ways)
    return replace(way, peak=way.peak + cache_bytes(data, way.peak))


def solve_by_passes(data: Dataset, target: Target, shrinkage: Shrinkage) -> Solution:
    """Never forms the covariance: each step of conjugate gradients is a pass."""
    footprint = _product_footprint(data, target)
    sampling = access(_sampled(data), _sample_footprint(data, target))
    diagonals = _by_class(data, target, diagonal=True).plan_full_moments()
    data = persist_source(data, highest([access(data, footprint), sampling, diagonals]))
    moments = _by_class(data, target, diagonal=True).full_moments()
    means = ClassMeans.of(moments)
    variances = moments.squares.sum(axis=0) * means.scale**2 / means.freedom
    del moments
    if shrinkage == "auto":
        scatter = _by_class(_sampled(data), target).full_moments().scatter[0]
        scale = means.scale[:: correlation_stride(data.shape[1])]
        shrinkage = _estimated_shrinkage(_correlations(scatter, scale, means.freedom), means, data)
    amount, scale = float(shrinkage or 0), means.scale[:, None]
    centered = replace(data, moments=None).rescaled(means.mean)

    def times(vectors: Array) -> Array:
        factor = vectors * scale
        summarize = partial(_within_times, target.values, factor, means.centres @ factor)
        product = reduce_blocks(centered, summarize, footprint, label="discriminant axes")
        product *= (1 - amount) * scale / means.freedom
        return product + (1 - (1 - amount) * variances)[:, None] * vectors

    return Solution(means, amount, *_conjugate_gradients(times, means.between.T))


def _within_times(codes: Any, factor: Array, of_centres: Array, block: Block) -> Array:
    """The block's share of the within-class scatter, times `factor`."""
    deviations = block.times(factor) - of_centres[codes[block.rows]]
    return block.transposed_times(weighted(deviations.T, block.weights).T)


def _conjugate_gradients(times: Callable[[Array], Array], sides: Array) -> tuple[Array, float]:
    """The solution and its relative residual. All the sides share their search directions."""
    solution, residual = np.zeros(sides.shape), sides.copy()
    size, directions = np.linalg.norm(sides) or 1, sides
    for _ in range(_MOST_PASSES):
        if np.linalg.norm(residual) <= SOLVED * size:
            break
        directions = np.ascontiguousarray(scipy.linalg.orth(directions, _DEPENDENT))
        image = times(directions)
        curvature = directions.T @ image
        step = np.linalg.solve(curvature, directions.T @ residual)
        solution += directions @ step
        residual -= image @ step
        directions = residual - directions @ np.linalg.solve(curvature, image.T @ residual)
    return solution, float(np.linalg.norm(residual) / size)


def _correlations(scatter: Array, scale: Array, freedom: float) -> Array:
    """In place, and with zeros on the diagonal."""
    scatter *= scale / freedom
    scatter *= scale[:, None]
    np.fill_diagonal(scatter, 0)
    return scatter


def _estimated_shrinkage(sampled: Array, means: ClassMeans, data: Dataset) -> float:
    """From the correlations of the `_sampled` columns. Each class's mean uses up a row."""
    varies = means.scale > 0
    stride, columns = correlation_stride(len(varies)), varies.sum()
    rows, squares = max(data.effective_size - len(means.centres), 1), np.sum(sampled**2)
    between = means.between[:, ::stride]
    total = sampled + between.T @ between * (data.total_weight / means.freedom)
    np.fill_diagonal(total, 0)
    if np.sum(total**2) < _DECORRELATED * squares:
        # Scores of `pca` are uncorrelated on these very rows. Their correlations within the classes
        # are then all signal, which OAS would take for noise. Only guard against too few rows.
        return float(columns / (columns + rows)) ** 2
    return float(oas_shrinkage(squares, varies[::stride].sum(), columns, rows))


def _sampled(data: Dataset) -> Dataset:
    width = data.shape[1]
    return data.select_columns(np.arange(0, width, correlation_stride(width)))


def _by_class(data: Dataset, target: Target, *, diagonal: bool = False) -> Grouping:
    classes = target.n_classes
    working = 8 * 8 * classes * data.shape[1]
    rows, pool = StackedRows((data,)), 1 if diagonal else classes
    return Grouping(rows, target.values, classes, diagonal, working=working, pool=pool)


def _sample_footprint(data: Dataset, target: Target) -> Footprint:
    """Of the sampled columns' moments, while the means of all the columns are held."""
    footprint = _by_class(_sampled(data), target).moments_footprint
    return replace(footprint, held=footprint.held + 24 * target.n_classes * data.shape[1])


def _product_footprint(data: Dataset, target: Target) -> Footprint:
    vectors = 8 * target.n_classes * data.shape[1]
    return Footprint(
        line=32 * target.n_classes,
        summary=vectors,
        held=8 * vectors + target.values.nbytes,
        thread=vectors,
        finish=4 * vectors,
        sums_in_float32=False,
    )
