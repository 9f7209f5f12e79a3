"""Rows as points in space: lengths, shifts and inner products, dense or CSR alike."""

import numpy as np
import scipy.sparse

from dimpipe.arrays.core import FLOAT64, Array, DType, Matrix, csr_view

# The median of this many rows is central enough to shift by.
_CENTRAL_ROWS = 128

TIE = 1e-10
"""Squared distances within this relative difference are tied, and the earlier row is nearer."""


def as_dense(rows: Matrix) -> Array:
    return rows if isinstance(rows, np.ndarray) else rows.toarray()


def matrix_bytes(rows: Matrix) -> int:
    if isinstance(rows, np.ndarray):
        return rows.nbytes
    return rows.data.nbytes + rows.indices.nbytes + rows.indptr.nbytes


def squared_lengths(rows: Matrix, dtype: DType | None = None) -> Array:
    """Each row's squared norm, in `dtype` or else in the rows' own."""
    if isinstance(rows, np.ndarray):
        return np.einsum("ij,ij->i", rows, rows, dtype=dtype)
    squares = np.square(rows.data, dtype=dtype)
    return csr_view(squares, rows.indices, rows.indptr, rows.shape[1]).sum(axis=1)


def unit_rows(rows: Matrix) -> Matrix:
    """Each row over its length. A row of zeros stays as it is."""
    lengths = np.sqrt(squared_lengths(rows))
    return scipy.sparse.diags_array(1 / np.where(lengths > 0, lengths, 1)) @ rows


def central_point(rows: Matrix) -> Array:
    """Rough column medians. Outliers do not move them, and for most sparse columns they are 0."""
    rows = rows[:: max(rows.shape[0] // _CENTRAL_ROWS, 1)]
    columns = np.flatnonzero(2 * (rows != 0).sum(axis=0) >= rows.shape[0])
    point = np.zeros(rows.shape[1])
    point[columns] = np.sort(as_dense(rows[:, columns]), axis=0)[rows.shape[0] // 2]
    return point


def about(rows: Matrix, origin: Array, dtype: DType = FLOAT64) -> Matrix:
    """A copy of `rows - origin`. CSR stays CSR, and fills only where the origin is not zero."""
    if isinstance(rows, np.ndarray):
        wide = np.result_type(rows.dtype, dtype)
        return np.subtract(rows, origin.astype(wide), order="C").astype(dtype, copy=False)
    ones = scipy.sparse.csr_array(np.ones((rows.shape[0], 1)))
    return (rows - ones @ scipy.sparse.csr_array(origin[None])).astype(dtype)


def transposed(rows: Matrix) -> Matrix:
    """`rows.T`, laid out to be the right side of `products` many times."""
    return rows.T if isinstance(rows, np.ndarray) else rows.T.tocsr()


def products(rows: Matrix, columns: Matrix, out: Array) -> Array:
    """`rows @ columns`, dense, in `out`. Both are dense, or both are CSR."""
    if isinstance(rows, np.ndarray):
        return np.matmul(rows, columns, out=out)
    from dimpipe.arrays.sparse import sparse_products

    sparse_products(rows, columns, out)
    return out
