"""Sources that keep what they read from another. `engine.persist` decides when to use each.

All fill as they are read, so they cost no pass of their own. None sends what it holds to a worker.
"""

from bisect import bisect_left, bisect_right
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, Matrix, Workspace, overlapping
from dimpipe.arrays.points import matrix_bytes
from dimpipe.storage.scratch import ScratchFile
from dimpipe.storage.source import Axis, MemorySource, Source, Tile, Wrapped
from dimpipe.storage.stored import RawArray, Region, Stored, WrappedArray, is_narrow
from dimpipe.units import MB

_BAND_BYTES = 4 * MB
# Values that are not in C order are copied before they are written, this many bytes at a time.
_WRITE_BYTES = 2**18


class LoadedSource(Wrapped):
    """A dense source, decoded once into one array. Any tile is then a view of that.

    It is decoded in bands of whole chunks. Threads that need the same bands divide them up.
    """

    in_memory = True

    def __init__(self, source: Source, axis: Axis) -> None:
        """Bands follow `axis`, unless each chunk spans the source that way."""
        super().__init__(source)
        self.chunk_shape, self.read_rate = (1, 1), MemorySource.read_rate
        self.resident_bytes += source.nbytes
        self._axis = axis.other if source.spans(axis) else axis
        extent, chunk = source.shape[self._axis], source.chunk_shape[self._axis]
        length = min(max(_BAND_BYTES * extent // source.nbytes // chunk, 1) * chunk, extent)
        if self._axis is Axis.ROWS:
            self._edges = source.cuts(0, extent, length)
        else:
            self._edges = [*range(0, extent, length), extent]
        self._reading_bytes = source.tile_bytes(*self._band(0, length).shape)
        self._unread = {band: Lock() for band in range(len(self._edges) - 1)}
        self._values: Any = None
        self._allocating = Lock()

    def __reduce__(self) -> tuple[type, tuple[Source, Axis]]:
        return type(self), (self.inner, self._axis)

    def read(self, tile: Tile, workspace: Workspace) -> Array:
        bands = overlapping(self._edges, (tile.rows, tile.columns)[self._axis])
        # First decode the bands that no other thread is decoding, and then wait for the rest.
        for blocking in (False, True) if self._unread else ():
            for band in bands:
                if (lock := self._unread.get(band)) and lock.acquire(blocking):
                    try:
                        self._decode(band, workspace)
                    finally:
                        lock.release()
        return self._values[tile.rows, tile.columns]

    def _decode(self, band: int, workspace: Workspace) -> None:
        if band not in self._unread:
            return
        tile = self._band(*self._edges[band : band + 2])
        values = self.inner.read(tile, workspace)
        with self._allocating:
            if self._values is None:  # in the source's memory order, so that copying is quick
                narrow = is_narrow(self.inner.chunk_shape, self.shape, self.dtype)
                self._values = np.empty_like(values, order="F" if narrow else "K", shape=self.shape)
        self._values[tile.rows, tile.columns] = values
        del self._unread[band]

    def _band(self, start: int, stop: int) -> Tile:
        if self._axis is Axis.ROWS:
            return Tile(slice(start, stop), slice(0, self.shape[1]))
        return Tile(slice(0, self.shape[0]), slice(start, stop))

    def tile_bytes(self, rows: int, columns: int) -> int:
        return self._reading_bytes

    def cuts(self, start: int, stop: int, length: int) -> list[int]:
        return Source.cuts(self, start, stop, length)


class TileCache(Wrapped):
    """The first tiles that fit in `capacity` bytes, for passes that all read the same tiles.

    Passes read in order, so a cache that evicted would never be hit.
    """

    def __init__(self, source: Source, capacity: int) -> None:
        super().__init__(source)
        self.resident_bytes += capacity
        self._tiles: dict[tuple[int, ...], Matrix] = {}
        self._room, self._lock = capacity, Lock()

    def __reduce__(self) -> tuple[type, tuple[Source, int]]:
        return type(self), (self.inner, 0)

    def read(self, tile: Tile, workspace: Workspace) -> Matrix:
        key = tile.rows.start, tile.rows.stop, tile.columns.start, tile.columns.stop
        if key in self._tiles:
            return self._tiles[key]
        values = self.inner.read(tile, workspace)
        with self._lock:
            if matrix_bytes(values) > self._room:
                return values
            self._room -= matrix_bytes(values)
        taken = isinstance(values, np.ndarray) and workspace.give_up(values)
        self._tiles[key] = values if taken else values.copy()
        return values


class ScratchCache(WrappedArray):
    """An array that is slow to decompress. Whole rows, once read, come from a raw scratch file."""

    def __init__(self, inner: Stored, folder: Path | None) -> None:
        super().__init__(inner)
        self._file, self._lock = ScratchFile(folder), Lock()
        self._copy = RawArray(self._file.path, 0, self.shape, self.dtype)
        self._edges: list[int] = []
        """Start, stop, start, stop and so on, of the ranges of rows that are in the file."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _itself, (self.inner,)

    def read(self, region: Region, workspace: Workspace) -> Array:
        start, stop = region[0].start, region[0].stop
        with self._lock:
            edge = bisect_right(self._edges, start)
            in_file = edge % 2 == 1 and stop <= self._edges[edge]
        if in_file and self._file.path.exists():  # a job removes its scratch folder when it ends
            return self._copy.read(region, workspace)
        values = self.inner.read(region, workspace)
        if values.size and values.shape[1:] == self.shape[1:]:
            with suppress(OSError):  # a full disk costs only time
                self._write(start, stop, values)
        return values

    def _write(self, start: int, stop: int, values: Array) -> None:
        height = max(_WRITE_BYTES // values[0].nbytes, 1)
        with self._file.path.open("r+b") as file:
            file.seek(start * values[0].nbytes)
            for top in range(0, len(values), height):
                file.write(np.ascontiguousarray(values[top : top + height]).data)
        with self._lock:
            first, last = bisect_left(self._edges, start), bisect_right(self._edges, stop)
            # An end at an odd index lies inside a range that is there already, and joins it.
            ends = [row for row, index in ((start, first), (stop, last)) if index % 2 == 0]
            self._edges[first:last] = ends


def _itself(inner: Stored) -> Stored:
    return inner
