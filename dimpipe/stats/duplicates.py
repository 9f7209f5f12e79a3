"""Finds rows that are copies of each other, and not alike by chance.

One pass hashes each row. Rows of a few binary columns, or nearly empty ones, repeat without being
copies, so the repeats are compared with those of as many rows whose columns are independent.

Of more rows than may be held, only the least hashes are kept: a sample that has all of a row's
copies or none. If a row repeats there that is not simply common, a second pass writes every hash.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import Array, Matrix
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access, access
from dimpipe.engine.bands import vector_of_rows
from dimpipe.engine.memory import Footprint, over_budget, standing_bytes
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.session import current
from dimpipe.stats.columns import unscaled
from dimpipe.stats.sampling import draw_rows
from dimpipe.storage.hashing import mixed
from dimpipe.storage.labels import is_long, sum_bands
from dimpipe.storage.masks import thinning
from dimpipe.storage.source import MemorySource

# Rows in memory are first compared on this many columns. If all differ there, no pass is needed.
_QUICK_WIDTHS = (1, 4, 64)
# Cells are hashed so many at a time, to stay in the processor's cache.
_BAND_CELLS = 2**15
_BAND_ROWS = 2**18
# The sample from which the columns' values are drawn again.
_SAMPLE_CELLS, _FEWEST_SAMPLED, _MOST_SAMPLED = 2**19, 4, 20_000
# Chance is ruled out with no simulation if it accounts for less than this share of the repeats.
_NEGLIGIBLE = 0.01
# A row that occurs this often in simulated data is simply common, and its repeats are no copies.
_COMMON = 3
# Nor are those of a row that makes up more than this share of the data: no fold could hold them.
_LARGEST_SHARE = 0.1
# Memory for each row, if any repeat: for the simulation, and later for drawing folds.
_REPEATING_BYTES = 64
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def has_quick_check(data: Dataset) -> bool:
    """Whether the rows are in memory, where comparing a few columns usually saves the pass."""
    return isinstance(data.source, MemorySource) and not data.sparse and not data.stages


def differ_in_few_columns(data: Dataset) -> bool:
    """Whether a few columns show, with no pass, that no two rows are identical."""
    return has_quick_check(data) and any(_differ_in(data, count) for count in _QUICK_WIDTHS)


def plan_duplicates(data: Dataset) -> Access:
    way = access(unscaled(data), _footprint(data))
    repeating = min(_needed_if_repeating(data), current().memory)
    return replace(way, peak=max(way.peak, repeating))


def find_duplicates(data: Dataset) -> Array | None:
    """For each row, the number of the first of which it is a copy, or its own. None if no copies.

    Of many rows, it is a hash. Gaps are equal to each other, and a pending shift and scale change
    nothing.
    """
    data, (rows, width) = unscaled(data).allowing_missing(), data.shape
    weights, limit = _weights(width), _hash_limit(rows)
    summarize = partial(_Hashed.of, weights, draw_rows(rows, _sample_size(data), 0), limit)
    found = reduce_blocks(data, summarize, _footprint(data), label="finding identical rows")
    hashes = np.concatenate(found.hashes)
    sample, nonzero = np.concatenate(found.sample), found.nonzero
    del found
    if _all_differ(np.sort(hashes)):
        return None
    if is_long(rows):
        return _hashes_of_copies(data, _repeats(np.sort(hashes))[0], sample * weights, nonzero)
    if (needed := _needed_if_repeating(data)) > current().memory:
        raise over_budget(f"{data.name}: keeping identical rows in one fold", needed)
    repeated, counts = _repeats(np.sort(hashes))
    small = counts <= max(_LARGEST_SHARE * rows, 2)
    repeated, counts = repeated[small], counts[small]
    terms, nonzero = _merge_one_hot(sample * weights, nonzero, rows)
    if len(repeated) and _expected_pairs(terms, nonzero, rows) > _NEGLIGIBLE * len(repeated):
        repeated = repeated[_beyond_chance(repeated, counts, terms, nonzero, rows)]
    return _first_copies(hashes, repeated) if len(repeated) else None


def count_copies(duplicates: Any) -> int:
    """How many rows repeat an earlier one. Of many rows, an estimate."""
    if (limit := _hash_limit(len(duplicates))) is None:
        return len(duplicates) - len(np.unique(duplicates))
    values, counts = zip(*sum_bands(partial(_counts_under, limit), duplicates), strict=True)
    copies = np.concatenate(counts).sum() - len(np.unique(np.concatenate(values)))
    return min(int(copies) * thinning(len(duplicates)), len(duplicates) - 1)


def _hash_limit(rows: int) -> np.uint64 | None:
    """The largest hash that is kept, unless all are."""
    return np.uint64(2**64 // thinning(rows) - 1) if is_long(rows) else None


def _counts_under(limit: np.uint64, hashes: Array) -> list[tuple[Array, Array]]:
    return [np.unique(hashes[hashes <= limit], return_counts=True)]


def _hashes_of_copies(data: Dataset, repeated: Array, terms: Array, nonzero: Array) -> Any:
    """For many rows, of which these hashes repeat: a hash that each shares only with its copies."""
    rows, (hashes, counts) = data.shape[0], np.unique(terms.sum(axis=1), return_counts=True)
    common = hashes[counts > max(_LARGEST_SHARE * len(terms), 2)]
    terms, nonzero = _merge_one_hot(terms, nonzero, rows)
    if _expected_pairs(terms, nonzero, rows) > _NEGLIGIBLE * len(repeated):
        step, random = thinning(rows), np.random.default_rng(0)
        hashes, counts = _repeats(_independent_hashes(terms, nonzero // step, rows // step, random))
        common = np.union1d(common, hashes[counts >= _COMMON])
    if np.isin(repeated, common).all():
        return None
    of_block = partial(_hashes_unless_common, _weights(data.shape[1]), common)
    dtype, label = np.dtype(np.uint64), "marking identical rows"
    return vector_of_rows(data, of_block, dtype, _footprint(data), label=label)[0]


def _hashes_unless_common(weights: Array, common: Array, block: Block) -> tuple[Array, int]:
    hashes = _row_hashes(block.raw, weights)
    apart = np.flatnonzero(_occurrences(hashes, common))
    hashes[apart] = mixed((block.rows.start + apart + 1).astype(np.uint64))
    return hashes, 0


@dataclass(eq=False)
class _Hashed:
    hashes: list[Array]
    """One for each row; or those up to a limit, at most twice from each block."""
    sample: list[Array]
    """The hashed cells of some rows."""
    nonzero: Array
    """How many of each column's values are not zero."""

    @classmethod
    def of(cls, weights: Array, sampled: Array, limit: np.uint64 | None, block: Block) -> Self:
        first, last = np.searchsorted(sampled, (block.rows.start, block.rows.stop))
        values, sample = block.raw, block.raw[sampled[first:last] - block.rows.start]
        if block.sparse:
            sample = sample.toarray()
            nonzero = np.bincount(values.indices[values.data != 0], minlength=len(weights))
        else:
            nonzero = np.count_nonzero(values, axis=0)
        hashes = _row_hashes(values, weights)
        if limit is not None:
            [(hashes, counts)] = _counts_under(limit, hashes)
            hashes = hashes.repeat(np.minimum(counts, 2))
        return cls([hashes], [_cell_hashes(sample)], nonzero)

    def __iadd__(self, other: Self) -> Self:
        self.hashes += other.hashes
        self.sample += other.sample
        self.nonzero += other.nonzero
        return self


