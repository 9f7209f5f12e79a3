"""Row ids that stay on disk: ten million of them would take much of a budget."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from dimpipe.numerics.arrays import Array, DType

BAND = 2**16
"""How many labels are handled at once. No more than this are simply kept as an array."""


@dataclass(frozen=True, eq=False)
class StoredLabels:
    """Indexed as an array is. A mask gives another lazy one; any other index reads values."""

    read: Callable[[int, int], Array]
    stored: int
    keep: Array | None = None
    ndim = 1

    def __len__(self) -> int:
        return self.stored if self.keep is None else int(np.count_nonzero(self.keep))

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    @property
    def dtype(self) -> DType:
        return self.read(0, 1).dtype

    @property
    def nbytes(self) -> int:
        return 0 if self.keep is None else self.keep.nbytes

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self[:], dtype)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        index = np.asarray(index)
        if index.dtype == bool:
            keep = np.ones(self.stored, bool) if self.keep is None else self.keep.copy()
            keep[keep] = index
            return replace(self, keep=keep)
        wanted = np.atleast_1d(index) % len(self)
        values, first = np.empty(len(wanted), self.dtype), 0
        for start in range(0, self.stored, BAND):
            stop = min(start + BAND, self.stored)
            kept: Any = slice(None) if self.keep is None else self.keep[start:stop]
            count = stop - start if self.keep is None else int(np.count_nonzero(kept))
            inside = (wanted >= first) & (wanted < first + count)
            if inside.any():
                values[inside] = self.read(start, stop)[kept][wanted[inside] - first]
            first += count
        return values if index.ndim else values[0]


def labels_from(read: Callable[[int, int], Array], count: int) -> Any:
    return read(0, count) if count <= BAND else StoredLabels(read, count)


def in_bands(labels: Any) -> Iterator[Array]:
    return (labels[start : start + BAND] for start in range(0, len(labels), BAND))


def end_to_end(parts: Sequence[Any]) -> Any:
    """The labels of several files as one. If any are text, all become text."""
    edges = list(accumulate(map(len, parts), initial=0))
    numbers = all(part.dtype.kind in "biuf" for part in parts)
    dtype = np.result_type(*(part.dtype for part in parts)) if numbers else np.dtype(object)
    read = partial(_across, parts, edges, dtype)
    lazy = any(isinstance(part, StoredLabels) for part in parts)
    return StoredLabels(read, edges[-1]) if lazy else read(0, edges[-1])


def _across(parts: Sequence[Any], edges: list[int], dtype: DType, start: int, stop: int) -> Array:
    pieces = [
        part[max(start - first, 0) : stop - first]
        for part, first, last in zip(parts, edges, edges[1:], strict=False)
        if first < stop and start < last
    ]
    if dtype.kind == "O":
        pieces = [as_text(piece) for piece in pieces]
    return np.concatenate(pieces, dtype=dtype)


def as_text(values: Array) -> Array:
    """An array of `str`. Whole numbers lose their point, and NaN is empty."""
    if values.dtype.kind == "O":
        return values
    if values.dtype.kind in "TU":
        return values.astype(object)
    distinct, codes = np.unique(values, return_inverse=True)
    if values.dtype.kind == "f":
        words = ["" if np.isnan(one) else str(one).removesuffix(".0") for one in distinct]
    elif values.dtype.kind == "S":
        words = [one.decode(errors="replace") for one in distinct.tolist()]
    else:
        words = distinct.astype(str).tolist()
    return np.array(words, object)[codes]
