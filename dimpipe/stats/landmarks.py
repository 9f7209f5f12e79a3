"""Landmarks that stand for a whole data set, and other rows on which to test them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.sparse import csr_array

from dimpipe.arrays.core import FLOAT32, Array, DType, Matrix
from dimpipe.arrays.points import as_dense
from dimpipe.arrays.ranges import SMALLEST_VALUE, check_not_too_large
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.engine.memory import Footprint
from dimpipe.errors import DataError
from dimpipe.stats.kmeans import BAND_CELLS, kmeans
from dimpipe.stats.sampling import draw_rows, gather_rows, gathering_footprint

Placement = Literal["kmeans", "uniform"]

_HELD_OUT = 256
# On Fashion-MNIST, more rows or iterations than these lower the error very little.
_ROWS_PER_CENTER = 5
_ITERATIONS = 2
# Above this share of stored cells, dense products are quicker than sparse ones.
_SPARSE_DENSITY = 0.05


@dataclass(frozen=True, eq=False)
class Landmarks:
    points: Matrix
    drawn: Matrix
    """A uniform draw of as many rows. The points are these, or started from them."""
    held_out: Matrix
    """Rows that had no part in placing the points; none if every row is a landmark."""


def choose_landmarks(
    data: Dataset, count: int, placement: Placement, seed: int, sparse: bool
) -> Landmarks:
    """Draw landmarks in one pass. They are CSR if `sparse`; see `suits_sparse_points`."""
    size = _sample_size(data, count, placement)
    sample = sample_rows(data, draw_rows(data.shape[0], size, seed), sparse, "choosing landmarks")
    if size <= count:
        return Landmarks(sample, sample, sample[:0])
    order = np.random.default_rng(seed).permutation(size)
    split = size - min(_HELD_OUT, size - count)
    drawn, held_out = sample[np.sort(order[:count])], sample[order[split:]]
    if placement == "uniform":
        return Landmarks(drawn, drawn, held_out)
    sample = sample[order[:split]]
    clusters = kmeans(sample, np.arange(count), _ITERATIONS)
    return Landmarks(clusters.centers, drawn, held_out)


def landmark_footprint(data: Dataset, count: int, placement: Placement, sparse: bool) -> Footprint:
    size, dtype = _sample_size(data, count, placement), point_dtype(data)
    gathering = gathering_footprint(data, size, dtype)
    sample = size * row_bytes(data, sparse) * dtype.itemsize // 8
    finish = 3 * sample + 2 * 8 * BAND_CELLS
    return Footprint(cell=gathering.cell, held=gathering.held, finish=finish)


def point_bytes(data: Dataset, count: int, placement: Placement, sparse: bool) -> int:
    """The landmarks' size in float64. A sparse centre has the entries of all of its rows."""
    rows = _sample_size(data, count, placement) if sparse else count
    return rows * row_bytes(data, sparse) + 8 * data.shape[1]


def row_bytes(data: Dataset, sparse: bool) -> int:
    """The size of one row in float64."""
    return round(8 * data.shape[1] * (2 * (data.density or 0) if sparse else 1)) + 8


def suits_sparse_points(data: Dataset) -> bool:
    return data.density is not None and data.view.shift is None and data.density < _SPARSE_DENSITY


def point_dtype(data: Dataset) -> DType:
    """The type of points drawn from the data: float32, if that loses no digits."""
    small_integers = data.dtype.kind in "biu" and data.dtype.itemsize <= 2
    return FLOAT32 if small_integers else data.float_dtype


def sample_rows(data: Dataset, positions: Array, sparse: bool, label: str) -> Matrix:
    """The rows at these positions, to serve as points."""
    rows = gather_rows(data, positions, point_dtype(data), label=label)
    largest = max(float(rows.max()), -float(rows.min()))
    if 0 < largest < SMALLEST_VALUE:
        raise DataError(
            f"{data.name}: the values are too small to square (all under 1e-140). Rescale them."
        )
    check_not_too_large(largest, f"{data.name}: some values")
    return rows if sparse else np.ascontiguousarray(as_dense(rows))


def rows_like_points(block: Block, sparse: bool, dtype: DType) -> Matrix:
    """A block's values, dense or CSR as the points are, and with none of their digits lost."""
    dtype = np.result_type(block.raw.dtype, dtype)
    if not sparse:
        return block.dense(dtype)
    return csr_array(block.values(dtype))


def _sample_size(data: Dataset, count: int, placement: Placement) -> int:
    wanted = count * (_ROWS_PER_CENTER if placement == "kmeans" else 1) + _HELD_OUT
    return min(wanted, data.shape[0])
