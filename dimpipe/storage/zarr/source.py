"""Checked reads of Zarr arrays: version 2 or 3, sharded or not."""

from typing import Any

import numpy as np
import zarr

from dimpipe.arrays.core import Array, Workspace
from dimpipe.storage.csr import CsrSource
from dimpipe.storage.flat import Flat
from dimpipe.storage.source import Source, check_matrix
from dimpipe.storage.stored import INFLATING_RATE, Region, Stored, buffer_for, chunks_under
from dimpipe.storage.zarr.chunks import Chunks, Indexes
from dimpipe.storage.zarr.missing_chunks import check_chunks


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
        self.chunks = values.files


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
    for position, in_chunk, in_region in chunks_under(region, chunks.shape):
        target = out[in_region]
        values = chunks.read(position, workspace, target, indexes)
        if values is None:
            if chunks.complete:
                raise chunks.missing(position)
            target[...] = chunks.fill_value
        elif values is not target:
            target[...] = values[in_chunk]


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
