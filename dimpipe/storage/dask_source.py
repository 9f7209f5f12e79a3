"""A Dask array, whose blocks a pass takes from the array's own graph."""

from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import scipy.sparse

from dimpipe.arrays.core import Matrix, Workspace, overlapping
from dimpipe.errors import DataError
from dimpipe.storage.source import Loader, Source, Tile, check_matrix

# Blocks that Dask has ready or in the making, for each one being worked on.
_BLOCKS_IN_FLIGHT = 4
# Nothing says how full sparse blocks are until they are computed.
_ASSUMED_DENSITY = 0.1


class DaskSource(Source):
    def __init__(self, array: Any, name: str = "X") -> None:
        if np.isnan(array.shape).any():
            raise DataError(f"{name}: its size is unknown. Call compute_chunk_sizes() on it first.")
        self.array, self.name, self.dtype = array, name, array.dtype
        self.shape = check_matrix(name, array.shape, array.dtype)
        self.chunk_shape = array.chunksize
        self._edges = [list(accumulate(sizes, initial=0)) for sizes in array.chunks]
        if scipy.sparse.issparse(array._meta):
            self.density = _ASSUMED_DENSITY

    def read(self, tile: Tile, workspace: Workspace) -> Matrix:
        return self.array[tile.rows, tile.columns].compute()

    def tile_bytes(self, rows: int, columns: int) -> int:
        return round(_BLOCKS_IN_FLIGHT * super().tile_bytes(rows, columns) * (self.density or 1))

    def blocks_under(self, tile: Tile) -> tuple[list[list[Any]], Tile, tuple[int, ...]]:
        """The keys of the blocks that a tile touches, the tile within them, and their shape."""
        spans, inner, shape = [], [], []
        for edges, part in zip(self._edges, (tile.rows, tile.columns), strict=True):
            spans.append(span := overlapping(edges, part))
            top = edges[span.start]
            shape.append(edges[span.stop] - top)
            inner.append(slice(part.start - top, part.stop - top))
        keys = [[(self.array.name, i, j) for j in spans[1]] for i in spans[0]]
        return keys, Tile(*inner), tuple(shape)


def loader_of_blocks(blocks: list[list[Matrix]], inner: Tile, shape: tuple[int, ...]) -> Loader:
    """The loader of a tile, from the computed Dask blocks under it."""
    return partial(_assemble, blocks, inner, shape)


def _assemble(
    blocks: list[list[Matrix]], inner: Tile, shape: tuple[int, ...], workspace: Workspace
) -> Matrix:
    if scipy.sparse.issparse(blocks[0][0]):
        joined = scipy.sparse.csr_array(scipy.sparse.block_array(blocks, format="csr"))
        joined.sum_duplicates()
    else:
        filled = [[unmasked(block) for block in band] for band in blocks]
        joined = filled[0][0] if len(blocks) == len(blocks[0]) == 1 else np.block(filled)
    if joined.shape != shape:
        raise DataError(
            f"X: this Dask array declares blocks of shape {shape}, but they came out as "
            f"{joined.shape}. Give map_blocks the right chunks."
        )
    return joined[inner.rows, inner.columns]


def unmasked(values: Any) -> Any:
    """A plain array, with NaN for any masked cells."""
    if np.ma.is_masked(values):
        return values.astype(np.result_type(values.dtype, np.float32)).filled(np.nan)
    return np.asarray(values)
