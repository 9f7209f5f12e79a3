"""A sparse matrix that a container keeps as three arrays."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from dimpipe.readers.container import Entry
from dimpipe.readers.request import Request, admit
from dimpipe.store.csr import (
    ENTRIES_AT_ONCE,
    SORTING_BYTES,
    CsrSource,
    Triplets,
    damaged,
    from_triplets,
)
from dimpipe.store.source import Source
from dimpipe.store.spool import Unparsed
from dimpipe.store.stored import Stored


def compressed_entry(
    name: str, shape: Any, data: Entry, indices: Entry, indptr: Entry, *, by_rows: bool
) -> Entry:
    """CSR, or CSC, which is sorted into rows when it is opened."""
    shape = tuple(map(int, shape))
    opener = partial(_compressed, name, shape, (data, indices, indptr), by_rows)
    return Entry(shape, data.dtype, sparse=opener)


def coordinate_entry(name: str, shape: Any, data: Entry, rows: Entry, columns: Entry) -> Entry:
    shape = tuple(map(int, shape))
    return Entry(
        shape, data.dtype, sparse=partial(_coordinates, name, shape, (rows, columns, data))
    )


def _compressed(
    name: str, shape: Any, parts: tuple[Entry, ...], by_rows: bool, request: Request
) -> Source:
    sorts = by_rows == request.options.transpose
    if outline := _outline(name, shape, parts[0], request, sorts):
        return outline
    data, indices, indptr = (_opened(name, part) for part in parts)
    source = CsrSource(name, shape if by_rows else shape[::-1], data, indices, indptr.whole())
    return source.transposed(request.room) if sorts else source


def _coordinates(name: str, shape: Any, parts: tuple[Entry, ...], request: Request) -> Source:
    if outline := _outline(name, shape, parts[2], request, sorts=True):
        return outline
    rows, columns, data = (_opened(name, part) for part in parts)
    if not rows.shape == columns.shape == data.shape:
        raise damaged(name, "its arrays differ in length")
    if request.options.transpose:
        rows, columns, shape = columns, rows, shape[::-1]

    def triplets() -> Iterator[Triplets]:
        for start in range(0, data.shape[0], ENTRIES_AT_ONCE):
            stop = min(start + ENTRIES_AT_ONCE, data.shape[0])
            yield rows.span(start, stop), columns.span(start, stop), data.span(start, stop)

    return from_triplets(name, shape, data.dtype, triplets(), request.room)


def _outline(name: str, shape: Any, data: Entry, request: Request, sorts: bool) -> Source | None:
    if len(shape) != 2 or len(data.shape) != 1:
        raise damaged(name, f"its shape is {shape}")
    shape = shape[::-1] if request.options.transpose else shape
    if sorts:
        admit_sorting(name, shape, data.shape[0])
    if (sorts or data.costly) and request.skips(8 * data.shape[0]):
        return Unparsed(name, shape, data.dtype, data.shape[0] / max(shape[0] * shape[1], 1))
    return None


def admit_sorting(name: str, shape: tuple[int, int], entries: int) -> None:
    share = min(entries / ENTRIES_AT_ONCE, 1)
    admit(f"{name}: sorting its entries into rows", round(share * SORTING_BYTES) + 32 * max(shape))


def _opened(name: str, part: Entry) -> Stored:
    if part.stored is None or len(part.shape) != 1:
        raise damaged(name, "one of its arrays is not a list of numbers")
    return part.stored()
