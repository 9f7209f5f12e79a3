"""An array without the chunks that none of the chosen columns lie in."""

import math
from itertools import product

import numpy as np

from dimpipe.arrays.core import Array, Workspace
from dimpipe.storage.stored import Region, Stored, WrappedArray, extent


def cropped(values: Stored, columns: Array) -> tuple[Stored, Array]:
    """The least whole chunks along each axis that hold these flat columns, and their places."""
    kept, places = [], []
    indices = np.unravel_index(columns, values.shape[1:])
    for index, size, chunk in zip(indices, values.shape[1:], values.chunks[1:], strict=True):
        kept.append(np.flatnonzero(np.isin(np.arange(size) // chunk, index // chunk)))
        places.append(np.searchsorted(kept[-1], index))
    shape = tuple(map(len, kept))
    if shape == values.shape[1:]:
        return values, columns
    return _Cropped(values, kept), np.ravel_multi_index(places, shape)


class _Cropped(WrappedArray):
    def __init__(self, inner: Stored, kept: list[Array]) -> None:
        """`kept` has the indices that remain along each axis but the first."""
        super().__init__(inner)
        self.kept, self.shape = kept, (inner.shape[0], *map(len, kept))

    def read(self, region: Region, workspace: Workspace) -> Array:
        runs = [_runs(kept[part]) for kept, part in zip(self.kept, region[1:], strict=True)]
        if math.prod(map(len, runs)) == 1:
            return self.inner.read((region[0], *(one[0][0] for one in runs)), workspace)
        values = workspace.array("cropped", extent(region), self.dtype)
        for box in product(*runs):
            stored, placed = zip(*box, strict=True)
            values[:, *placed] = self.inner.read((region[0], *stored), workspace)
        return values


def _runs(indices: Array) -> list[tuple[slice, slice]]:
    """Each run of consecutive indices, and where it is among them."""
    starts = np.flatnonzero(np.diff(indices, prepend=-2) > 1).tolist()
    return [
        (slice(int(indices[start]), int(indices[stop - 1]) + 1), slice(start, stop))
        for start, stop in zip(starts, [*starts[1:], len(indices)], strict=True)
    ]
