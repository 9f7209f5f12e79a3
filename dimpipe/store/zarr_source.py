"""Checked reads of Zarr arrays: version 2 or 3, sharded or not."""

from itertools import product
from typing import Any

import numpy as np
import zarr

from dimpipe.errors import DataError
from dimpipe.numerics.arrays import Array, Workspace
from dimpipe.store.census import check_chunks, missing_chunk
from dimpipe.store.chunks import Chunks
from dimpipe.store.places import Place, zarr_store
from dimpipe.store.source import Source, Tile, check_matrix


def open_zarr(path: Place) -> zarr.Array[Any] | zarr.Group:
    try:
        return zarr.open(zarr_store(path, read_only=True), mode="r")
    except (ValueError, TypeError, KeyError, FileNotFoundError) as error:
        raise DataError(
            f"{path}: its Zarr metadata is missing or cannot be read ({error}). Restore it or "
            "write the store again."
        ) from None


class ZarrSource(Source):
    def __init__(self, array: zarr.Array[Any], name: str) -> None:
        self.name, self.dtype = name, array.dtype.newbyteorder("=")
        self.shape = check_matrix(name, array.shape, array.dtype)
        self.chunks = Chunks(array, name)
        self.grain = self.chunks.shape[0], self.chunks.shape[1]

    def read(self, tile: Tile, workspace: Workspace) -> Array:
        values = workspace.array("tile", tile.shape, self.dtype)
        read_region(self.chunks, (tile.rows, tile.columns), values, workspace)
        return values

    def tile_bytes(self, rows: int, columns: int) -> int:
        return super().tile_bytes(rows, columns) + self.chunks.decoding_bytes


def read_region(
    chunks: Chunks, region: tuple[slice, ...], out: Array, workspace: Workspace
) -> None:
    """Fill `out` with a region of the array, decoding each chunk under it once."""
    spans = [overlaps(part, size) for part, size in zip(region, chunks.shape, strict=True)]
    for overlap in product(*spans):
        position, in_chunk, in_region = zip(*overlap, strict=True)
        target = out[in_region]
        values = chunks.read(position, workspace, target)
        if values is None:
            if chunks.complete:
                raise missing_chunk(chunks, position)
            target[...] = chunks.array.fill_value or 0
        elif values is not target:
            target[...] = values[in_chunk]


def read_whole(array: zarr.Array[Any], name: str) -> Array:
    """A small array of any type and shape, checked as a source is."""
    if array.size == 0:
        return np.empty(array.shape, array.dtype)
    chunks = Chunks(array, name)
    values = np.empty(array.shape, array.dtype)
    if array.ndim:
        check_chunks(chunks, accept_absent_rows=True)
        read_region(chunks, tuple(slice(0, size) for size in array.shape), values, Workspace())
        return values
    if chunks.complete and not array.nchunks_initialized:
        raise missing_chunk(chunks, ())
    values[...] = chunks.read((), Workspace(), None)
    return values


def overlaps(part: slice, size: int) -> list[tuple[int, slice, slice]]:
    """For each chunk along one axis: its number, and the overlap's place in it and in `part`."""
    found = []
    for number in range(part.start // size, -(-part.stop // size)):
        edge = number * size
        start, stop = max(part.start, edge), min(part.stop, edge + size)
        in_part = slice(start - part.start, stop - part.start)
        found.append((number, slice(start - edge, stop - edge), in_part))
    return found
