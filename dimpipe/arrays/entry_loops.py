"""Loops that edit or sum the entries of CSR rows. Importing this module loads Numba.

They take a matrix as its data, unsigned indices and indptr. An empty array among the other
arguments leaves out its part of the work.
"""

import numpy as np

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array, Matrix, Workspace, csr_view, unsigned
from dimpipe.arrays.ranges import SMALLEST_VALUE

_compiled = compiled(fastmath={"reassoc"}, error_model="numpy")
# A row's counts under this each have their logarithm taken only once.
_TABLE = 64


def take_columns(rows: Matrix, columns: Array, workspace: Workspace) -> Matrix:
    """These distinct columns, in the workspace's buffers. One that is -1 has no entries."""
    places, present = np.full(rows.shape[1], -1, np.int32), np.flatnonzero(columns >= 0)
    places[columns[present]] = present
    data = workspace.array("taken", rows.data.shape, rows.dtype)
    indices = workspace.array("taken indices", data.shape, rows.indices.dtype)
    edits = places, np.empty(0), np.ones(rows.shape[0]), False, np.empty((0, 2))
    ends = edit_entries(
        rows.data, unsigned(rows.indices), rows.indptr, *edits, data, unsigned(indices)
    )
    return csr_view(data[: ends[-1]], indices[: ends[-1]], ends, len(columns))


@_compiled
def row_divisors(
    data: Array,
    indices: Array,
    indptr: Array,
    factors: Array,
    power: float,
    size: float,
    out: Array,
) -> None:
    """What gives each row, times its columns' `factors`, a norm of `size`; a sum, at a power of 0.

    It is NaN for a row whose squares may have underflowed.
    """
    terms = np.empty(len(factors))
    for row in range(len(out)):
        cells, columns = data[indptr[row] : indptr[row + 1]], indices[indptr[row] : indptr[row + 1]]
        if len(factors):
            for at in range(len(cells)):
                factor = factors[columns[at]]
                terms[at] = cells[at] * factor if factor else 0
            own = _norm(terms[: len(cells)], power)
        else:
            own = _norm(cells, power)
        out[row] = own / size if own else 1


@_compiled
def _norm(cells: Array, power: float) -> float:
    total = 0.0
    if power == 0:
        for at in range(len(cells)):
            total += cells[at]
        return total
    largest = 0.0
    for at in range(len(cells)):
        size = abs(np.float64(cells[at]))
        total += size * size if power == 2 else size
        largest = max(largest, size)
    if power == 2:
        return np.nan if 0 < largest < SMALLEST_VALUE else np.sqrt(total)
    return total if power == 1 or np.isnan(total) else largest


@_compiled
def edit_entries(
    data: Array,
    indices: Array,
    indptr: Array,
    places: Array,
    scale: Array,
    divisors: Array,
    logarithm: bool,
    bounds: Array,
    new_data: Array,
    new_indices: Array,
) -> Array:
    """Fill the new data and indices, and return their indptr. In order, it does this:

    moves each column to its place, or drops it if that is -1; divides by the new columns' `scale`
    and the rows' `divisors`; takes log(1 + x); and clips to `bounds`, as `Clipping` does.
    """
    ends, table, end = np.zeros_like(indptr), np.empty(_TABLE), np.uint64(0)
    for row in range(len(divisors)):
        start = end
        if len(places):
            for at in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                # Writing every entry, kept or not, spares a branch that could not be predicted.
                place = places[indices[at]]
                new_data[end], new_indices[end] = data[at], place
                end += np.uint64(place >= 0)
        else:
            end = np.uint64(indptr[row + 1])
            for at in range(start, end):
                new_data[at] = data[at]
        ends[row + 1] = end
        cells, columns, divisor = new_data[start:end], new_indices[start:end], divisors[row]
        if len(scale):
            for at in range(len(cells)):
                cells[at] = cells[at] / scale[columns[at]]
        if logarithm:
            _take_logarithms(cells, divisor, table)
        elif divisor != 1:
            for at in range(len(cells)):
                cells[at] = cells[at] / divisor
        if len(bounds):
            for at in range(len(cells)):
                low, high = bounds[columns[at], 0], bounds[columns[at], 1]
                if np.isfinite(np.float64(cells[at])):  # else it is left to be refused
                    cells[at] = min(max(cells[at], low), high) - min(max(0.0, low), high)
    return ends


@_compiled
def _take_logarithms(cells: Array, divisor: float, table: Array) -> None:
    table[:] = -1
    for at in range(len(cells)):
        value = np.float64(cells[at])
        count = np.uint64(np.int64(value) if 0 <= value < _TABLE else 0)
        if count != value:
            cells[at] = np.log1p(value / divisor)
            continue
        if table[count] < 0:
            table[count] = np.log1p(value / divisor)
        cells[at] = table[count]


@_compiled
def capped_sums(
    data: Array, indices: Array, indptr: Array, rows: Array, caps: Array, width: int
) -> Array:
    """Columns x 2: the sums of values and of squares in a mask of rows, none above its cap."""
    sums = np.zeros((width, 2))
    for row in np.flatnonzero(rows):
        for at in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            column, value = indices[at], np.float64(data[at])
            if len(caps):
                value = min(value, caps[column])
            sums[column, 0] += value
            sums[column, 1] += value * value
    return sums
