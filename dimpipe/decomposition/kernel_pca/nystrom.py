"""Kernel PCA on Nyström's approximation (Williams and Seeger, 2001), in one pass.

The pass finds the mean and scatter of the kernel between rows and landmarks. Whitening that
scatter once at the end is cheapest, but magnifies its rounding by the inverse of the landmarks'
kernel matrix; where that would show, the pass is made in float64, or whitens each block first.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from dimpipe.arrays.core import FLOAT32, FLOAT64, Array, Matrix, roundoff
from dimpipe.arrays.moments import Moments
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.decomposition.kernel_pca.planning import (
    IN_FLOAT32,
    IN_FLOAT64,
    WHITENING_BLOCKS,
    Arithmetic,
)
from dimpipe.engine.executor import blas_threads
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.errors import DataError
from dimpipe.linalg.eigen import canonical_signs
from dimpipe.linalg.kernels.features import (
    NO_VARIANCE,
    FeatureBasis,
    centered_eigenpairs,
    doubly_centered,
    rounding_floor,
)
from dimpipe.linalg.kernels.kernel import Kernel, KernelColumns
from dimpipe.stats.landmarks import Landmarks, point_dtype, rows_like_points

TOLERANCES = {FLOAT32: 1e-5, FLOAT64: 1e-9}
"""The relative error that rounding may add to an eigenvalue, by the precision of the data."""

# Before the pass, the spectrum is estimated from this many of the landmarks.
_PREVIEW = 256
# An entry of a scatter matrix is off by about this many roundings of its columns' spreads.
_ROUNDINGS = 2


@dataclass(frozen=True, eq=False)
class KernelComponents:
    """Scores are `kernel(rows, landmarks) @ weights - offsets`, with the scaled kernel."""

    eigenvalues: Array
    weights: Array
    offsets: Array
    approximation_error: float = 0.0


@dataclass(frozen=True, eq=False)
class _FeatureAxes:
    """What one pass found, with the axes and the mean in the landmarks' feature space."""

    values: Array
    axes: Array
    mean: Array
    rounding_error: float


def exact_components(data: Dataset, kernel: Kernel, rows: Matrix, count: int) -> KernelComponents:
    """Kernel PCA of rows that are all landmarks, which needs no approximation."""
    matrix = _check_finite(data, kernel.against(rows)(rows))
    means = matrix.mean(axis=0)
    values, weights = centered_eigenpairs(matrix, count)
    return KernelComponents(values, weights, means @ weights)


def nystrom_components(
    data: Dataset,
    kernel: Kernel,
    landmarks: Landmarks,
    count: int,
    footprints: dict[Arithmetic, Footprint],
) -> KernelComponents:
    """Kernel PCA on the approximation: up to `count` components with positive eigenvalues."""
    points, tolerance = landmarks.points, TOLERANCES[point_dtype(data)]
    matrix = _check_finite(data, kernel.against(points)(points))
    basis = FeatureBasis.of(matrix, kernel.definite)
    kept = points[basis.kept]
    for arithmetic in _arithmetic_to_try(kernel, points, matrix, basis, count, tolerance):
        columns = kernel.against(kept, arithmetic.precision)
        found = _feature_axes(data, columns, basis, arithmetic, count, footprints[arithmetic])
        if found.rounding_error <= tolerance:
            break

    floor = rounding_floor(matrix) * data.shape[0] / len(matrix)
    real = found.values > max(NO_VARIANCE * found.values[0], floor)
    axes = found.axes[:, real]
    weights, offsets = np.zeros((len(matrix), axes.shape[1])), found.mean @ axes
    weights[basis.kept] = basis.whitener @ axes
    signs = canonical_signs((matrix @ weights - offsets).T)
    error = _approximation_error(kernel, kept, basis, found.mean, landmarks.held_out, data.shape[0])
    return KernelComponents(found.values[real], weights * signs, offsets * signs, error)


