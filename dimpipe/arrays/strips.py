"""Sparse times dense, a strip of columns at a time. Importing this module loads Numba.

A strip's sums stay in vector registers while the entries of a sparse row go by. No loop that Numba
vectorizes by itself does that, so the innermost one is written as LLVM's instructions.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dimpipe.arrays.compiling import compiled, intrinsic
from dimpipe.arrays.core import Array, DType, Matrix, unsigned

# A strip is one to four cache lines wide.
_LINE_BYTES = 64
# So many rows of a strip stay in the first level of the processor's cache, and in the second.
_FEW_ROWS, _PANEL_ROWS = 112, 1024
# A panel must have this many of each row's entries to be worth a visit.
_PANEL_ENTRIES = 24


def product(matrix: Matrix, factor: Array, transposed: bool) -> Array:
    """`matrix @ factor` or `matrix.T @ factor`, in the precision of `factor`."""
    (rows, width), count = matrix.shape, factor.shape[1]
    of_rows, of_columns = (_lined((size, count), factor.dtype) for size in matrix.shape)
    given, found = (of_rows, of_columns) if transposed else (of_columns, of_rows)
    given[:, :count] = factor
    panels = max(min(width // _PANEL_ROWS, matrix.nnz // (rows * _PANEL_ENTRIES)), 1)
    # A caller's matrix may be made of strided views, and `_strip` ignores strides.
    data = np.ascontiguousarray(matrix.data, factor.dtype)
    parts = data, unsigned(np.ascontiguousarray(matrix.indices)), matrix.indptr
    _multiply(*parts, -(-width // panels), of_columns, of_rows, transposed)
    return np.ascontiguousarray(found[:, :count])


def scatter_about(matrix: Matrix, origin: Array, weights: Array | None, precision: DType) -> Array:
    """The float64 scatter matrix about `origin`, from products in this precision."""
    (rows, width), lanes = matrix.shape, 4 * _LINE_BYTES // precision.itemsize
    # A few rows show which columns are the fullest.
    sample = matrix.indices[: matrix.indptr[min(rows, 4 * _FEW_ROWS)]]
    order = np.lexsort((-np.bincount(sample, minlength=width), origin == 0))
    places, roots = np.argsort(order), np.ones(rows) if weights is None else np.sqrt(weights)
    strips = _lined((-(-width // lanes), _FEW_ROWS, lanes), precision)
    lower = _lined((len(strips), width, lanes), precision)
    parts = matrix.data, unsigned(matrix.indices), matrix.indptr
    _add_inner_products(*parts, places, origin[order], roots, strips, lower)
    _mirror(lower, places, scatter := np.empty((width, width)))
    return scatter


def _lined(shape: tuple[int, ...], dtype: DType) -> Array:
    """Zeros, with the last axis padded so that it is made of whole cache lines."""
    lanes = _LINE_BYTES // dtype.itemsize
    shape = *shape[:-1], -(-shape[-1] // lanes) * lanes
    cells = np.zeros(math.prod(shape) + lanes, dtype)
    start = -cells.ctypes.data % _LINE_BYTES // dtype.itemsize
    return cells[start : start + math.prod(shape)].reshape(shape)


@intrinsic(prefer_literal=True)
def _strip(
    typing: Any, entries: Any, many: Any, one: Any, at: Any, lines: Any, spreads: Any
) -> Any:
    """With `entries` of (data, indices, first, last) and `at` of (row, column), so many `lines` of:

    `one[row, column:] += data[first:last] @ many[indices[first:last], column:]`. If it `spreads`,
    the transpose, which adds to `many`. Matrices are C-ordered, and nothing is checked.
    """
    if not (isinstance(lines, types.Literal) and isinstance(spreads, types.Literal)):
        return None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        *parts, first, last = cgutils.unpack_tuple(builder, arguments[0])
        kinds, values = [*entries[:2], many, one], [*parts, *arguments[1:3]]
        data, indices, others, own = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(kinds, values, strict=True)
        )
        row, column = cgutils.unpack_tuple(builder, arguments[3])
        lanes, zero = 8 * _LINE_BYTES // one.dtype.bitwidth, ir.IntType(32)(0)
        vector = ir.VectorType(context.get_value_type(one.dtype), lanes)

        def lines_of(matrix: Any, row: Any) -> list[Any]:
            offset = builder.add(builder.mul(row, builder.extract_value(matrix.shape, 1)), column)
            line = builder.bitcast(builder.gep(matrix.data, [offset]), vector.as_pointer())
            return [builder.gep(line, [row.type(step)]) for step in range(lines.literal_value)]

        def add(target: Any, term: Any) -> None:
            total = builder.fadd(builder.load(target, align=1), term, flags=["contract"])
            builder.store(total, target, align=1)

        homes = lines_of(own, row)
        starts = [
            builder.load(at, align=1) if spreads.literal_value else vector(None) for at in homes
        ]
        held = [cgutils.alloca_once_value(builder, start) for start in starts]
        with cgutils.for_range(builder, last, start=first) as loop:
            value = builder.load(builder.gep(data.data, [loop.index]))
            value = builder.insert_element(vector(None), value, zero)
            value = builder.shuffle_vector(value, value, ir.VectorType(zero.type, lanes)(None))
            index = builder.load(builder.gep(indices.data, [loop.index]))
            theirs = lines_of(others, context.cast(builder, index, entries[1].dtype, types.int64))
            sources, targets = (held, theirs) if spreads.literal_value else (theirs, held)
            for source, target in zip(sources, targets, strict=True):
                add(target, builder.fmul(value, builder.load(source, align=1), flags=["contract"]))
        if not spreads.literal_value:
            for home, total in zip(homes, held, strict=True):
                add(home, builder.load(total))

    return types.void(entries, many, one, at, lines, spreads), emit


@compiled()
def _multiply(
    data: Array,
    indices: Array,
    indptr: Array,
    panel: int,
    of_columns: Array,
    of_rows: Array,
    transposed: bool,
) -> None:
    """Add to `of_rows` the matrix times `of_columns`; or the other way round, if `transposed`.

    It goes through the matrix by panels of columns, which helps only if the indices are sorted.
    """
    lanes, count = _LINE_BYTES // of_rows.itemsize, of_rows.shape[1]
    stops = indptr[:-1].astype(np.int64)
    for edge in range(panel, len(of_columns) + panel, panel):
        starts = stops.copy()
        for row in range(len(of_rows)):
            stop = np.uint64(starts[row])
            while stop < np.uint64(indptr[row + 1]) and indices[stop] < edge:
                stop += np.uint64(1)
            stops[row] = stop
        for column in range(0, count, 4 * lanes):
            lines = min((count - column) // lanes, 4)
            for row in range(len(of_rows)):
                entries, at = (data, indices, starts[row], stops[row]), (row, column)
                # Each width and direction is a loop of its own, with its sums in registers.
                if transposed:
                    if lines == 4:
                        _strip(entries, of_columns, of_rows, at, 4, True)
                    elif lines == 3:
                        _strip(entries, of_columns, of_rows, at, 3, True)
                    elif lines == 2:
                        _strip(entries, of_columns, of_rows, at, 2, True)
                    else:
                        _strip(entries, of_columns, of_rows, at, 1, True)
                elif lines == 4:
                    _strip(entries, of_columns, of_rows, at, 4, False)
                elif lines == 3:
                    _strip(entries, of_columns, of_rows, at, 3, False)
                elif lines == 2:
                    _strip(entries, of_columns, of_rows, at, 2, False)
                else:
                    _strip(entries, of_columns, of_rows, at, 1, False)


@compiled()
def _add_inner_products(
    data: Array,
    indices: Array,
    indptr: Array,
    places: Array,
    origin: Array,
    roots: Array,
    strips: Array,
    out: Array,
) -> None:
    """Add the lower triangle of `x.T @ x` to `out`, for x = roots * (matrix - origin).

    The columns move to their `places`, in which `origin` is given too. A pair of columns costs as
    many steps as the later one has entries, so the fullest should come first. `strips` is working
    space. It and `out` are strips x rows x lanes.
    """
    count, height, lanes = strips.shape
    width, shifted = len(places), np.flatnonzero(origin)
    values, rows = np.empty(height * width + 1, out.dtype), np.empty(height * width + 1, np.uint16)
    starts, cells = np.zeros(width + 1, np.int64), strips.reshape(-1)
    offsets = (places // lanes * (height * lanes) + places % lanes).astype(np.uint64)
    for top in range(0, len(roots), height):
        own = min(height, len(roots) - top)
        cells[:] = 0
        for row in range(own):
            root, line = roots[top + row], np.uint64(row * lanes)
            for moved in shifted:
                strips[moved // lanes, row, moved % lanes] = -origin[moved] * root
            for at in range(np.uint64(indptr[top + row]), np.uint64(indptr[top + row + 1])):
                column = indices[at]
                cells[offsets[column] + line] = (data[at] - origin[places[column]]) * root
        end = np.uint64(0)
        for place in range(width):
            down = strips[place // lanes, :, place % lanes]
            for row in range(own):
                values[end], rows[end] = down[row], row
                end += np.uint64(down[row] != 0)
            starts[place + 1] = end
        for strip in range(count):
            dense, sums = strips[strip], out[strip]
            for place in range(strip * lanes, width):
                entries = values, rows, starts[place], starts[place + 1]
                _strip(entries, dense, sums, (place, 0), 4, False)


@compiled()
def _mirror(lower: Array, places: Array, out: Array) -> None:
    """Fill `out` with the symmetric matrix of this triangle, with the columns back in order."""
    count, width, lanes = lower.shape
    band, columns = np.empty((lanes, count * lanes + 1), lower.dtype), np.argsort(places)
    for strip in range(count):
        top = strip * lanes
        for place in range(top, width):
            for lane in range(lanes):
                band[lane, place] = lower[strip, place, lane]
        for lane in range(min(lanes, width - top)):
            line, target = band[lane], out[columns[top + lane]]
            for left in range(strip + 1):
                for at in range(lanes if left < strip else lane):
                    line[left * lanes + at] = lower[left, top + lane, at]
            for column in range(width):
                target[column] = line[np.uint64(places[column])]
