"""What a pass needs of any stored matrix: its layout, and a way to read a rectangle of it."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

import numpy as np

from dimpipe.arrays.core import Array, DType, Matrix, Workspace, row_range
from dimpipe.errors import DataError
from dimpipe.units import MB

Loader = Callable[[Workspace], Matrix]

DECODING_COPIES = 2
"""Copies of a chunk in memory while it is read: its stored bytes and its values."""
SPARSE_COPIES = 4
"""The memory to allow a sparse entry, in values: 2 with its index, doubled for fuller rows."""

_GLANCE_BYTES, _GLANCE_ROWS = 2 * MB, 1000

# Beyond these, a pass would never end, or a vector with a value for each column would not fit.
_MOST_ROWS, _MOST_COLUMNS = 10**12, 2**32


class Axis(IntEnum):
    """The direction in which a pass advances: block by block of whole rows, or whole columns."""

    ROWS = 0
    COLUMNS = 1

    @property
    def other(self) -> "Axis":
        return Axis(1 - self)


@dataclass(frozen=True)
class Tile:
    """A rectangle of a source. Both slices have a start and a stop inside it."""

    rows: slice
    columns: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start


class Source:
    """A matrix that is read a tile at a time, on any worker. Subclasses give `read` or `loader`."""

    name: str
    """How messages refer to it."""
    shape: tuple[int, int]
    dtype: DType
    chunk_shape: tuple[int, int] = (1, 1)
    """The smallest tile that is read without waste: a stored chunk."""
    density: float | None = None
    """The share of cells that are stored, if tiles come as CSR."""
    read_rate: float = 2e9
    """Rough bytes per second on one core; solvers weigh passes against arithmetic by it."""
    resident_bytes: int = 0
    """Memory that dimpipe holds for it throughout. A caller's own array does not count."""
    reader_bytes: int = 0
    """What opening it added to the process for good: a format's library, a parser's buffers."""
    in_memory: bool = False
    """Whether a read is only a view of values that are held."""
    remote: bool = False
    """Whether a read waits on a network, so that several should be under way at once."""
    readable: bool = True
    """False for the meta that a plan uses for a file too long to parse."""
    finite: bool = False
    """Whether it can hold neither NaN nor infinity, so that no pass need look for them."""
    knows_entries: bool = False
    """Whether it is sparse, and has `row_entries`."""

    def read(self, tile: Tile, workspace: Workspace) -> Matrix:
        """The values of a tile, valid until the next read with this workspace. Never modified."""
        return self.loader(tile)(workspace)

    def read_rows(self, rows: slice, workspace: Workspace | None = None) -> Matrix:
        """As `read`, of whole rows. Their stop may lie beyond the last."""
        inside = slice(rows.start, min(rows.stop, self.shape[0]))
        return self.read(Tile(inside, slice(0, self.shape[1])), workspace or Workspace())

    def loader(self, tile: Tile) -> Loader:
        """What travels to a worker so that it can read the tile."""
        return partial(self.read, tile)

    def tile_bytes(self, rows: int, columns: int) -> int:
        """The most memory that reading a tile of this shape takes."""
        return rows * columns * self.dtype.itemsize

    def row_entries(self) -> Array:
        """How many entries each row stores, found without reading them."""
        raise NotImplementedError

    def cuts(self, start: int, stop: int, length: int) -> list[int]:
        """Edges from row `start` to `stop`, at most `length` apart, that split no chunk."""
        return [start, *range(start - start % length + length, stop, length), stop]

    def cropped(self, columns: Array) -> "tuple[Source, Array]":
        """A source that spares chunks by holding little but these columns, and their places."""
        return self, columns

    def filled(self, columns: Array, fill: Array) -> "Source | None":
        """These whole columns with `fill` in their gaps, if it can decode them so at no cost."""
        return None

    def spans(self, axis: Axis) -> bool:
        """Whether one chunk reaches from end to end along this axis."""
        return self.chunk_shape[axis] >= self.shape[axis]

    def describe_row(self, row: int) -> str:
        return f"row {row:,}"

    @property
    def nbytes(self) -> int:
        cells = self.shape[0] * self.shape[1]
        if self.density is None:
            return cells * self.dtype.itemsize
        return round(cells * self.density * (self.dtype.itemsize + 4))


