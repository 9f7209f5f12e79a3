"""Row ids that stay on disk: ten million of them would take much of a budget."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, DType

BAND = 2**16
"""How many labels are read at once. Up to this many are simply held as an array."""
LONGEST_EXACT = 2**53
"""Float64 holds every integer up to this."""


@dataclass(frozen=True, eq=False)
class StoredLabels:
    """A lazy array of labels. A mask gives another lazy array; any other index reads values."""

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
            span = range(len(self))[index]
            if self.keep is None and span.step == 1 and span:
                return self.read(span.start, span.stop)
            index = np.arange(span.start, span.stop, span.step)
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


def labels_from(read: Callable[[int, int], Array], count: int, files: int = 1) -> Any:
    """Labels as an array if they are few, counting all `files` alike, or else as a lazy one."""
    return read(0, count) if count * files <= BAND else StoredLabels(read, count)


def in_bands(labels: Any) -> Iterator[Array]:
    return (labels[start : start + BAND] for start in range(0, len(labels), BAND))


def concatenate_labels(parts: Sequence[Any]) -> Any:
    """The labels of several files as one. If any are text, all become text."""
    edges = list(accumulate(map(len, parts), initial=0))
    read = partial(_read_across, parts, edges, common_type(parts))
    lazy = any(isinstance(part, StoredLabels) for part in parts)
    return StoredLabels(read, edges[-1]) if lazy else read(0, edges[-1])


def common_type(parts: Sequence[Any]) -> DType:
    """A type that keeps all these labels distinct: text, if no type of number does."""
    types = {part.dtype for part in parts}
    if any(one.kind not in "biuf" for one in types):
        return np.dtype(object)
    dtype = np.result_type(*types)
    rounds = dtype.kind == "f" and any(too_long(band) for one in parts for band in in_bands(one))
    return np.dtype(object) if rounds else dtype


def too_long(values: Array) -> bool:
    """Whether they are integers that float64 would round."""
    if values.dtype.kind not in "iu" or not values.size:
        return False
    return max(-int(values.min()), int(values.max())) > LONGEST_EXACT


def with_missing(values: Array, absent: Array) -> Array:
    """Numbers with NaN where they are absent; or text with "", if floats would round them."""
    if not absent.any():
        return values
    if too_long(values[~absent]):
        return np.where(absent, "", as_text(values))
    return np.where(absent, np.nan, values)


def _read_across(
    parts: Sequence[Any], edges: list[int], dtype: DType, start: int, stop: int
) -> Array:
    slices = [
        part[max(start - first, 0) : stop - first]
        for part, first, last in zip(parts, edges, edges[1:], strict=False)
        if first < stop and start < last
    ]
    if dtype.kind == "O":
        slices = [as_text(values) for values in slices]
    return np.concatenate(slices, dtype=dtype)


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
