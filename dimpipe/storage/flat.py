"""A stored array as a matrix: flattened, decoded, transposed, or read for a few columns only."""

import math
from dataclasses import dataclass

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, DType, Matrix, Workspace
from dimpipe.storage.cache import TileCache
from dimpipe.storage.dask_source import DaskSource
from dimpipe.storage.labels import LONGEST_EXACT
from dimpipe.storage.source import MemorySource, Source, Tile, Wrapped, check_matrix
from dimpipe.storage.stored import Loaded, Stored, cropped


def flat_source(values: Stored, name: str) -> Source:
    """A stored array as a source."""
    if isinstance(values, Loaded) and values.values.ndim == 2:
        return MemorySource(values.values, name, owned=True)
    return Flat(values, name)


class Flat(Source):
    """An array whose first axis is the rows. The other axes flatten into columns."""

    def __init__(self, values: Stored, name: str) -> None:
        self.values, self.name, self.dtype = values, name, values.dtype
        shape = values.shape
        flat = (shape[0], math.prod(shape[1:])) if len(shape) > 2 else shape
        self.shape = check_matrix(name, flat, values.dtype)
        self._slab = math.prod(shape[2:])
        self.chunk_shape = values.chunks[0], values.chunks[1] * self._slab
        self.read_rate, self.resident_bytes = values.read_rate, values.resident_bytes

    def read(self, tile: Tile, workspace: Workspace) -> Array:
        if len(self.values.shape) == 2:
            return self.values.read((tile.rows, tile.columns), workspace)
        first, last = tile.columns.start // self._slab, -(-tile.columns.stop // self._slab)
        rest = (slice(0, size) for size in self.values.shape[2:])
        values = self.values.read((tile.rows, slice(first, last), *rest), workspace)
        start = tile.columns.start - first * self._slab
        return values.reshape(len(values), -1)[:, start : start + tile.shape[1]]

    def tile_bytes(self, rows: int, columns: int) -> int:
        copies = 1 if len(self.values.shape) == 2 else 2  # flattening may copy
        return copies * super().tile_bytes(rows, columns) + self.values.decoding_bytes

    def cropped(self, columns: Array) -> tuple[Source, Array]:
        if len(self.values.shape) == 2:  # each pass leaves out its own, by `narrowed`
            return self, columns
        values, places = cropped(self.values, columns)
        return self if values is self.values else Flat(values, self.name), places


@dataclass(frozen=True)
class Coding:
    """CF packing: a value is `stored * scale + offset`, or NaN for a missing-value code."""

    missing: tuple[float, ...] = ()
    """Stored numbers that mean no value."""
    scale: float = 1.0
    offset: float = 0.0
    unsigned: bool = False
    """Whether signed integers hold the bits of unsigned ones."""
    valid: tuple[float, float] = (-math.inf, math.inf)
    """Stored numbers outside this range mean no value."""

    def dtype(self, stored: DType) -> DType:
        return stored if stored.kind == "f" else FLOAT64

    def decode(self, stored: Array, out: Array) -> Array:
        out[...] = stored.view(f"u{stored.itemsize}") if self.unsigned else stored
        with np.errstate(over="ignore"):
            # Compare in the values' own type, since 1e20 as a float32 is not 1e20.
            low, high, *codes = np.array([*self.valid, *self.missing]).astype(out.dtype)
        for beyond, limit in ((np.less, low), (np.greater, high)):
            if np.isfinite(limit):
                np.copyto(out, np.nan, where=beyond(out, limit))
        for code in codes:
            # Integers are compared as integers where they can be, which is several times quicker.
            whole = stored.dtype.kind in "iu" and code.is_integer() and abs(code) < LONGEST_EXACT
            if (absent := stored == (int(code) if whole else code)).any():
                np.copyto(out, np.nan, where=absent)
        if self.scale != 1:
            out *= self.scale
        if self.offset:
            out += self.offset
        return out


def decoded(source: Source, coding: Coding) -> Source:
    return source if coding == Coding() else _Decoded(source, coding)


class _Decoded(Wrapped):
    def __init__(self, inner: Source, coding: Coding) -> None:
        super().__init__(inner)
        self.coding, self.dtype = coding, coding.dtype(inner.dtype)

    def read(self, tile: Tile, workspace: Workspace) -> Matrix:
        stored = self.inner.read(tile, workspace)
        if self.density is None:
            return self.coding.decode(stored, workspace.like("decoded", stored, self.dtype))
        values = stored.astype(self.dtype)
        self.coding.decode(stored.data, values.data)
        return values

    def tile_bytes(self, rows: int, columns: int) -> int:
        index = 4 if self.density else 0
        own = rows * columns * (self.dtype.itemsize + index + 1)  # and a byte for a mask
        return self.inner.tile_bytes(rows, columns) + round(own * (self.density or 1))

    def cropped(self, columns: Array) -> tuple[Source, Array]:
        inner, places = self.inner.cropped(columns)
        return self if inner is self.inner else _Decoded(inner, self.coding), places


class Transposed(Wrapped):
    """A dense source whose columns are the samples."""

    def __init__(self, inner: Source) -> None:
        super().__init__(inner)
        self.shape, self.chunk_shape = inner.shape[::-1], inner.chunk_shape[::-1]

    def read(self, tile: Tile, workspace: Workspace) -> Array:
        return self.inner.read(Tile(tile.columns, tile.rows), workspace).T

    def tile_bytes(self, rows: int, columns: int) -> int:
        return self.inner.tile_bytes(columns, rows)

    def cuts(self, start: int, stop: int, length: int) -> list[int]:
        return Source.cuts(self, start, stop, length)

    def describe_row(self, row: int) -> str:
        return f"sample {row:,}"


def narrowed(source: Source, columns: Array | None) -> Source:
    """A source that reads only the chunks under these columns, if that is a quarter or fewer.

    Its other columns hold arbitrary values.
    """
    height, width = source.chunk_shape
    if columns is None or height == 1 or source.density is not None:
        return source
    starts = np.unique(columns // width) * width
    if isinstance(source, DaskSource | TileCache) or 4 * len(starts) * width > source.shape[1]:
        return source
    return _Narrowed(source, starts.tolist())


class _Narrowed(Wrapped):
    def __init__(self, inner: Source, starts: list[int]) -> None:
        super().__init__(inner)
        self.starts = starts

    def read(self, tile: Tile, workspace: Workspace) -> Array:
        # Column-major, so that the pages of the unread columns are never touched.
        values = workspace.array("narrowed", tile.shape[::-1], self.dtype).T
        first, last = tile.columns.start, tile.columns.stop
        for start in self.starts:
            low, high = max(start, first), min(start + self.chunk_shape[1], last)
            if low < high:
                band = Tile(tile.rows, slice(low, high))
                values[:, low - first : high - first] = self.inner.read(band, workspace)
        return values