def _sample_size(data: Dataset) -> int:
    wanted = min(max(_SAMPLE_CELLS // data.shape[1], _FEWEST_SAMPLED), _MOST_SAMPLED)
    return min(wanted, data.shape[0])


def _hashes_held(data: Dataset) -> int:
    rows = data.shape[0]
    return 2 * rows // thinning(rows) if is_long(rows) else rows


def _footprint(data: Dataset) -> Footprint:
    rows, width = _hashes_held(data), data.shape[1]
    sample = 8 * _sample_size(data) * width
    return Footprint(
        cell=24 if data.sparse else 1,
        line=16,
        summary=8 * width,
        held=8 * rows + 8 * width + 2 * sample,
        finish=9 * rows + 4 * sample,
        sums_in_float32=False,
    )


def _needed_if_repeating(data: Dataset) -> int:
    working = _REPEATING_BYTES * _hashes_held(data) + 48 * _sample_size(data) * data.shape[1]
    return standing_bytes(data) + working


def _weights(width: int) -> Array:
    """A random multiplier for each column. Odd ones are invertible modulo 2^64."""
    return np.random.default_rng(0).integers(2**64, size=width, dtype=np.uint64) | np.uint64(1)


def _cell_hashes(values: Array) -> Array:
    """A different number for each value, and 0 for zero, so that sparse rows can skip it."""
    bits = np.add(values, 0.0, dtype=np.float64).view(np.uint64)  # -0.0 becomes 0.0
    bits ^= bits >> np.uint64(32)
    bits *= _MIXER
    bits ^= bits >> np.uint64(32)
    return bits


def _row_hashes(values: Matrix, weights: Array) -> Array:
    """The weighted sum of each row's hashed cells, modulo 2^64."""
    if not isinstance(values, np.ndarray):
        sums = np.zeros(values.nnz + 1, np.uint64)
        np.cumsum(_cell_hashes(values.data) * weights[values.indices], out=sums[1:])
        return np.diff(sums[values.indptr])
    hashes, step = np.empty(len(values), np.uint64), max(_BAND_CELLS // len(weights), 1)
    for start in range(0, len(values), step):
        cells = _cell_hashes(values[start : start + step])
        np.einsum("ij,j->i", cells, weights, out=hashes[start : start + step])
    return hashes


def _differ_in(data: Dataset, count: int) -> bool:
    """Whether so many adjacent columns, of rows in memory, tell all the rows apart."""
    assert isinstance(data.source, MemorySource)
    values, width = data.source.values, data.shape[1]
    first = max((width - count) // 2, 0)
    columns = np.arange(first, min(first + count, width))
    stored = columns if data.view.columns is None else data.view.columns[columns]
    step, weights = _BAND_CELLS // len(columns), _weights(len(columns))
    hashes = np.empty(len(values), np.uint64)
    for start in range(0, len(values), step):
        band = slice(start, start + step)
        hashes[band] = _row_hashes(values[band][:, stored], weights)
        if not start and data.keep is None and not _all_differ(np.sort(hashes[band])):
            return False
    hashes = hashes if data.keep is None else hashes[data.keep]
    hashes.sort()
    return _all_differ(hashes)


def _all_differ(ordered: Array) -> bool:
    return not (ordered[1:] == ordered[:-1]).any()


def _repeats(ordered: Array) -> tuple[Array, Array]:
    """The values that occur more than once, and how often."""
    repeated, extra = np.unique(ordered[1:][ordered[1:] == ordered[:-1]], return_counts=True)
    return repeated, extra + 1


def _occurrences(values: Array, ordered: Array) -> Array:
    return np.searchsorted(ordered, values, "right") - np.searchsorted(ordered, values)


def _merge_one_hot(terms: Array, nonzero: Array, rows: int) -> tuple[Array, Array]:
    """The sampled hash terms and the nonzero counts, with each one-hot block as one column.

    A block is a run of columns that are never nonzero together, and between them fill most rows.
    Its columns are far from independent, but its rows repeat just as a category's values do.
    """
    present, counts, start = terms.T != 0, nonzero.tolist(), 0
    starts: list[int] = []
    while start < len(counts):
        stop, filled, taken = start + 1, counts[start], present[start].copy()
        while stop < len(counts) and filled + counts[stop] <= rows and not taken @ present[stop]:
            filled += counts[stop]
            taken |= present[stop]
            stop += 1
        starts += [start] if 2 * filled >= rows else range(start, stop)
        start = stop
    return np.add.reduceat(terms, starts, axis=1), np.add.reduceat(nonzero, starts)


def _expected_pairs(sample: Array, nonzero: Array, rows: int) -> float:
    """How many pairs of rows would be identical if the columns were independent."""
    ordered, places = np.sort(sample, axis=0), np.arange(len(sample))[:, None]
    starts = np.ones(ordered.shape, bool)
    starts[1:] = ordered[1:] != ordered[:-1]
    equals_before = places - np.maximum.accumulate(starts * places, axis=0)
    equal_pairs = np.sum(2 * equals_before + 1, axis=0, where=ordered != 0)
    # The chance that two values of a column are equal, given that neither is zero.
    alike = np.maximum(equal_pairs, 1) / np.maximum(np.count_nonzero(sample, axis=0), 1) ** 2
    filled = nonzero / rows
    return rows * (rows - 1) / 2 * float(np.prod((1 - filled) ** 2 + filled**2 * alike))


def _beyond_chance(
    repeated: Array, counts: Array, terms: Array, nonzero: Array, rows: int
) -> Array:
    """A mask of the repeated rows that are copies: the uncommon ones, if they repeat too often."""
    random = np.random.default_rng(0)
    reference = _independent_hashes(terms, nonzero, rows, random)
    uncommon = _occurrences(repeated, reference) < _COMMON
    by_chance, chance_counts = _repeats(_independent_hashes(terms, nonzero, rows, random))
    expected = np.sum(chance_counts[_occurrences(by_chance, reference) < _COMMON] - 1)
    observed = np.sum(counts[uncommon] - 1)
    return uncommon & (observed > 1.5 * expected + 5 * np.sqrt(expected + 1))


def _independent_hashes(
    terms: Array, nonzero: Array, rows: int, random: np.random.Generator
) -> Array:
    """The sorted hashes of random rows. `terms` are what the sampled cells add to a hash."""
    hashes = np.zeros(rows, np.uint64)
    for column in np.flatnonzero(nonzero).tolist():
        seen, count = terms[terms[:, column] != 0, column], int(nonzero[column])
        if not len(seen):
            seen = random.integers(2**64, size=1, dtype=np.uint64)
        # Shuffled, and not drawn with replacement, which would add repeats of its own.
        hashes[random.choice(rows, count, replace=False)] += np.resize(seen, count)
    hashes.sort()
    return hashes


def _first_copies(hashes: Array, repeated: Array) -> Array:
    firsts = np.arange(len(hashes), dtype=np.min_scalar_type(-len(hashes)))
    earliest = np.full(len(repeated), len(hashes) - 1, firsts.dtype)
    for start in range(0, len(hashes), _BAND_ROWS):
        band, own = hashes[start : start + _BAND_ROWS], firsts[start : start + _BAND_ROWS]
        places = np.minimum(np.searchsorted(repeated, band), len(repeated) - 1)
        copies = repeated[places] == band
        np.minimum.at(earliest, places[copies], own[copies])
        own[copies] = earliest[places[copies]]
    return firsts
