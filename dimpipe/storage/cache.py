"""Keeps tiles of a source decoded in memory, for a method that will read them many times."""

from bisect import bisect_left, bisect_right
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, Matrix, Workspace
from dimpipe.storage.scratch import ScratchFile
from dimpipe.storage.source import Axis, Source, Tile, Wrapped
from dimpipe.storage.stored import RawArray, Region, Stored, few_long_columns
from dimpipe.units import MB


class TileCache(Wrapped):
    """Keeps the first tiles that fit. Passes go round in order, so evicting would gain nothing."""

    def __init__(self, source: Source, capacity: int) -> None:
        super().__init__(source)
        self.resident_bytes = capacity
        self._tiles: dict[tuple[int, ...], Matrix] = {}
        self._room, self._lock = capacity, Lock()

    def __reduce__(self) -> tuple[type, tuple[Source, int]]:
        """A lazy result may be computed on a cluster later; its workers keep nothing."""
        return type(self), (self.inner, 0)

    def read(self, tile: Tile, workspace: Workspace) -> Matrix:
        key = tile.rows.start, tile.rows.stop, tile.columns.start, tile.columns.stop
        if key in self._tiles:
            return self._tiles[key]
        values = self.inner.read(tile, workspace)
        dense = isinstance(values, np.ndarray)
        parts = [values] if dense else [values.data, values.indices, values.indptr]
        with self._lock:
            size = sum(part.nbytes for part in parts)
            if size > self._room:
                return values
            self._room -= size
        self._tiles[key] = values if dense and workspace.give_up(values) else values.copy()
        return values


_BAND_BYTES = 4 * MB


class LoadedSource(Wrapped):
    def __init__(self, source: Source, axis: Axis) -> None:
        """The chunks of `source` span it along `axis`; it is decoded in bands across that."""
        super().__init__(source)
        self._axis = axis
        self.chunk_shape, self.resident_bytes = (1, 1), source.resident_bytes + source.nbytes
        across, chunk = source.shape[1 - axis], source.chunk_shape[1 - axis]
        width = max(_BAND_BYTES * across // source.nbytes // chunk, 1) * chunk
        whole = slice(0, source.shape[axis])
        spans = (slice(start, min(start + width, across)) for start in range(0, across, width))
        tiles = [Tile(whole, span) if axis is Axis.ROWS else Tile(span, whole) for span in spans]
        self._bands = [(tile, Lock()) for tile in tiles]
        self._missing = set(range(len(tiles)))
        by_column = few_long_columns(source.shape, source.chunk_shape, self.dtype)
        self._values = np.empty(self.shape, self.dtype, order="F" if by_column else "C")

    def __reduce__(self) -> tuple[type, tuple[Source, Axis]]:
        return type(self), (self.inner, self._axis)

    def read(self, tile: Tile, workspace: Workspace) -> Array:
        # First the bands that no other thread has in hand, and then wait for the rest.
        for waiting in (False, True) if self._missing else ():
            for number, (band, lock) in enumerate(self._bands):
                if number in self._missing and lock.acquire(blocking=waiting):
                    try:
                        self._decode(number, band, workspace)
                    finally:
                        lock.release()
        return self._values[tile.rows, tile.columns]

    def _decode(self, number: int, band: Tile, workspace: Workspace) -> None:
        if number in self._missing:
            self._values[band.rows, band.columns] = self.inner.read(band, workspace)
            self._missing.discard(number)

    def tile_bytes(self, rows: int, columns: int) -> int:
        return self.inner.tile_bytes(*self._bands[0][0].shape) if self._missing else 0

    def cuts(self, start: int, stop: int, length: int) -> list[int]:
        return Source.cuts(self, start, stop, length)


# Values in another memory order are turned a little at a time.
_WRITTEN_AT_ONCE = 2**18


class ScratchCache(Stored):
    """Only whole rows are kept, and only in this process: a worker reads the original."""

    def __init__(self, inner: Stored, folder: Path | None) -> None:
        self.inner, self.shape, self.dtype = inner, inner.shape, inner.dtype
        self.chunks, self.read_rate = inner.chunks, inner.read_rate
        self.decoding_bytes, self.resident_bytes = inner.decoding_bytes, inner.resident_bytes
        self._file, self._lock = ScratchFile(folder), Lock()
        self._copy = RawArray(self._file.path, 0, self.shape, self.dtype)
        self._edges: list[int] = []
        """Where each stretch of kept rows starts and stops, in order."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _itself, (self.inner,)

    def read(self, region: Region, workspace: Workspace) -> Array:
        start, stop = region[0].start, region[0].stop
        with self._lock:
            at = bisect_right(self._edges, start)
            kept = at % 2 and stop <= self._edges[at]
        if kept and self._file.path.exists():  # a job takes its scratch folder with it
            return self._copy.read(region, workspace)
        values = self.inner.read(region, workspace)
        if values.size and values.shape[1:] == self.shape[1:]:
            with suppress(OSError):  # a full disk costs only time
                self._keep(start, stop, values)
        return values

    def _keep(self, start: int, stop: int, values: Array) -> None:
        height = max(_WRITTEN_AT_ONCE // values[0].nbytes, 1)
        with self._file.path.open("r+b") as file:
            file.seek(start * values[0].nbytes)
            for top in range(0, len(values), height):
                file.write(np.ascontiguousarray(values[top : top + height]).data)
        with self._lock:
            first, last = bisect_left(self._edges, start), bisect_right(self._edges, stop)
            self._edges[first:last] = [start] * (first % 2 == 0) + [stop] * (last % 2 == 0)


def _itself(inner: Stored) -> Stored:
    return inner
