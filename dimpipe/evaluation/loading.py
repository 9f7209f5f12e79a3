"""Small stored rows, decoded once for the many passes of an evaluation."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.dataset import Dataset
from dimpipe.engine.executor import capacity
from dimpipe.engine.graph import map_tiles
from dimpipe.storage.dask_source import DaskSource
from dimpipe.storage.source import MemorySource, Source, Tile
from dimpipe.units import MB

STORED_BYTES = 256 * MB
"""With more stored rows, passes outweigh all else, spread well, and are resumed one by one."""

# Less than this is read as quickly each time.
_BAND_BYTES = 4 * MB


def loaded(data: Dataset, room: int) -> Dataset:
    """The same dataset, with its source in memory if that is worth it and takes under `room`."""
    source, (height, width), threads = data.source, data.source.shape, capacity().threads
    if isinstance(source, MemorySource | DaskSource) or source.density is not None:
        return data
    length = (
        max(_BAND_BYTES * height // source.nbytes // source.chunk_shape[0], 1)
        * source.chunk_shape[0]
    )
    needed = source.nbytes + threads * source.tile_bytes(min(length, height), width)
    if capacity().cluster or needed > room or not _BAND_BYTES < source.nbytes <= STORED_BYTES:
        return data
    values = np.empty(source.shape, source.dtype)
    tiles = [
        Tile(slice(*rows), slice(0, width)) for rows in pairwise(source.cuts(0, height, length))
    ]
    map_tiles(source, tiles, partial(_fill, values), threads, "loading rows")
    return replace(data, source=_Loaded(values, source))


def _fill(values: Array, tile: Tile, read: Array) -> None:
    values[tile.rows] = read


class _Loaded(MemorySource):
    def __init__(self, values: Array, stored: Source) -> None:
        super().__init__(values, stored.name, owned=True)
        self.resident_bytes += stored.resident_bytes
        self._stored = stored

    def describe_row(self, row: int) -> str:
        return self._stored.describe_row(row)
