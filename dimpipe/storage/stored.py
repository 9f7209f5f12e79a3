"""Arrays of any number of axes that can be read a region at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, DType, Workspace
from dimpipe.errors import DataError
from dimpipe.storage.paths import is_remote
from dimpipe.storage.ranges import REQUEST_BYTES, WINDOW_BYTES, RangeFile

Region = tuple[slice, ...]

# Copying a chunk into a row-major buffer is very slow if each row gets fewer bytes than this.
_SHORTEST_RUN = 64


def extent(region: Region) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in region)


def is_narrow(chunk: tuple[int, ...], shape: tuple[int, ...], dtype: DType) -> bool:
    """Whether a matrix's chunks are a few long columns each."""
    return chunk[1] < min(shape[1], chunk[0], _SHORTEST_RUN // dtype.itemsize)


def buffer_for(
    region: Region,
    chunk: tuple[int, ...],
    dtype: DType,
    workspace: Workspace,
    column_major: bool = False,
) -> Array:
    """A buffer for the region. It is column-major if the chunks are, or if they are narrow."""
    shape = extent(region)
    if len(shape) == 2 and (column_major or is_narrow(chunk, shape, dtype)):
        return workspace.array("tile", shape[::-1], dtype).T
    return workspace.array("tile", shape, dtype)


def chunks_under(region: Region, chunk: tuple[int, ...]) -> Iterator[Any]:
    """For each chunk under a region: its position, and their overlap as slices of each."""
    spans = [_overlaps(part, size) for part, size in zip(region, chunk, strict=True)]
    return (zip(*overlap, strict=True) for overlap in product(*spans))


def _overlaps(part: slice, size: int) -> list[tuple[int, slice, slice]]:
    found = []
    for number in range(part.start // size, -(-part.stop // size)):
        edge = number * size
        start, stop = max(part.start, edge), min(part.stop, edge + size)
        in_part = slice(start - part.start, stop - part.start)
        found.append((number, slice(start - edge, stop - edge), in_part))
    return found


INFLATING_RATE = 3e8
"""The `read_rate` of gzip and zlib, in bytes a second."""


class Stored(ABC):
    """An array in a file. `Flat` makes a `Source` of it."""

    shape: tuple[int, ...]
    dtype: DType
    """In the machine's byte order."""
    chunks: tuple[int, ...]
    """The smallest region that is read without waste."""
    read_rate: float = 2e9
    decoding_bytes: int = 0
    """Memory that a read takes besides the values that it returns."""
    resident_bytes: int = 0

    @abstractmethod
    def read(self, region: Region, workspace: Workspace) -> Array:
        """The values, valid until the next read with this workspace. Never modified."""

    def whole(self) -> Array:
        return self.read(tuple(slice(0, size) for size in self.shape), Workspace())

    def span(self, start: int, stop: int, workspace: Workspace | None = None) -> Array:
        """Part of an array of one axis."""
        return self.read((slice(start, stop),), workspace or Workspace())

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Loaded(Stored):
    """An array that is already in memory."""

    read_rate = 2e10

    def __init__(self, values: Array) -> None:
        self.dtype = values.dtype.newbyteorder("=")
        self.values, self.shape = values.astype(self.dtype, copy=False), values.shape
        self.chunks, self.resident_bytes = (1,) * values.ndim, values.nbytes

    def read(self, region: Region, workspace: Workspace) -> Array:
        return self.values[region]


class WrappedArray(Stored):
    """Has the layout and the costs of the array that it reads from, unless a subclass sets them."""

    def __init__(self, inner: Stored) -> None:
        self.inner, self.shape, self.dtype = inner, inner.shape, inner.dtype
        self.chunks, self.read_rate = inner.chunks, inner.read_rate
        self.decoding_bytes, self.resident_bytes = inner.decoding_bytes, inner.resident_bytes


class Permuted(WrappedArray):
    """Another array with its axes in a new order."""

    def __init__(self, inner: Stored, axes: tuple[int, ...]) -> None:
        super().__init__(inner)
        self.axes = axes
        self.shape = tuple(inner.shape[axis] for axis in axes)
        self.chunks = tuple(inner.chunks[axis] for axis in axes)

    def read(self, region: Region, workspace: Workspace) -> Array:
        stored = tuple(region[self.axes.index(axis)] for axis in range(len(region)))
        return self.inner.read(stored, workspace).transpose(self.axes)


class OneRow(WrappedArray):
    """Another array under a new first axis, of length 1."""

    def __init__(self, inner: Stored) -> None:
        super().__init__(inner)
        self.shape, self.chunks = (1, *inner.shape), (1, *inner.chunks)

    def read(self, region: Region, workspace: Workspace) -> Array:
        return self.inner.read(region[1:], workspace)[np.newaxis][region[0]]


def reversed_axes(inner: Stored) -> Stored:
    return Permuted(inner, tuple(reversed(range(len(inner.shape)))))


def native(values: Array) -> Array:
    """The same buffer in the machine's byte order."""
    if values.dtype.isnative:
        return values
    return values.byteswap(inplace=True).view(np.dtype(values.dtype.newbyteorder("=")))


# Shorter reads than this cost more in calls than in bytes.
_SHORTEST_READ = 4096


class RawArray(Stored):
    """Uncompressed values in a file, in C order from `offset`.

    `record` is the stride in bytes between rows, if there are gaps between them. The file is read,
    not mapped, since a memory map would count as resident memory.
    """

    read_rate = 6e9

    def __init__(
        self, path: Path, offset: int, shape: tuple[int, ...], dtype: DType, record: int = 0
    ) -> None:
        self.name, self.path, self.offset = str(path), path.absolute(), offset
        self.shape, self._stored, self.dtype = shape, dtype, dtype.newbyteorder("=")
        packed = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        self._strides = [record, *packed[1:]] if record else packed
        self._gapped = self._strides != packed
        if is_remote(path) and self._gapped:
            self.decoding_bytes = 2 * WINDOW_BYTES
        shortest = REQUEST_BYTES if is_remote(path) else _SHORTEST_READ
        self.chunks = tuple(-(-shortest // max(stride, 1)) for stride in packed)

    def read(self, region: Region, workspace: Workspace) -> Array:
        values = workspace.array("tile", extent(region), self._stored)
        if not values.size:
            return native(values)
        # One read covers the last axis that is cut, and all the whole ones after it.
        cut = [axis for axis, size in enumerate(self.shape) if values.shape[axis] < size]
        outer = max([int(self._gapped), *cut])
        inside = region[outer].start * self._strides[outer] if outer < len(region) else 0
        steps = [
            range(part.start * stride, part.stop * stride, stride)
            for part, stride in zip(region[:outer], self._strides, strict=False)
        ]
        runs = values.reshape(math.prod(values.shape[:outer]), -1).view(np.uint8)
        starts: Any = (self.offset + inside + sum(offsets) for offsets in product(*steps))
        with self.path.open("rb") as file:
            if isinstance(file, RangeFile):
                starts = file.preloading(list(starts), runs.shape[1])
            for start, run in zip(starts, runs, strict=True):
                file.seek(start)
                if file.readinto(run.data) != run.nbytes:
                    raise DataError(f"{self.name} is cut short. Copy it again.")
        return native(values)


def cropped(values: Stored, columns: Array) -> tuple[Stored, Array]:
    """The array without the chunks that hold none of these flat columns, and their places in it."""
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
