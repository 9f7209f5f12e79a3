"""Names for the kinds of array that cross boundaries, and buffers that are reused."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy.sparse import csr_array

Array: TypeAlias = NDArray[Any]
Matrix: TypeAlias = Any  # a dense array or a `csr_array`; SciPy has no usable type stubs
DType: TypeAlias = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

# NumPy's inner loop is slow over fewer cells than this.
_SHORTEST_LOOP = 512


def roundoff(dtype: DType) -> float:
    """The largest relative error of one rounding."""
    return float(np.finfo(dtype).eps) / 2


def floats_with_nan(values: Array) -> Array:
    """The values as float64, with NaN for any that are masked."""
    return np.ma.filled(values.astype(FLOAT64), np.nan)


def csr_view(data: Array, indices: Array, indptr: Array, width: int) -> Matrix:
    """A CSR array on these very buffers. SciPy's constructor would copy a small view."""
    view = csr_array((len(indptr) - 1, width), dtype=data.dtype)
    view.data, view.indices, view.indptr = data, indices, indptr.astype(indices.dtype, copy=False)
    return view


def unsigned(indices: Array) -> Array:
    """Spares a compiled loop the test for a negative index at every entry."""
    return indices.view(f"u{indices.itemsize}")


def row_range(matrix: Matrix, start: int, stop: int) -> Matrix:
    """Rows `start` to `stop`, without a copy."""
    if isinstance(matrix, np.ndarray):
        return matrix[start:stop]
    indptr = matrix.indptr[start : stop + 1]
    span = slice(indptr[0], indptr[-1])
    return csr_view(matrix.data[span], matrix.indices[span], indptr - indptr[0], matrix.shape[1])


def overlapping(edges: Sequence[int], span: slice) -> range:
    """Which of the intervals between these rising edges overlap the span."""
    return range(bisect_right(edges, span.start) - 1, bisect_left(edges, span.stop))


def subtract_row(values: Array, row: Array, out: Array) -> Array:
    """`values - row`, in `out`. Short rows are reshaped into longer ones first, for speed."""
    together = _SHORTEST_LOOP // len(row)
    if together < 4 or len(values) < together or not values.flags.c_contiguous:
        return np.subtract(values, row, out=out)
    rest, joined = len(values) % together, (-1, together * len(row))
    np.subtract(values[:rest], row, out=out[:rest])
    long_out = out[rest:].reshape(joined, copy=False)
    np.subtract(values[rest:].reshape(joined), np.tile(row, together), out=long_out)
    return out


def diagonal_of(matrices: Array) -> Array:
    """A writable view of the diagonal of a matrix, or of each in a stack."""
    return np.einsum("...ii->...i", matrices)


@dataclass(eq=False)
class Total:
    """A summary that adds arrays of any precision in float64, converting only the first."""

    term: Array

    def __iadd__(self, other: Self) -> Self:
        self.term = self.value
        self.term += other.term
        return self

    @property
    def value(self) -> Array:
        return self.term.astype(FLOAT64, copy=False)


class Workspace:
    """Named buffers that one task reuses from block to block; fresh pages are slow to touch."""

    def __init__(self) -> None:
        self._buffers: dict[str, Array] = {}
        self._inner: dict[int, Workspace] = {}

    def inner(self, number: int) -> "Workspace":
        """A workspace that lives as long as this one, with names of its own."""
        return self._inner.setdefault(number, Workspace())

    def array(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """An uninitialised array, valid until this name is asked for again."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if name not in self._buffers or self._buffers[name].size < size:
            self._buffers.pop(name, None)
            self._buffers[name] = np.empty(size, np.uint8)
        return self._buffers[name][:size].view(dtype).reshape(shape)

    def give_up(self, values: Array) -> bool:
        """Let the caller keep `values` without a copy, if it is a whole buffer. Says if it was."""
        for name, buffer in self._buffers.items():
            if values.base is buffer and values.nbytes == buffer.nbytes:
                del self._buffers[name]
                return True
        return False

    def like(self, name: str, values: Array, dtype: DTypeLike) -> Array:
        """As `array`, with the shape and memory order of `values`, so that copying is fast."""
        if abs(values.strides[0]) < abs(values.strides[1]):
            return self.array(name, values.shape[::-1], dtype).T
        return self.array(name, values.shape, dtype)
