"""A source that can only be read whole, decoded once by all the threads that want part of it."""

from threading import Lock

import numpy as np

from dimpipe.arrays.core import Array, Workspace
from dimpipe.storage.regions import few_long_columns
from dimpipe.storage.source import Axis, Source, Tile, Wrapped
from dimpipe.units import MB

_BAND_BYTES = 4 * MB


class PooledSource(Wrapped):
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
