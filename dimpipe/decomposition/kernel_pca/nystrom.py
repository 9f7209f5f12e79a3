"""Kernel PCA on Nyström's approximation (Williams and Seeger, 2001), in one pass.

The pass finds the mean and scatter of the kernel between rows and landmarks. Whitening that
scatter once at the end is cheapest, but magnifies its rounding by the inverse of the landmarks'
kernel matrix; where that would show, the pass is made in float64, or whitens each block first.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dimpipe.arrays.core import FLOAT32, FLOAT64, Array, DType, Matrix, roundoff
from dimpipe.arrays.moments import Moments
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.errors import DataError
from dimpipe.linalg.eigen import canonical_signs
from dimpipe.linalg.kernels.features import (
    NO_VARIANCE,
    FeatureBasis,
    centered_eigenpairs,
    doubly_centred,
    rounding_floor,
)
from dimpipe.linalg.kernels.kernel import Kernel, KernelColumns
from dimpipe.stats.landmarks import Landmarks, point_dtype, rows_like_points

TOLERANCES = {FLOAT32: 1e-5, FLOAT64: 1e-9}
"""The relative error that rounding may add to an eigenvalue, by the precision of the data."""

# The landmarks on which the spectrum is foreseen, before the pass.
_PREVIEW = 256
# An entry of a scatter matrix is off by about this many roundings of its columns' spreads.
_ROUNDINGS = 2


@dataclass(frozen=True, eq=False)
class Components:
    """Scores are `kernel(rows, landmarks) @ weights - offsets`, in the kernel's own units."""

    eigenvalues: Array
    weights: Array
    offsets: Array
    approximation_error: float = 0.0


@dataclass(frozen=True)
class _Way:
    precision: DType
    whitens_blocks: bool = False


@dataclass(frozen=True, eq=False)
class _Attempt:
    """What one pass found. The axes and the centre are in the coordinates of the features."""

    values: Array
    axes: Array
    centre: Array
    rounding_error: float


