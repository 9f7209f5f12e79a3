"""Checked reads of Zarr arrays: version 2 or 3, sharded or not."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import zarr

from dimpipe.arrays.core import Array, Workspace
from dimpipe.storage.csr import CsrSource
from dimpipe.storage.flat import Flat
from dimpipe.storage.labels import as_text
from dimpipe.storage.ranges import WINDOW_BYTES
from dimpipe.storage.source import Source, check_matrix
from dimpipe.storage.stored import INFLATING_RATE, Region, Stored, buffer_for, chunks_under
from dimpipe.storage.zarr.chunks import Chunks, Indexes
from dimpipe.storage.zarr.missing_chunks import check_chunks

_MOST_FETCHED_AT_ONCE = 32


class ZarrArray(Stored):
    def __init__(self, array: zarr.Array[Any], name: str) -> None:
        self.files = Chunks(array, name)
        self.shape, self.chunks = array.shape, self.files.shape
        self.dtype = array.dtype.newbyteorder("=")
        self.decoding_bytes = self.files.decoding_bytes
        if self.files.encoding and self.files.encoding.slow:
            self.read_rate = INFLATING_RATE

    def read(self, region: Region, workspace: Workspace) -> Array:
        column_major = bool(self.files.encoding and self.files.encoding.column_major)
        values = buffer_for(region, self.chunks, self.dtype, workspace, column_major)
        if values.size:
            read_region(self.files, region, values, workspace)
        return values


class ZarrSource(Flat):
    def __init__(self, array: zarr.Array[Any], name: str) -> None:
        check_matrix(name, array.shape, array.dtype)
        values = ZarrArray(array, name)
        super().__init__(values, name)
        self.chunks, self.remote = values.files, values.files.remote


def rows_source(node: Any, name: str) -> Source:
    """The rows that dimpipe has written: an array, or a group of CSR's three."""
    if isinstance(node, zarr.Array):
        return ZarrSource(node, name)
    data, indices, indptr = (
        ZarrArray(node[part], f"{name}/{part}") for part in ("data", "indices", "indptr")
    )
    return CsrSource(name, tuple(node.attrs["shape"]), data, indices, indptr.whole())


def read_region(chunks: Chunks, region: Region, out: Array, workspace: Workspace) -> None:
    """Fill `out` with a region of the array, decoding each chunk under it once."""
    indexes: Indexes = {}
    for (position, in_chunk, in_region), fetched in _with_fetched(chunks, region, out.nbytes):
        target = out[in_region]
        if fetched:
            values = chunks.decode(position, fetched.pop(position), workspace, target)
        else:
            values = chunks.read(position, workspace, target, indexes)
        if values is None:
            if chunks.complete:
                raise chunks.missing(position)
            target[...] = chunks.fill_value
        elif values is not target:
            target[...] = values[in_chunk]


def _with_fetched(
    chunks: Chunks, region: Region, size: int
) -> Iterator[tuple[Any, dict[Any, Any]]]:
    """The chunks under a region. Remote ones are fetched ahead, about `size` bytes at a time."""
    overlaps = map(tuple, chunks_under(region, chunks.shape))
    if not (chunks.remote and chunks.encoding):
        yield from ((overlap, {}) for overlap in overlaps)
        return
    count = max(size, WINDOW_BYTES) // (math.prod(chunks.shape) * chunks.array.dtype.itemsize)
    while batch := list(islice(overlaps, min(max(count, 1), _MOST_FETCHED_AT_ONCE))):
        fetched = chunks.fetch([position for position, _, _ in batch])
        yield from ((overlap, fetched) for overlap in batch)


def read_span(chunks: Chunks, start: int, stop: int) -> Array:
    """Part of an array of any type, along its first axis. Texts come as `str`."""
    values = np.empty((stop - start, *chunks.array.shape[1:]), chunks.array.dtype)
    region = slice(start, stop), *(slice(0, size) for size in values.shape[1:])
    read_region(chunks, region, values, Workspace())
    return as_text(values) if values.dtype.kind == "T" else values


def read_whole(array: zarr.Array[Any], name: str) -> Array:
    """A small array of any type and shape, checked as a source is."""
    if array.size == 0:
        return np.empty(array.shape, array.dtype)
    chunks = Chunks(array, name)
    values = np.empty(array.shape, array.dtype)
    if array.ndim:
        check_chunks(chunks, accept_absent=True)
        read_region(chunks, tuple(slice(0, size) for size in array.shape), values, Workspace())
        return values
    if chunks.complete and not array.nchunks_initialized:
        raise chunks.missing(())
    stored = chunks.read((), Workspace(), None)
    values[...] = chunks.fill_value if stored is None else stored
    return values
