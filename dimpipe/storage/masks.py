"""Masks of rows, which are arrays or lazy vectors."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.storage.labels import (
    GRAIN,
    StoredLabels,
    held_if_short,
    is_long,
    mapped_labels,
    persisted,
)


def count_true(mask: Any) -> int:
    if not isinstance(mask, StoredLabels):
        return int(np.count_nonzero(mask))
    if mask.levels is not None and not mask.levels.any():
        return 0
    return int(mask.true_before[-1])


def count_before(mask: Any, row: int) -> int:
    """How many of the rows before this one are true."""
    if not isinstance(mask, StoredLabels):
        return int(np.count_nonzero(mask[:row]))
    grain, rest = divmod(row, GRAIN)
    return int(mask.true_before[grain]) + (count_true(mask[row - rest : row]) if rest else 0)


def true_rows(mask: Any) -> Any:
    """As `np.flatnonzero`, but lazy if the mask is."""
    return StoredLabels(np.arange, len(mask))[mask] if is_lazy(mask) else np.flatnonzero(mask)


def first_true(mask: Any) -> int:
    return int(true_rows(mask)[0] if is_lazy(mask) else mask.argmax())


def is_constant(values: Any) -> bool:
    """Whether a vector has no two values that differ."""
    first = values[:GRAIN]
    if not len(first) or (first != first[0]).any():
        return not len(first)
    return not count_true(mapped_labels(partial(np.not_equal, first[0]), values))


def is_lazy(vector: Any) -> bool:
    return isinstance(vector, StoredLabels)


def selected(values: Any, mask: Any) -> Any:
    """`values[mask]`, or None for None. Of many values in memory, no copy is made."""
    if values is None:
        return None
    if is_lazy(mask) and not is_lazy(values):
        values = StoredLabels.of(values)
    return values[mask]


def narrowed_mask(keep: Any, mask: Any) -> Any:
    """The mask of those rows under `keep` that `mask`, which has an entry for each, keeps too."""
    if keep is None:
        return mask if is_lazy(mask) else np.array(mask, bool)
    if not (is_lazy(keep) or is_lazy(mask)):
        return _read_narrowed(keep, mask, 0, len(keep))
    keep = keep if is_lazy(keep) else StoredLabels.of(keep)
    count_true(keep)  # once, here, and not on each worker
    return StoredLabels(partial(_read_narrowed, keep, mask), len(keep), keep.nbytes + mask.nbytes)


def _read_narrowed(keep: Any, mask: Any, start: int, stop: int) -> Array:
    own, first = keep[start:stop].copy(), count_before(keep, start)
    kept = np.flatnonzero(own)
    own[kept] = mask[first : first + len(kept)]
    return own


def mask_of_rows(rows: Any, length: int) -> Any:
    """A mask that is true at these rising positions."""
    return held_if_short(StoredLabels(partial(_read_marked, rows), length, rows.nbytes))


def _read_marked(rows: Any, start: int, stop: int) -> Array:
    mask = np.zeros(stop - start, bool)
    mask[rows[bisect_left(rows, start) : bisect_left(rows, stop)] - start] = True
    return mask


def thinning(rows: int) -> int:
    """One in how many of so many rows a sample may keep, to be held with room to spare."""
    return next(2**power for power in count() if not is_long(2 * rows >> power))


def thinned(rows: int) -> Any:
    """A mask of such a sample: one row at random from each stretch."""
    starts = np.arange(0, rows, step := thinning(rows))
    drawn = np.random.default_rng(0).integers(starts, np.minimum(starts + step, rows))
    return mask_of_rows(drawn, rows)


def is_among(numbers: Any, others: Any) -> Any:
    """As `np.isin`, for two vectors of rising numbers."""
    if not is_long(max(len(numbers), len(others))):
        return np.isin(numbers, others, assume_unique=True)
    return persisted(StoredLabels(partial(_read_among, numbers, others), len(numbers)))


def _read_among(numbers: Any, others: Any, start: int, stop: int) -> Array:
    own = numbers[start:stop]
    near = others[bisect_left(others, own[0]) : bisect_left(others, own[-1] + 1)]
    return np.isin(own, near, assume_unique=True)


def repeated(values: Array, lengths: Sequence[int] | Array) -> Any:
    """As `np.repeat`, but lazy if the result is long."""
    edges = np.cumsum([0, *lengths])
    return held_if_short(StoredLabels(partial(_read_repeated, values, edges), int(edges[-1])))


def _read_repeated(values: Array, edges: Array, start: int, stop: int) -> Array:
    return np.repeat(values, np.diff(np.clip(edges, start, stop)))
