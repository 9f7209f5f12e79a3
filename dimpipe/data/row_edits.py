"""Edits of rows that keep zeros zero. Each changes a dense or CSR block in place.

They are plain descriptions too, so that `fusing.py` can make one loop of several.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, DType, Matrix, csr_view
from dimpipe.arrays.points import squared_lengths
from dimpipe.arrays.ranges import SMALLEST_VALUE
from dimpipe.data.block import Block

Measure = Literal["sum", "l1", "l2", "max"]

# The squares in a row that is shorter than `SMALLEST_VALUE` may underflow. Times this, they cannot.
_MAGNIFICATION = 2.0**600
# Cells searched for gaps at once, so that they are still in cache after being copied.
_SLAB_CELLS = 2**17


@dataclass(frozen=True, eq=False)
class Edited:
    """The function of a row map that makes one edit."""

    edit: Callable[[Matrix], None]
    dtype: DType

    def __call__(self, block: Block) -> Matrix:
        plain = block.shift is None and block.scale is None
        values = block.raw if plain else block.values(self.dtype)
        if isinstance(values, np.ndarray):
            copy = block.workspace.like("edited", values, self.dtype)
            copy[...] = values
            values = copy
        elif plain:  # other CSR values are a copy already
            copy = block.workspace.array("edited", values.data.shape, self.dtype)
            copy[...] = values.data
            values = csr_view(copy, values.indices, values.indptr, values.shape[1])
        self.edit(values)
        return values


@dataclass(frozen=True, eq=False)
class Filling:
    """The function of a row map that puts each column's own value in its gaps."""

    values: Array
    dtype: DType

    def __call__(self, block: Block) -> Matrix:
        values, fill = block.values(self.dtype), self.values[block.columns]
        if not isinstance(values, np.ndarray):  # CSR values are a copy already
            gaps = np.isnan(values.data)
            values.data[gaps] = fill[values.indices[gaps]]
            return values
        filled = block.workspace.like("edited", values, self.dtype)
        by_rows = filled.flags.c_contiguous
        given, lines = (values, filled) if by_rows else (values.T, filled.T)
        length = lines.shape[1]
        step = max(_SLAB_CELLS // length, 1)
        for start in range(0, len(lines), step):
            slab = lines[start : start + step]
            slab[...] = given[start : start + step]
            gaps = np.flatnonzero(np.isnan(slab))
            slab.reshape(-1)[gaps] = fill[gaps % length if by_rows else start + gaps // length]
        return filled


@dataclass(frozen=True)
class Scaling:
    """Gives each row this sum or norm, unless its own is 0."""

    measure: Measure
    size: float

    def __call__(self, values: Matrix) -> None:
        cells, sizes = cells_of(values), row_sizes(self.measure, values)
        short = sizes < SMALLEST_VALUE
        if self.measure == "l2" and cells.dtype == FLOAT64 and short.any():
            cells *= _for_each_cell(np.where(short, _MAGNIFICATION, 1), values)
            sizes = row_sizes(self.measure, values)
        # A size that overflowed gives NaN, which the next step reports, and not a row of zeros.
        divisors = np.where(np.isinf(sizes), np.nan, sizes / self.size)
        divisors[sizes == 0] = 1
        cells /= _for_each_cell(divisors, values)


@dataclass(frozen=True)
class Logarithm:
    """log(1 + x)."""

    def __call__(self, values: Matrix) -> None:
        with np.errstate(divide="ignore"):  # the pass refuses the infinity, and names its row
            np.log1p(cells_of(values), out=cells_of(values))


@dataclass(frozen=True, eq=False)
class Clipping:
    """Holds CSR values between their columns' bounds, less whatever those make of a zero."""

    low: Array
    high: Array

    def __call__(self, values: Matrix) -> None:
        low, high = self.low[values.indices], self.high[values.indices]
        values.data[:] = values.data.clip(low, high) - np.clip(0, low, high)


def cells_of(values: Matrix) -> Array:
    return values if isinstance(values, np.ndarray) else values.data


def row_sizes(measure: Measure, values: Matrix) -> Array:
    """Each row's sum or norm, in float64."""
    if measure == "l2" and isinstance(values, np.ndarray):
        return np.sqrt(squared_lengths(values, FLOAT64))
    term = {"l2": np.square, "l1": np.abs, "max": np.abs}.get(measure)
    terms = cells_of(values) if term is None else term(cells_of(values), dtype=FLOAT64)
    combine = np.maximum if measure == "max" else np.add
    if isinstance(values, np.ndarray):
        sizes = combine.reduce(terms, axis=1, dtype=FLOAT64)
    else:
        sizes, filled = np.zeros(values.shape[0]), np.diff(values.indptr) > 0
        sizes[filled] = combine.reduceat(terms, values.indptr[:-1][filled], dtype=FLOAT64)
    return np.sqrt(sizes) if measure == "l2" else sizes


def _for_each_cell(of_rows: Array, values: Matrix) -> Array:
    if isinstance(values, np.ndarray):
        return of_rows[:, None]
    return np.repeat(of_rows, np.diff(values.indptr))
