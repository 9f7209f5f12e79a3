"""Nearest neighbours among sparse rows. Of tied neighbours, the lower row comes first."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dimpipe.arrays.core import Array, Matrix, row_range
from dimpipe.arrays.points import about, central_point, products, squared_lengths, transposed
from dimpipe.neighbors.exact import Neighbours

# This many distances stay in the processor's cache.
_BAND_CELLS = 2**17


@dataclass(frozen=True, eq=False)
class SparseIndex:
    """As `ExactIndex`, for CSR rows. Distances come from float64 products about a central row."""

    reference: Matrix
    origin: Array
    columns: Matrix
    norms: Array

    @classmethod
    def of(cls, reference: Matrix) -> Self:
        origin = central_point(reference)
        shifted = about(reference, origin)
        return cls(reference, origin, -2 * transposed(shifted), squared_lengths(shifted))

    def search(self, queries: Matrix, count: int, own: Array | None = None) -> Neighbours:
        from dimpipe.neighbors.loops import choose_nearest

        total, height = queries.shape[0], len(self.norms)
        own = np.full(total, -1) if own is None else own
        rows, squares = np.full((total, count), height), np.full((total, count), np.inf)
        shifted = about(queries, self.origin)
        norms = squared_lengths(shifted)
        buffer = np.empty((max(_BAND_CELLS // height, 1), height))
        for top in range(0, total, len(buffer)):
            span = slice(top, min(top + len(buffer), total))
            band = row_range(shifted, top, span.stop)
            values = products(band, self.columns, buffer[: span.stop - top])
            values += self.norms
            values += norms[span, None]
            choose_nearest(values, own[span], squares[span], rows[span])
        return Neighbours(rows, np.sqrt(squares, out=squares))