def _feature_axes(
    data: Dataset,
    columns: KernelColumns,
    basis: FeatureBasis,
    arithmetic: Arithmetic,
    count: int,
    footprint: Footprint,
) -> _FeatureAxes:
    whitener = basis.whitener if arithmetic.whitens_blocks else None
    summarize = partial(_block_moments, columns, whitener)
    moments = reduce_blocks(data, summarize, footprint, label="kernel moments")
    scatter = _check_finite(data, np.asarray(moments.scatter, FLOAT64))
    residual = 10 * TOLERANCES[point_dtype(data)]
    values, axes = basis.principal_axes(scatter, arithmetic.whitens_blocks, count, residual)
    if arithmetic.whitens_blocks:
        return _FeatureAxes(values, axes, moments.mean, 0.0)
    sizes = moments.squares @ np.square(basis.whitener @ axes)
    error = _rounding_error(
        arithmetic, basis.magnification(np.sqrt(moments.squares)), sizes, values
    )
    return _FeatureAxes(values, axes, moments.mean @ basis.whitener, error)


# The threads of SciPy's BLAS are still spinning from the basis, and would stall NumPy's.
@blas_threads(1)
def _arithmetic_to_try(
    kernel: Kernel, points: Matrix, matrix: Array, basis: FeatureBasis, count: int, tolerance: float
) -> list[Arithmetic]:
    """The cheapest arithmetic that the landmarks' own spectrum allows, and then the safest."""
    # If the basis is much smaller than the landmarks, whitening each block is also the cheapest.
    if 3 * len(basis.signs) < len(basis.kept):
        return [WHITENING_BLOCKS]
    stride = max(len(matrix) // max(_PREVIEW, 4 * count), 1)
    preview = matrix[::stride]
    spread = preview.std(axis=0)[basis.kept]
    values = np.linalg.eigvalsh(doubly_centered(preview[:, ::stride].copy()))
    variances = values[::-1][:count] / len(preview)
    # A component's weights have a squared length near 1 / (landmarks x its variance).
    with np.errstate(divide="ignore", invalid="ignore"):
        sizes = np.mean(spread**2) / (len(matrix) * variances)
    magnification = basis.magnification(spread)
    quick = [
        arithmetic
        for arithmetic in (IN_FLOAT32, IN_FLOAT64)
        if kernel.rounding(points, arithmetic.precision) <= tolerance
        and _rounding_error(arithmetic, magnification, sizes, variances) <= tolerance / 2
    ]
    return [*quick[:1], WHITENING_BLOCKS]


def _rounding_error(
    arithmetic: Arithmetic, magnification: float, sizes: Array, values: Array
) -> float:
    """The worst relative error of an eigenvalue, to second order in the scatter's rounding.

    `sizes` are the scatter's diagonal, weighted by each component's squared weights.
    """
    if values[-1] <= 0:
        return np.inf
    rounding = _ROUNDINGS * roundoff(arithmetic.precision)
    return float(np.max(rounding * sizes / values + (rounding * magnification / values) ** 2))


def kernel_block(columns: KernelColumns, block: Block) -> Array:
    """The kernel between a block's rows and the landmarks, in a reused buffer."""
    return columns(rows_like_points(block, columns.sparse, columns.dtype), block.workspace)


def _block_moments(columns: KernelColumns, whitener: Array | None, block: Block) -> Moments:
    values = kernel_block(columns, block)
    with np.errstate(over="ignore", invalid="ignore"):
        if whitener is None:
            return Moments.of_overwritten(values)
        features = block.workspace.array("features", (len(values), whitener.shape[1]), FLOAT64)
        return Moments.of_overwritten(np.matmul(values, whitener, out=features))


def _approximation_error(
    kernel: Kernel, kept: Matrix, basis: FeatureBasis, mean: Array, rows: Matrix, total: int
) -> float:
    """The relative Frobenius error of the centred kernel matrix, estimated from held-out rows."""
    exact = kernel.against(rows)(rows)
    features = kernel.against(kept)(rows) @ basis.whitener
    signed = features * basis.signs
    error = exact - signed @ features.T
    to_mean = signed @ mean
    centered = exact - to_mean - to_mean[:, None] + mean @ (basis.signs * mean)
    # Weight the off-diagonal entries up to their share of the whole kernel matrix.
    shares = np.full(exact.shape, (total - 1) / max(len(exact) - 1, 1))
    np.fill_diagonal(shares, 1)
    size = np.sum(shares * centered**2)
    if size <= NO_VARIANCE**2 * np.sum(shares * exact**2):
        return 0.0
    return float(np.sqrt(np.sum(shares * error**2) / size))


def _check_finite(data: Dataset, values: Array) -> Array:
    if not np.isfinite(values.sum()):
        raise DataError(
            f"{data.name}: the kernel is not finite for some rows. Look for extreme values, or "
            "lower gamma or degree."
        )
    return values
