"""Keeps tiles of a source decoded in memory, for a method that will read them many times."""

from threading import Lock

import numpy as np

from dimpipe.arrays.core import Matrix, Workspace
from dimpipe.storage.source import Source, Tile, Wrapped


class CachingSource(Wrapped):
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
