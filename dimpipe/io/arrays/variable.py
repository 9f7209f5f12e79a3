"""A named array of any container, as its format's reader describes it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import Array, DType
from dimpipe.io.arrays.cf import coding_of, readable_values
from dimpipe.io.request import Request
from dimpipe.storage.flat import Coding
from dimpipe.storage.labels import StoredLabels, is_long, labels_from, mapped_labels
from dimpipe.storage.recent import ChunkedVector
from dimpipe.storage.source import Source
from dimpipe.storage.stored import Loaded, Stored
from dimpipe.units import MB

_LARGEST_CHUNK = 32 * MB


@dataclass(frozen=True)
class Unreadable:
    """Why something in a file cannot be read."""

    what: str
    remedy: str
    may_be_data: bool
    """Whether it is as likely to be the data as any matrix beside it."""


@dataclass(frozen=True, eq=False)
class Variable:
    """An array that has not been read. At most one of `stored`, `sparse` and `items` is set."""

    shape: tuple[int, ...]
    dtype: DType
    stored: Callable[[], Stored] | None = None
    """Opens dense numbers."""
    sparse: Callable[[Request], Source] | None = None
    """Opens a sparse matrix as CSR rows, transposed if the request says so."""
    flat: Callable[[tuple[int, ...], str], Source] | None = None
    """Opens a Dask array in place of `stored`, given the order of its axes and a name."""
    items: Callable[[int, int], Array] | None = None
    """Reads part of a list of text or categories."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    dimensions: tuple[str, ...] = ()
    label_keys: Mapping[str, str] = field(default_factory=dict)
    """For each label of a Dataset, the variable that holds it by the rules of the format."""
    obs: Mapping[str, str] = field(default_factory=dict)
    """For a matrix: the name and key of each vector by which the format describes its rows."""
    var: Mapping[str, str] = field(default_factory=dict)
    """The same for its columns."""
    annotation: Callable[[], Any] | None = None
    """For a vector of a type of the format's own, such as categories: opens it as an Annotation."""
    usual: Mapping[str, str] = field(default_factory=dict)
    """For a matrix: the level of a `var` category that marks the columns to take by default."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """For a matrix in one of our own stores: the fields of its Dataset that were saved whole."""
    is_main: bool = False
    """Whether it is the data by the rules of the format, as AnnData's X is."""
    packed: bool = False
    """Whether it is unpacked whole when opened."""
    unreadable: Unreadable | None = None

    @classmethod
    def of(cls, values: Array) -> Self:
        """Numbers, or a list of `str`, that are in memory."""
        if values.dtype.kind == "O":
            return cls(values.shape, values.dtype, items=partial(_part, values))
        return cls(values.shape, values.dtype, partial(Loaded, values))

    @property
    def length(self) -> int | None:
        """Its length if it is a readable vector. MATLAB keeps one as a row or as a column."""
        size = math.prod(self.shape)
        readable = self.stored is not None or self.items is not None
        return size if readable and self.shape and size == max(self.shape) else None

    def open(self) -> Stored:
        """The array of a variable that is known to hold dense numbers."""
        assert self.stored is not None
        return self.stored()

    def values(self, files: int = 1) -> Any:
        """A vector's values, which stay on disk if they are many."""
        assert self.length is not None
        if self.items is not None:
            return labels_from(self.items, self.length, files)
        stored, decode = self.open(), partial(readable_values, attributes=self.attributes)
        if is_long(self.length * files) and self._reads_in_bands(stored):
            return mapped_labels(decode, StoredLabels(ChunkedVector(stored), self.length))
        return decode(stored.whole().reshape(-1))

    def _reads_in_bands(self, stored: Stored) -> bool:
        """Whether a thread can hold a chunk, and every band would be decoded to the same type."""
        if len(stored.shape) > 1 or stored.resident_bytes or stored.dtype.kind not in "biuf":
            return False
        plain = stored.dtype.kind == "f" or coding_of(self.attributes, stored.dtype) == Coding()
        dated = " since " in str(self.attributes.get("units"))
        return plain and not dated and stored.chunks[0] * stored.dtype.itemsize <= _LARGEST_CHUNK


Variables = Mapping[str, Variable]


def unreadable(what: str, remedy: str, *, may_be_data: bool = False) -> Variable:
    """Stands for what cannot be read, so that a lesser array is not taken for the data."""
    return Variable((), np.dtype(object), unreadable=Unreadable(what, remedy, may_be_data))


def _part(values: Array, start: int, stop: int) -> Array:
    return values[start:stop]
