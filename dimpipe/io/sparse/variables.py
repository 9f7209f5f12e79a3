"""A sparse matrix that a container keeps as three arrays."""

from functools import partial
from typing import Any

from dimpipe.io.arrays.variable import Variable
from dimpipe.io.prefetch import prefetch_map, threads_for
from dimpipe.io.request import Request
from dimpipe.io.sparse import sorting
from dimpipe.storage.csr import CsrSource, damaged
from dimpipe.storage.scratch import Unparsed
from dimpipe.storage.source import Source
from dimpipe.storage.stored import Stored
from dimpipe.units import MB

# The memory for unpacking one array.
_UNPACKING_BYTES = 48 * MB


def compressed_variable(
    name: str, shape: Any, data: Variable, indices: Variable, indptr: Variable, *, by_rows: bool
) -> Variable:
    """A CSR matrix if `by_rows`; otherwise CSC, which is sorted into rows when it is opened."""
    shape = tuple(map(int, shape))
    opener = partial(open_compressed, name, shape, (data, indices, indptr), by_rows=by_rows)
    return Variable(shape, data.dtype, sparse=opener)


def coordinate_variable(
    name: str, shape: Any, data: Variable, rows: Variable, columns: Variable
) -> Variable:
    """A COO matrix, which is sorted into rows when it is opened."""
    shape = tuple(map(int, shape))
    return Variable(
        shape, data.dtype, sparse=partial(_open_coordinates, name, shape, (rows, columns, data))
    )


def open_compressed(
    name: str, shape: Any, parts: tuple[Variable, ...], request: Request, *, by_rows: bool
) -> Source:
    """The rows of the matrix whose `parts` are its data, indices and index pointers."""
    sorts = by_rows == request.options.transpose
    if meta := _meta(name, shape, parts[0], request, sorts):
        return meta
    data, indices, indptr = _opened(name, parts)
    if not sorts:
        data, indices = map(request.for_many_passes, (data, indices))
    source = CsrSource(name, shape if by_rows else shape[::-1], data, indices, indptr.whole())
    return sorting.transposed(source, request.room) if sorts else source


def _open_coordinates(
    name: str, shape: Any, parts: tuple[Variable, ...], request: Request
) -> Source:
    if meta := _meta(name, shape, parts[2], request, sorts=True):
        return meta
    rows, columns, data = _opened(name, parts)
    if not rows.shape == columns.shape == data.shape:
        raise damaged(name, "its arrays differ in length")
    if request.options.transpose:
        rows, columns, shape = columns, rows, shape[::-1]

    def triplets(start: int) -> sorting.Triplets:
        stop = min(start + sorting.ENTRIES_AT_ONCE, data.shape[0])
        return rows.span(start, stop), columns.span(start, stop), data.span(start, stop)

    starts = range(0, data.shape[0], sorting.ENTRIES_AT_ONCE)
    return sorting.from_triplets(name, shape, data.dtype, triplets, starts, request.room)


def _meta(name: str, shape: Any, data: Variable, request: Request, sorts: bool) -> Source | None:
    """Check the shape and the memory. If a plan should not read on, return a source for it."""
    if len(shape) != 2 or len(data.shape) != 1:
        raise damaged(name, f"its shape is {shape}")
    shape = shape[::-1] if request.options.transpose else shape
    if sorts:
        sorting.check_sorting_memory(name, shape, data.shape[0])
    if (sorts or data.packed) and request.skips(8 * data.shape[0]):
        return Unparsed(name, shape, data.dtype, data.shape[0] / max(shape[0] * shape[1], 1))
    return None


def _opened(name: str, parts: tuple[Variable, ...]) -> list[Stored]:
    """The arrays, opened on several threads if they must be unpacked."""

    def opened(part: Variable) -> Stored:
        if part.stored is None or len(part.shape) != 1:
            raise damaged(name, "one of its arrays is not a list of numbers")
        return part.stored()

    threads = threads_for(_UNPACKING_BYTES) if parts[0].packed else 1
    return list(prefetch_map(opened, parts, threads))
