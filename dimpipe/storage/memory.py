"""A dense or CSR matrix that is already in memory."""

from functools import partial

import numpy as np

from dimpipe.arrays.core import Matrix, Workspace, row_range
from dimpipe.storage.source import Loader, Source, Tile, check_matrix


class MemorySource(Source):
    read_rate = 2e10
    in_memory = True

    def __init__(self, values: Matrix, name: str = "X", *, owned: bool = False) -> None:
        """`owned` values were loaded or computed by dimpipe, and count against the budget."""
        self.values, self.name, self.dtype = values, name, values.dtype
        self.shape = check_matrix(name, values.shape, values.dtype)
        if not isinstance(values, np.ndarray):
            self.density = values.nnz / (self.shape[0] * self.shape[1])
        if owned:
            self.resident_bytes = self.nbytes

    def read(self, tile: Tile, workspace: Workspace) -> Matrix:
        rows = row_range(self.values, tile.rows.start, tile.rows.stop)
        return rows if tile.shape[1] == self.shape[1] else rows[:, tile.columns]

    def loader(self, tile: Tile) -> Loader:
        if self.density is not None and tile.shape[1] < self.shape[1]:
            return super().loader(tile)  # cutting out sparse columns copies, so it waits its turn
        # A view, so that a worker is sent its tile and not the whole matrix.
        return partial(as_loaded, self.read(tile, Workspace()))

    def tile_bytes(self, rows: int, columns: int) -> int:
        return 0


def as_loaded(values: Matrix, workspace: Workspace) -> Matrix:
    """The loader of values that are already here."""
    return values
