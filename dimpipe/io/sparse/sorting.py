"""Sorts the entries of a sparse matrix into rows, by an external merge sort.

Each part of the input is sorted into a run. Then each band of rows is merged from all the runs.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from typing import TypeVar

import numpy as np
import scipy.sparse

from dimpipe.arrays.core import Array, DType, Matrix
from dimpipe.io.prefetch import prefetch_map, threads_for
from dimpipe.io.request import check_memory
from dimpipe.storage.csr import CsrSource, damaged, even_bands
from dimpipe.storage.scratch import Room, Spool
from dimpipe.storage.source import check_matrix
from dimpipe.storage.stored import Stored

Part = TypeVar("Part")
Triplets = tuple[Array, Array, Array]
"""The rows, columns and values of some entries."""

ENTRIES_AT_ONCE = 2**20
_BYTES_PER_ENTRY, _BYTES_PER_LINE = 64, 32


def check_sorting_memory(name: str, shape: tuple[int, int], entries: int) -> None:
    check_memory(f"{name}: sorting its entries into rows", _part_bytes(shape, entries))


def _part_bytes(shape: tuple[int, int], entries: int = ENTRIES_AT_ONCE) -> int:
    return _BYTES_PER_ENTRY * min(entries, ENTRIES_AT_ONCE) + _BYTES_PER_LINE * max(shape)


def transposed(source: CsrSource, room: Room) -> CsrSource:
    def triplets(rows: slice) -> Triplets:
        band = source.read_rows(rows)
        return band.indices, _row_numbers(band, rows.start), band.data

    bands = even_bands(source.indptr, ENTRIES_AT_ONCE)
    return from_triplets(source.name, source.shape[::-1], source.dtype, triplets, bands, room)


def from_triplets(
    name: str,
    shape: tuple[int, int],
    dtype: DType,
    read: Callable[[Part], Triplets],
    parts: Iterable[Part],
    room: Room,
) -> CsrSource:
    """A CSR source of the entries that `read` returns for each part, on any thread."""
    check_matrix(name, shape, dtype)
    threads = threads_for(_part_bytes(shape))
    index = np.int32 if max(shape) < 2**31 else np.int64
    spools = [Spool(room, index), Spool(room, index), Spool(room, dtype)]
    indptr = np.zeros(shape[0] + 1, np.int64)
    edges = [0]  # between the runs
    in_order, last = True, (-1, -1)  # the row and column of the last entry so far
    for run, rows in prefetch_map(lambda part: _sorted(name, shape, *read(part)), parts, threads):
        if run.nnz:
            in_order = in_order and last < (rows[0], run.indices[0])
            last = rows[-1], run.indices[-1]
        indptr += run.indptr
        for spool, values in zip(spools, (rows, run.indices, run.data), strict=True):
            spool.append(values)
        edges.append(spools[0].length)
    runs = [spool.finish() for spool in spools]
    if in_order:
        return CsrSource(name, shape, runs[2], runs[1], indptr)

    bands = even_bands(indptr, ENTRIES_AT_ONCE)
    tops = [0, *(band.stop for band in bands)]
    # Where each band begins in each run.
    cuts = [
        start + np.searchsorted(runs[0].span(start, stop), tops) for start, stop in pairwise(edges)
    ]
    data, indices = Spool(room, dtype), Spool(room, index)
    merged = prefetch_map(partial(_merged, runs, cuts, shape[1]), enumerate(bands), threads)
    for span, band in zip(bands, merged, strict=True):
        indptr[span.start : span.stop + 1] = data.length + band.indptr.astype(np.int64)
        data.append(band.data)
        indices.append(band.indices)
    return CsrSource(name, shape, data.finish(), indices.finish(), indptr)


def _sorted(
    name: str, shape: tuple[int, int], rows: Array, columns: Array, values: Array
) -> tuple[Matrix, Array]:
    """Some entries as a CSR matrix, and the row of each."""
    for indices, size in zip((rows, columns), shape, strict=True):
        if len(indices) and not 0 <= indices.min() <= indices.max() < size:
            raise damaged(name, f"an index lies outside 0 to {size - 1:,}")
    run = scipy.sparse.coo_array((values, (rows, columns)), shape).tocsr()
    return run, _row_numbers(run, 0)


def _merged(runs: list[Stored], cuts: list[Array], width: int, band: tuple[int, slice]) -> Matrix:
    """One band of rows, gathered from all the runs."""
    number, span = band
    rows, columns, values = (
        np.concatenate([part.span(cut[number], cut[number + 1]) for cut in cuts]) for part in runs
    )
    shape = span.stop - span.start, width
    return scipy.sparse.csr_array((values, (rows - span.start, columns)), shape)


def _row_numbers(band: Matrix, first: int) -> Array:
    """The row of each entry, in a band that begins at row `first`."""
    stop = first + band.shape[0]
    return np.arange(first, stop, dtype="i4" if stop < 2**31 else "i8").repeat(np.diff(band.indptr))