class MetaSource(Source):
    """The shape, type and chunks of a source that does not exist yet, for planning passes."""

    def __init__(
        self,
        name: str,
        shape: tuple[int, int],
        dtype: DType,
        density: float | None = None,
        *,
        chunks: tuple[int, int] | None = None,
    ) -> None:
        self.name, self.shape, self.dtype, self.density = name, shape, dtype, density
        self.chunk_shape, self.knows_entries = chunks or self.chunk_shape, density is not None

    def read(self, tile: Tile, workspace: Workspace) -> Matrix:
        raise NotImplementedError("a meta is only for planning")

    def tile_bytes(self, rows: int, columns: int) -> int:
        if self.resident_bytes:
            return 0
        share = 1 if self.density is None else SPARSE_COPIES * self.density
        decoding = DECODING_COPIES * super().tile_bytes(*self.chunk_shape)
        return round(share * super().tile_bytes(rows, columns)) + decoding


class Wrapped(Source):
    """Has the layout and the costs of the source that it reads, unless a subclass sets them."""

    def __init__(self, inner: Source) -> None:
        self.inner, self.name, self.readable = inner, inner.name, inner.readable
        self.shape, self.chunk_shape = inner.shape, inner.chunk_shape
        self.dtype, self.density, self.read_rate = inner.dtype, inner.density, inner.read_rate
        self.resident_bytes, self.reader_bytes = inner.resident_bytes, inner.reader_bytes
        self.knows_entries, self.remote = inner.knows_entries, inner.remote

    def tile_bytes(self, rows: int, columns: int) -> int:
        return self.inner.tile_bytes(rows, columns)

    def row_entries(self) -> Array:
        return self.inner.row_entries()

    def cuts(self, start: int, stop: int, length: int) -> list[int]:
        return self.inner.cuts(start, stop, length)

    def describe_row(self, row: int) -> str:
        return self.inner.describe_row(row)


def glance_height(source: Source) -> int:
    """How many rows `first_rows` reads."""
    return max(min(_GLANCE_BYTES // (8 * source.shape[1]), _GLANCE_ROWS, source.shape[0]), 1)


def first_rows(source: Source) -> Matrix:
    """The first few rows, as a cheap sample."""
    return source.read_rows(slice(0, glance_height(source)))


def check_matrix(name: str, shape: tuple[int, ...], dtype: DType) -> tuple[int, int]:
    """The shape of a usable matrix: two axes, not empty, real numbers.

    The wording in brackets is scikit-learn's, which its users and its checks look for.
    """
    if len(shape) != 2:
        raise DataError(
            f"{name}: expected a matrix of rows and columns, found shape {shape}. "
            "Reshape your data so that each row is a sample."
        )
    if 0 in shape:
        lacking = "sample" if shape[0] == 0 else "feature"
        raise DataError(
            f"{name} is empty: found 0 {lacking}(s) (shape={shape}) while a minimum of 1 is "
            "required. Check that it was written in full."
        )
    if shape[0] > _MOST_ROWS or shape[1] > _MOST_COLUMNS:
        raise DataError(
            f"{name} claims {shape[0]:,} rows of {shape[1]:,} values, which is more than can be "
            'read. Correct its shape, or set "transpose: true" if its samples are columns.'
        )
    if dtype.kind == "c":
        raise DataError(f"{name}: Complex data not supported. Store real values instead.")
    if dtype.kind not in "biuf":
        raise DataError(f"{name}: expected numbers, found values of type {dtype}. Convert them.")
    return shape[0], shape[1]


class MemorySource(Source):
    """A dense or CSR matrix that is already in memory."""

    read_rate = 2e10
    in_memory = True

    def __init__(self, values: Matrix, name: str = "X", *, owned: bool = False) -> None:
        """`owned` values were loaded or computed by dimpipe, and count against the budget."""
        self.values, self.name, self.dtype = values, name, values.dtype
        self.shape = check_matrix(name, values.shape, values.dtype)
        if not isinstance(values, np.ndarray):
            self.density = values.nnz / (self.shape[0] * self.shape[1])
            self.knows_entries = True
        if owned:
            self.resident_bytes = self.nbytes

    def read(self, tile: Tile, workspace: Workspace) -> Matrix:
        rows = row_range(self.values, tile.rows.start, tile.rows.stop)
        return rows if tile.shape[1] == self.shape[1] else rows[:, tile.columns]

    def loader(self, tile: Tile) -> Loader:
        if self.density is not None and tile.shape[1] < self.shape[1]:
            return super().loader(tile)  # slicing CSR columns copies, so leave it to the task
        # A view, so that a worker is sent its tile and not the whole matrix.
        return partial(_already_read, self.read(tile, Workspace()))

    def tile_bytes(self, rows: int, columns: int) -> int:
        return 0

    def row_entries(self) -> Array:
        return np.diff(self.values.indptr)


def _already_read(values: Matrix, workspace: Workspace) -> Matrix:
    """The loader of a tile that needs no reading."""
    return values
