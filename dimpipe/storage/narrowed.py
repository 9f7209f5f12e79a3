"""Reads only the chunks that hold some chosen columns."""

import numpy as np

from dimpipe.arrays.core import Array, Workspace
from dimpipe.storage.cache import CachingSource
from dimpipe.storage.dask_source import DaskSource
from dimpipe.storage.source import Source, Tile, Wrapped


def narrowed(source: Source, columns: Array | None) -> Source:
    """For a pass that looks at these columns alone. The others may then hold anything."""
    height, width = source.chunk_shape
    if columns is None or height == 1 or source.density is not None:
        return source
    starts = np.unique(columns // width) * width
    if isinstance(source, DaskSource | CachingSource) or 4 * len(starts) * width > source.shape[1]:
        return source
    return _Narrowed(source, starts.tolist())


class _Narrowed(Wrapped):
    def __init__(self, inner: Source, starts: list[int]) -> None:
        super().__init__(inner)
        self.starts = starts

    def read(self, tile: Tile, workspace: Workspace) -> Array:
        # Column by column, so that the memory of those not read is never touched.
        values = workspace.array("narrowed", tile.shape[::-1], self.dtype).T
        first, last = tile.columns.start, tile.columns.stop
        for start in self.starts:
            low, high = max(start, first), min(start + self.chunk_shape[1], last)
            if low < high:
                band = Tile(tile.rows, slice(low, high))
                values[:, low - first : high - first] = self.inner.read(band, workspace)
        return values
