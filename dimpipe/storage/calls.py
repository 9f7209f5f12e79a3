"""Genotype calls. They are kept in a byte each, and become floats only in the tile being read."""

from functools import partial

import numpy as np

from dimpipe.arrays.core import FLOAT32, Array, Workspace
from dimpipe.storage.source import Loader, Source, Tile, Wrapped

NO_CALL = -1
CALLS_ATTRIBUTE = "dimpipe_calls"
"""Marks a stored array of such counts."""
# Columns, few enough to stay in cache.
_TRANSPOSED_AT_ONCE = 256


class Calls(Wrapped):
    """Allele counts as float32 with NaN, from an int8 source with `NO_CALL`."""

    def __init__(self, counts: Source, direct: Source | None = None) -> None:
        """`direct` gives the same floats, from a file that is as quick to read as any cache."""
        super().__init__(counts)
        self.dtype, self.in_memory, self.direct = FLOAT32, counts.in_memory, direct
        self.read_rate = FLOAT32.itemsize * counts.read_rate

    def loader(self, tile: Tile) -> Loader:
        if self.direct is not None:
            return self.direct.loader(tile)
        return partial(_widened, self.inner.loader(tile), tile.shape[1] == self.shape[1])

    def filled(self, columns: Array, fill: Array) -> Source | None:
        return None if self.direct is None or self.remote else self.direct.filled(columns, fill)

    def tile_bytes(self, rows: int, columns: int) -> int:
        if self.direct is not None:
            return self.direct.tile_bytes(rows, columns)
        floats_copy_and_mask = rows * columns * (FLOAT32.itemsize + 2)
        return self.inner.tile_bytes(rows, columns) + floats_copy_and_mask


def _widened(loader: Loader, whole_rows: bool, workspace: Workspace) -> Array:
    """Files keep a variant's calls together, but a block of a few long rows is slow that way."""
    counts = loader(workspace)
    if whole_rows and not counts.flags.c_contiguous:
        by_variant, counts = counts, workspace.array("rows of calls", counts.shape, counts.dtype)
        for start in range(0, counts.shape[1], _TRANSPOSED_AT_ONCE):
            band = slice(start, start + _TRANSPOSED_AT_ONCE)
            counts[:, band] = by_variant[:, band]
    values = workspace.like("calls", counts, FLOAT32)
    values[...] = counts
    np.copyto(values, np.nan, where=counts == NO_CALL)
    return values


def narrow_form(source: Source) -> Source:
    """What a cache or a scratch copy of this source should hold."""
    return source.inner if isinstance(source, Calls) else source


def in_place_of(source: Source, copy: Source) -> Source:
    """A source with the values of `source`, which reads them from a copy of its `narrow_form`."""
    return Calls(copy) if isinstance(source, Calls) else copy


def flipped(source: Source, columns: Array, ploidy: int) -> Source:
    """The source with the other allele counted in the columns of this mask."""
    if not isinstance(source, Calls):
        return _Flipped(source, columns, ploidy)
    direct = source.direct and _Flipped(source.direct, columns, ploidy)
    return Calls(_Flipped(source.inner, columns, ploidy), direct)


class _Flipped(Wrapped):
    def __init__(self, inner: Source, columns: Array, ploidy: int) -> None:
        super().__init__(inner)
        self.columns, self.ploidy = columns, ploidy

    def loader(self, tile: Tile) -> Loader:
        return partial(_flip, self.inner.loader(tile), self.columns[tile.columns], self.ploidy)

    def tile_bytes(self, rows: int, columns: int) -> int:
        copy_and_masks = rows * columns * (self.dtype.itemsize + 2)
        return self.inner.tile_bytes(rows, columns) + copy_and_masks


def _flip(loader: Loader, columns: Array, ploidy: int, workspace: Workspace) -> Array:
    counts = loader(workspace)
    values = workspace.like("flipped", counts, counts.dtype)
    values[...] = counts
    return np.subtract(ploidy, values, out=values, where=(values >= 0) & columns)
