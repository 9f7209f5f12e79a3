"""Vectors with an entry for each row, which stay on disk or are derived as they are read.

A hundred million targets, groups, folds or ids would take more than a budget. The functions here
take such a vector or a plain array alike.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from dimpipe.arrays.core import Array, DType, overlapping
from dimpipe.registry import SUM_SPANS, WRITE_TO_SCRATCH, resolve
from dimpipe.storage.hashing import hashes_of

BAND = 2**16
"""How many labels are read at once. Up to this many ids are simply held as an array."""
MOST_HELD = 2**20
"""Up to this many rows, a target, groups, folds and masks are arrays."""
GRAIN = 2**12
"""A lazy mask knows how many of each stretch of so many rows it keeps."""
LONGEST_EXACT = 2**53
"""Float64 holds every integer up to this."""

_BANDS_OF_A_TASK = 16


def is_long(rows: int) -> bool:
    """Whether nothing may be held for each of so many rows. The budget has no say in this."""
    return rows > MOST_HELD


@dataclass(frozen=True, eq=False, repr=False)
class StoredLabels(NDArrayOperatorsMixin):
    """A lazy array. A mask gives another lazy array, and any other index reads values.

    All else that an array can do is done on a copy in memory.
    """

    read: Callable[[int, int], Array]
    """Takes a start and a stop. Workers may call it, so it must be picklable. Every part that it
    gives must have the same type.
    """
    length: int
    nbytes: int = 0
    """The memory that `read` holds."""
    levels: Array | None = None
    """If given, `read` gives places among these, which need not be distinct or all in use."""
    hashes: "StoredLabels | None" = None
    """For text without levels: its hashes, if those are quicker to read."""

    __hash__ = object.__hash__

    @classmethod
    def of(cls, values: Array, levels: Array | None = None) -> "StoredLabels":
        return cls(partial(_read_from, values, 0), len(values), values.nbytes, levels)

    def __len__(self) -> int:
        return self.length

    def __repr__(self) -> str:
        return f"<StoredLabels: {self.length:,} of {self.dtype}>"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.length, *self._none.shape[1:]

    @property
    def ndim(self) -> int:
        return self._none.ndim

    @property
    def dtype(self) -> DType:
        return self._none.dtype

    @property
    def codes(self) -> "StoredLabels":
        """What `read` gives: the places among `levels`, or else the labels themselves."""
        return StoredLabels(self.read, self.length, self.nbytes)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        values = np.empty(self.shape, dtype or self.dtype)
        casting: Any = "unsafe" if dtype else "same_kind"
        for rows, band in located_bands(self):
            np.copyto(values[rows], band, casting)
        return values

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(one, StoredLabels) for one in options.get("out", ())):
            return NotImplemented
        arrays = (np.asarray(one) if isinstance(one, StoredLabels) else one for one in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or hasattr(type(self), name) or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __iter__(self) -> Iterator[Any]:
        return (label for band in in_bands(self) for label in band)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return np.asarray(self)[index]
        if isinstance(index, slice):
            span = range(len(self))[index]
            if span.step == 1 and span:
                return self._decoded(self.read(span.start, span.stop))
            index = np.arange(span.start, span.stop, span.step)
        index = index if isinstance(index, StoredLabels) else np.asarray(index)
        if index.dtype == bool:
            return self._kept(index if isinstance(index, StoredLabels) else StoredLabels.of(index))
        if not index.size:
            return self._none
        if index.min() < -len(self) or index.max() >= len(self):
            raise IndexError(f"a position lies outside these {len(self):,} labels")
        wanted = np.atleast_1d(index) % len(self)
        if (np.diff(wanted) >= 0).all():
            return self._sorted(wanted) if index.ndim else self._sorted(wanted)[0]
        distinct, inverse = np.unique(wanted, return_inverse=True)
        return self._sorted(distinct)[inverse]

    def span(self, rows: slice) -> "StoredLabels":
        """Consecutive labels, still unread."""
        read, hashes = partial(_read_from, self.codes, rows.start), self.hashes
        length = rows.stop - rows.start
        return replace(self, read=read, length=length, hashes=hashes and hashes.span(rows))

    @cached_property
    def true_before(self) -> Array:
        """Of a mask: how many rows are true before each grain, and last, how many in all."""
        return np.cumsum(np.concatenate([[0], *sum_bands(_true_in_grains, self)]))

    @cached_property
    def _none(self) -> Array:
        """An array of no labels."""
        return self.read(0, 1)[:0].copy() if self.levels is None else self.levels[:0]

    def _decoded(self, values: Array) -> Array:
        return values if self.levels is None else self.levels.take(values, axis=0)

    def _kept(self, mask: "StoredLabels") -> "StoredLabels":
        if len(mask) != len(self):
            raise IndexError(f"a mask of {len(mask):,} rows cannot choose among {len(self):,}")
        count, hashes = int(mask.true_before[-1]), self.hashes and self.hashes[mask]
        read = partial(_read_kept, self.codes, mask)
        return StoredLabels(read, count, self.nbytes + mask.nbytes, self.levels, hashes)

    def _sorted(self, wanted: Array) -> Array:
        """The labels at rising positions. Only the stretches that hold any are read."""
        apart = (np.diff(wanted // BAND) > 0) | (np.diff(wanted) > GRAIN)
        by_band = np.split(wanted, np.flatnonzero(apart) + 1)
        return _concatenated([self[int(at[0]) : int(at[-1]) + 1][at - at[0]] for at in by_band])


def _true_in_grains(mask: Array) -> list[Array]:
    counts = [np.count_nonzero(mask[at : at + GRAIN]) for at in range(0, len(mask), GRAIN)]
    return [np.array(counts, np.int64)]


def _read_kept(labels: StoredLabels, mask: StoredLabels, start: int, stop: int) -> Array:
    before, parts = mask.true_before, []
    if not before[-1]:
        return labels[:0]
    grain, last = (before.searchsorted((start, stop - 1), "right") - 1).tolist()
    while grain <= last:
        end = min(grain + BAND // GRAIN, last + 1)
        kept = np.flatnonzero(mask[grain * GRAIN : end * GRAIN])
        kept = kept[max(start - before[grain], 0) : stop - before[grain]]
        low, high = (grain * GRAIN + int(row) for row in (kept[0], kept[-1] + 1))
        parts.append(labels[low:high].take(kept - kept[0], axis=0))
        grain = int(before.searchsorted(before[end], "right")) - 1  # the next that keeps any
    return _concatenated(parts)


def _read_from(labels: Any, offset: int, start: int, stop: int) -> Array:
    return labels[offset + start : offset + stop]


def _concatenated(parts: Sequence[Array]) -> Array:
    if len(parts) == 1:
        return parts[0]
    masked = any(map(np.ma.isMaskedArray, parts))
    return np.ma.concatenate(parts) if masked else np.concatenate(parts)


def labels_from(read: Callable[[int, int], Array], count: int, files: int = 1) -> Any:
    """Labels as an array if they are few, counting all `files` alike, or else as a lazy one."""
    return read(0, count) if count * files <= min(BAND, MOST_HELD) else StoredLabels(read, count)


def held_if_short(labels: Any) -> Any:
    """Labels as an array, unless they are lazy and long."""
    return labels[:] if isinstance(labels, StoredLabels) and not is_long(len(labels)) else labels


def persisted(labels: Any) -> Any:
    """Labels that are costly to read, computed once: on scratch if they are long."""
    labels = held_if_short(labels)
    return resolve(WRITE_TO_SCRATCH)(labels) if isinstance(labels, StoredLabels) else labels


def span_of(labels: Any, start: int, stop: int) -> Any:
    """`labels[start:stop]`, unread if they are lazy."""
    rows = slice(start, stop)
    return held_if_short(labels.span(rows)) if isinstance(labels, StoredLabels) else labels[rows]


def mapped_labels(function: Callable[..., Array], *labels: Any) -> Any:
    """An elementwise function of vectors. If any is lazy, it is taken as they are read."""
    if not any(isinstance(one, StoredLabels) for one in labels):
        return function(*labels)
    if len(labels) == 1 and labels[0].levels is not None:
        return replace(labels[0], levels=function(labels[0].levels))
    held = sum(one.nbytes for one in labels if one is not None)
    return StoredLabels(partial(_read_mapped, function, labels), len(labels[0]), held)


def _read_mapped(function: Callable[..., Any], labels: Sequence[Any], start: int, stop: int) -> Any:
    return function(*(None if one is None else one[start:stop] for one in labels))


def hashed(labels: Any) -> Any:
    """A hash of each label. See `hashes_of`."""
    if isinstance(labels, StoredLabels) and labels.hashes is not None:
        return labels.hashes
    return mapped_labels(hashes_of, labels)


def in_bands(labels: Any) -> Iterator[Array]:
    return (labels[start : start + BAND] for start in range(0, len(labels), BAND))


def located_bands(labels: Any) -> Iterator[tuple[slice, Array]]:
    """As `in_bands`, each after its rows."""
    for start in range(0, len(labels), BAND):
        rows = slice(start, min(start + BAND, len(labels)))
        yield rows, labels[rows]


def sum_bands(function: Callable[..., Any], *labels: Any) -> Any:
    """`function` of the same band of each vector, summed over the bands with `+=`.

    Short vectors are one band. Long lazy ones are read by the workers. Any but the first may be
    None, as weights are.
    """
    length = len(labels[0])
    if not is_long(length):
        return _read_mapped(function, labels, 0, length)
    of_span, step = partial(_sum_span, function, labels), _BANDS_OF_A_TASK * BAND
    if not any(isinstance(one, StoredLabels) for one in labels):
        return of_span(slice(0, length))
    spans = [slice(start, min(start + step, length)) for start in range(0, length, step)]
    return resolve(SUM_SPANS)(of_span, spans)


def _sum_span(function: Callable[..., Any], labels: Sequence[Any], span: slice) -> Any:
    starts = range(span.start, span.stop, BAND)
    total = _read_mapped(function, labels, span.start, span.start + BAND)
    for start in starts[1:]:
        total += _read_mapped(function, labels, start, start + BAND)
    return total


def joined_labels(parts: Sequence[Any]) -> Any:
    """Labels of one type, one part after another."""
    edges = list(accumulate(map(len, parts), initial=0))
    held = sum(part.nbytes for part in parts if not isinstance(part, StoredLabels))
    joined = StoredLabels(partial(_read_across, parts, edges), edges[-1], held)
    return joined if len(joined) > min(BAND, MOST_HELD) else joined.read(0, len(joined))


def stacked(parts: Sequence[Any]) -> Any:
    """As `np.concatenate`, but lazy if any part is and the whole is long."""
    if is_long(sum(map(len, parts))) and any(isinstance(one, StoredLabels) for one in parts):
        return joined_labels(parts)
    return np.concatenate([part[:] for part in parts])


def _read_across(parts: Sequence[Any], edges: list[int], start: int, stop: int) -> Array:
    under = overlapping(edges, slice(start, stop))
    return _concatenated([parts[at][max(start - edges[at], 0) : stop - edges[at]] for at in under])


def concatenate_labels(parts: Sequence[Any]) -> Any:
    """The labels of several files as one. If any are text, all become text."""
    dtype = common_type(parts)
    convert = as_text if dtype.kind == "O" else partial(np.asarray, dtype=dtype)
    if not any(isinstance(part, StoredLabels) for part in parts):
        return np.concatenate([convert(part) for part in parts])
    parts = [part if part.dtype == dtype else mapped_labels(convert, part) for part in parts]
    if all(getattr(part, "levels", None) is not None for part in parts):
        levels = np.unique(np.concatenate([part.levels for part in parts]))
        codes = joined_labels([mapped_labels(levels.searchsorted, part) for part in parts])
        return replace(codes, levels=levels) if isinstance(codes, StoredLabels) else levels[codes]
    joined = joined_labels(parts)
    if isinstance(joined, StoredLabels) and any(getattr(part, "hashes", None) for part in parts):
        return replace(joined, hashes=joined_labels([hashed(part) for part in parts]))
    return joined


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
