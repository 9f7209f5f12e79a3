"""Labels that stay on disk: ten million of them would take much of a budget."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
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
    """Takes a start and a stop. Workers may call it, so it must be picklable."""
    stored: int
    keep: Array | None = None
    ndim = 1

    def __len__(self) -> int:
        return self.stored if self.keep is None else self._kept_before[-1]

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    @cached_property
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
        if not index.size:
            return self.read(0, 1)[:0]
        wanted = np.atleast_1d(index) % len(self)
        if (np.diff(wanted) >= 0).all():
            return self._sorted(wanted) if index.ndim else self._sorted(wanted)[0]
        distinct, inverse = np.unique(wanted, return_inverse=True)
        return self._sorted(distinct)[inverse]

    def span(self, rows: slice) -> "StoredLabels":
        """Consecutive labels, still unread."""
        return StoredLabels(partial(_read_from, self, rows.start), rows.stop - rows.start)

    @cached_property
    def _kept_before(self) -> list[int]:
        """How many labels come before each band of the stored ones, and last, how many in all."""
        if self.keep is None:
            return [*range(0, self.stored, BAND), self.stored]
        return list(
            accumulate((int(np.count_nonzero(one)) for one in in_bands(self.keep)), initial=0)
        )

    def _sorted(self, wanted: Array) -> Array:
        """The labels at rising positions. Of each band, only the stretch that holds any is read."""
        before, parts = self._kept_before, []
        first, last = (bisect_right(before, at) - 1 for at in (wanted[0], wanted[-1]))
        ends = np.searchsorted(wanted, before[first : last + 2])
        for band, (low, high) in enumerate(pairwise(ends), first):
            if low == high:
                continue
            inside = wanted[low:high] - before[band]
            if self.keep is not None:
                inside = np.flatnonzero(self.keep[band * BAND : (band + 1) * BAND])[inside]
            start = band * BAND + int(inside[0])
            parts.append(self.read(start, band * BAND + int(inside[-1]) + 1)[inside - inside[0]])
        return _concatenated(parts)


def _read_from(labels: StoredLabels, offset: int, start: int, stop: int) -> Array:
    return labels[offset + start : offset + stop]


def _concatenated(parts: Sequence[Array]) -> Array:
    masked = any(map(np.ma.isMaskedArray, parts))
    return np.ma.concatenate(parts) if masked else np.concatenate(parts)


def labels_from(read: Callable[[int, int], Array], count: int, files: int = 1) -> Any:
    """Labels as an array if they are few, counting all `files` alike, or else as a lazy one."""
    return read(0, count) if count * files <= BAND else StoredLabels(read, count)


def mapped_labels(function: Callable[[Array], Array], labels: Any) -> Any:
    """An elementwise function of labels. Of lazy ones, it is taken as they are read."""
    if isinstance(labels, StoredLabels):
        return StoredLabels(partial(_read_mapped, function, labels), len(labels))
    return function(labels)


def _read_mapped(function: Callable[[Array], Array], labels: Any, start: int, stop: int) -> Array:
    return function(labels[start:stop])


def in_bands(labels: Any) -> Iterator[Array]:
    return (labels[start : start + BAND] for start in range(0, len(labels), BAND))


def joined_labels(parts: Sequence[Any]) -> Any:
    """Labels of one type, one part after another."""
    edges = list(accumulate(map(len, parts), initial=0))
    return labels_from(partial(_read_across, parts, edges), edges[-1])


def _read_across(parts: Sequence[Any], edges: list[int], start: int, stop: int) -> Array:
    under = range(bisect_right(edges, start) - 1, bisect_left(edges, stop))
    return _concatenated([parts[at][max(start - edges[at], 0) : stop - edges[at]] for at in under])


def concatenate_labels(parts: Sequence[Any]) -> Any:
    """The labels of several files as one. If any are text, all become text."""
    dtype = common_type(parts)
    convert = as_text if dtype.kind == "O" else partial(np.asarray, dtype=dtype)
    joined = joined_labels([mapped_labels(convert, part) for part in parts])
    return joined if any(isinstance(part, StoredLabels) for part in parts) else joined[:]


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