def nystrom_footprint(
    count: int, point_bytes: int, row_bytes: int, precision: DType, sparse: bool
) -> Footprint:
    square = 8 * count**2
    return Footprint(
        cell=precision.itemsize,
        # A sparse product is formed beside the block. A row is shifted, and then lengthened.
        line=precision.itemsize * (count * (4 if sparse else 1) + row_bytes // 4),
        summary=square,
        held=2 * square + 5 * point_bytes,
        finish=6 * square + 3 * point_bytes,
        densifies=not sparse,
    )


def careful(footprint: Footprint, count: int) -> Footprint:
    """The same pass, when it whitens each block."""
    return replace(footprint, line=footprint.line + 8 * count)


def exact_components(data: Dataset, kernel: Kernel, rows: Matrix, count: int) -> Components:
    """With every row a landmark, the approximation is the kernel matrix itself."""
    matrix = _finite(data, kernel.against(rows)(rows))
    means = matrix.mean(axis=0)
    values, weights = centered_eigenpairs(matrix, count)
    return Components(values, weights, means @ weights)


def nystrom_components(
    data: Dataset,
    kernel: Kernel,
    landmarks: Landmarks,
    count: int,
    footprints: dict[DType, Footprint],
) -> Components:
    """At most `count` components: those whose eigenvalues are positive."""
    points, tolerance = landmarks.points, TOLERANCES[point_dtype(data)]
    matrix = _finite(data, kernel.against(points)(points))
    basis = FeatureBasis.of(matrix, kernel.definite)
    kept = points[basis.kept]
    for way in _promising_ways(kernel, points, matrix, basis, count, tolerance):
        columns = kernel.against(kept, way.precision)
        found = _attempt(data, columns, basis, way, count, footprints[way.precision])
        if found.rounding_error <= tolerance:
            break

    floor = rounding_floor(matrix) * data.shape[0] / len(matrix)
    real = found.values > max(NO_VARIANCE * found.values[0], floor)
    axes = found.axes[:, real]
    weights, offsets = np.zeros((len(matrix), axes.shape[1])), found.centre @ axes
    weights[basis.kept] = basis.whitener @ axes
    signs = canonical_signs((matrix @ weights - offsets).T)
    error = _approximation_error(
        kernel, kept, basis, found.centre, landmarks.held_out, data.shape[0]
    )
    return Components(found.values[real], weights * signs, offsets * signs, error)


def _attempt(
    data: Dataset,
    columns: KernelColumns,
    basis: FeatureBasis,
    way: _Way,
    count: int,
    footprint: Footprint,
) -> _Attempt:
    whitener = basis.whitener if way.whitens_blocks else None
    footprint = careful(footprint, len(basis.signs)) if way.whitens_blocks else footprint
    summarize = partial(_block_moments, columns, whitener)
    moments = reduce_blocks(data, summarize, footprint, label="kernel moments")
    scatter = _finite(data, np.asarray(moments.scatter, FLOAT64))
    residual = 10 * TOLERANCES[point_dtype(data)]
    values, axes = basis.principal_axes(scatter, way.whitens_blocks, count, residual)
    if way.whitens_blocks:
        return _Attempt(values, axes, moments.mean, 0.0)
    sizes = moments.squares @ np.square(basis.whitener @ axes)
    error = _rounding_error(way, basis.magnification(np.sqrt(moments.squares)), sizes, values)
    return _Attempt(values, axes, moments.mean @ basis.whitener, error)


def _promising_ways(
    kernel: Kernel, points: Matrix, matrix: Array, basis: FeatureBasis, count: int, tolerance: float
) -> list[_Way]:
    """From the cheapest, those that the landmarks' own spectrum does not rule out."""
    safest = _Way(FLOAT64, whitens_blocks=True)
    # With few features, whitening first is the cheaper way too.
    if 3 * len(basis.signs) < len(basis.kept):
        return [safest]
    stride = max(len(matrix) // max(_PREVIEW, 4 * count), 1)
    preview = matrix[::stride]
    spread = preview.std(axis=0)[basis.kept]
    values = np.linalg.eigvalsh(doubly_centred(preview[:, ::stride].copy()))
    variances = values[::-1][:count] / len(preview)
    # A component's weights have a squared length near 1 / (landmarks x its variance).
    with np.errstate(divide="ignore", invalid="ignore"):
        sizes = np.mean(spread**2) / (len(matrix) * variances)
    magnification = basis.magnification(spread)
    quick = [
        way
        for way in (_Way(FLOAT32), _Way(FLOAT64))
        if kernel.rounding(points, way.precision) <= tolerance
        and _rounding_error(way, magnification, sizes, variances) <= tolerance / 2
    ]
    return [*quick[:1], safest]


def _rounding_error(way: _Way, magnification: float, sizes: Array, values: Array) -> float:
    """The worst relative error of an eigenvalue, to second order in the scatter's rounding."""
    if values[-1] <= 0:
        return np.inf
    rounding = _ROUNDINGS * roundoff(way.precision)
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
    kernel: Kernel, kept: Matrix, basis: FeatureBasis, centre: Array, rows: Matrix, total: int
) -> float:
    """The relative Frobenius error of the centred kernel matrix, estimated from held-out rows."""
    exact = kernel.against(rows)(rows)
    features = kernel.against(kept)(rows) @ basis.whitener
    signed = features * basis.signs
    error = exact - signed @ features.T
    to_centre = signed @ centre
    centred = exact - to_centre - to_centre[:, None] + centre @ (basis.signs * centre)
    # In the whole matrix, the diagonal is a far smaller share of the entries.
    shares = np.full(exact.shape, (total - 1) / max(len(exact) - 1, 1))
    np.fill_diagonal(shares, 1)
    size = np.sum(shares * centred**2)
    if size <= NO_VARIANCE**2 * np.sum(shares * exact**2):
        return 0.0
    return float(np.sqrt(np.sum(shares * error**2) / size))


def _finite(data: Dataset, values: Array) -> Array:
    if not np.isfinite(values.sum()):
        raise DataError(
            f"{data.name}: the kernel is not finite for some rows. Look for extreme values, or "
            "lower gamma or degree."
        )
    return values
