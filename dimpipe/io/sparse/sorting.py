"""Sorts a sparse matrix into rows, out of core: runs of entries first, then bands of all runs."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from typing import TypeVar

import numpy as np
import scipy.sparse

from dimpipe.arrays.core import Array, DType, Matrix, Workspace
from dimpipe.io.prefetch import prefetch_map, threads_for
from dimpipe.io.request import check_memory
from dimpipe.io.sparse.source import CsrSource, damaged
from dimpipe.storage.scratch import Room, Spool
from dimpipe.storage.source import Tile, check_matrix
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
        band = source.read(Tile(rows, slice(0, source.shape[1])), Workspace())
        return band.indices, _row_numbers(band, rows.start), band.data

    bands = _even_bands(source.indptr)
    return from_triplets(source.name, source.shape[::-1], source.dtype, triplets, bands, room)


def from_triplets(
    name: str,
    shape: tuple[int, int],
    dtype: DType,
    read: Callable[[Part], Triplets],
    parts: Iterable[Part],
    room: Room,
) -> CsrSource:
    """`read` is called for each part, on any thread."""
    check_matrix(name, shape, dtype)
    threads, index = threads_for(_part_bytes(shape)), np.int32 if max(shape) < 2**31 else np.int64
    spools = [Spool(room, index), Spool(room, index), Spool(room, dtype)]
    indptr, edges, last, in_order = np.zeros(shape[0] + 1, np.int64), [0], (-1, -1), True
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

    bands = _even_bands(indptr)
    tops = [0, *(band.stop for band in bands)]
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
    for places, size in zip((rows, columns), shape, strict=True):
        if len(places) and not 0 <= places.min() <= places.max() < size:
            raise damaged(name, f"an index lies outside 0 to {size - 1:,}")
    run = scipy.sparse.coo_array((values, (rows, columns)), shape).tocsr()
    return run, _row_numbers(run, 0)


def _merged(runs: list[Stored], cuts: list[Array], width: int, band: tuple[int, slice]) -> Matrix:
    number, span = band
    rows, columns, values = (
        np.concatenate([part.span(cut[number], cut[number + 1]) for cut in cuts]) for part in runs
    )
    shape = span.stop - span.start, width
    return scipy.sparse.csr_array((values, (rows - span.start, columns)), shape)


def _row_numbers(band: Matrix, first: int) -> Array:
    """Of each entry."""
    stop = first + band.shape[0]
    return np.arange(first, stop, dtype="i4" if stop < 2**31 else "i8").repeat(np.diff(band.indptr))


def _even_bands(indptr: Array) -> list[slice]:
    cuts = np.searchsorted(indptr, np.arange(ENTRIES_AT_ONCE, indptr[-1], ENTRIES_AT_ONCE))
    return [slice(*edges) for edges in pairwise(np.unique([0, *cuts, len(indptr) - 1]).tolist())]
