"""Arrays of any number of axes that can be read a region at a time."""

import math
from abc import ABC, abstractmethod

import numpy as np

from dimpipe.arrays.core import Array, DType, Workspace
from dimpipe.storage.regions import Region

INFLATING_RATE = 3e8
"""Bytes a second from gzip and its kin, which is slow enough to be worth doing only once."""


class Stored(ABC):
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
        """Valid until the next read with this workspace. Never modified."""

    def whole(self) -> Array:
        return self.read(tuple(slice(0, size) for size in self.shape), Workspace())

    def span(self, start: int, stop: int, workspace: Workspace | None = None) -> Array:
        """Part of an array of one axis."""
        return self.read((slice(start, stop),), workspace or Workspace())

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Loaded(Stored):
    read_rate = 2e10

    def __init__(self, values: Array) -> None:
        self.dtype = values.dtype.newbyteorder("=")
        self.values, self.shape = values.astype(self.dtype, copy=False), values.shape
        self.chunks, self.resident_bytes = (1,) * values.ndim, values.nbytes

    def read(self, region: Region, workspace: Workspace) -> Array:
        return self.values[region]


class Permuted(Stored):
    """Another array with its axes in a new order."""

    def __init__(self, inner: Stored, axes: tuple[int, ...]) -> None:
        self.inner, self.axes, self.dtype = inner, axes, inner.dtype
        self.shape = tuple(inner.shape[axis] for axis in axes)
        self.chunks = tuple(inner.chunks[axis] for axis in axes)
        self.read_rate, self.decoding_bytes = inner.read_rate, inner.decoding_bytes
        self.resident_bytes = inner.resident_bytes

    def read(self, region: Region, workspace: Workspace) -> Array:
        stored = tuple(region[self.axes.index(axis)] for axis in range(len(region)))
        return self.inner.read(stored, workspace).transpose(self.axes)


def reversed_axes(inner: Stored) -> Stored:
    return Permuted(inner, tuple(reversed(range(len(inner.shape)))))


def native(values: Array) -> Array:
    """The same buffer in the machine's byte order."""
    if values.dtype.isnative:
        return values
    return values.byteswap(inplace=True).view(np.dtype(values.dtype.newbyteorder("=")))
