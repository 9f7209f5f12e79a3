"""Draws among more rows than may be held: each band of rows draws its own, on a worker."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.storage.hashing import mixed
from dimpipe.storage.labels import BAND, StoredLabels, mapped_labels, persisted, sum_bands

Deal = Callable[[Array, Array], Array]
"""Gives rows their parts, from their classes and their ranks in those."""


def parts_by_hash(hashes: Any, cuts: Array, seed: int) -> Any:
    """Each row's part. The seed turns its hash into a fraction, and `cuts` divide those."""
    # With the seed alone, folds drawn again within the training rows would leave one empty.
    salt = np.random.default_rng([seed, len(hashes)]).integers(2**64, dtype=np.uint64)
    return persisted(mapped_labels(partial(_part_of_hash, salt, cuts), hashes))


def _part_of_hash(salt: np.uint64, cuts: Array, hashes: Array) -> Array:
    parts = cuts.searchsorted(mixed(hashes ^ salt) / 2.0**64)
    return parts.astype(np.min_scalar_type(-len(cuts) - 1))


def stratified_parts(classes: Any, count: int, seed: int) -> Any:
    """Each row's part, of `count` that have the same number of each class, give or take one."""
    before = _class_counts_before(classes)
    starts = np.cumsum(before[-1]) - before[-1]
    return _dealt(partial(_in_turn, starts, count), classes, before, seed)


def _in_turn(starts: Array, count: int, classes: Array, ranks: Array) -> Array:
    return ((starts[classes] + ranks) % count).astype(np.min_scalar_type(-count))


def stratified_mask(classes: Any, quotas_of: Callable[[Array], Array], seed: int) -> Any:
    """A mask of exactly as many rows of each class as `quotas_of` gives for their sizes."""
    before = _class_counts_before(classes)
    shares = quotas_of(before[-1]) / np.maximum(before[-1], 1)
    # Away from the ends, so that rounding cannot change a count.
    phases = np.random.default_rng(seed).uniform(0.01, 0.99, len(shares))
    return _dealt(partial(_evenly_spaced, shares, phases), classes, before, seed)


def _evenly_spaced(shares: Array, phases: Array, classes: Array, ranks: Array) -> Array:
    share, phase = shares[classes], phases[classes]
    return np.floor((ranks + 1) * share + phase) > np.floor(ranks * share + phase)


def _class_counts_before(classes: Any) -> Array:
    """The rows of each class before each band, and last, in all."""
    each = sum_bands(_class_counts, classes)
    before = np.zeros((len(each) + 1, max(map(len, each))), np.int64)
    for row, counts in zip(before[1:], each, strict=True):
        row[: len(counts)] = counts
    return np.cumsum(before, axis=0, out=before)


def _class_counts(classes: Array) -> list[Array]:
    return [np.bincount(classes).astype(np.int32)]


def _dealt(deal: Deal, classes: Any, before: Array, seed: int) -> Any:
    return persisted(StoredLabels(partial(_read_dealt, deal, classes, before, seed), len(classes)))


def _read_dealt(deal: Deal, classes: Any, before: Array, seed: int, start: int, stop: int) -> Array:
    """A class's rows are ranked band after band, and within a band at random."""
    parts = []
    for band in range(start // BAND, -(-stop // BAND)):
        codes, counts = classes[band * BAND : (band + 1) * BAND], before[band + 1] - before[band]
        order = np.random.default_rng([seed, band]).permutation(len(codes))
        order = order[np.argsort(codes[order], kind="stable")]
        ranks = np.arange(len(codes)) + (before[band + 1] - np.cumsum(counts)).repeat(counts)
        dealt = deal(np.arange(len(counts)).repeat(counts), ranks)
        parts.append(np.empty_like(dealt))
        parts[-1][order] = dealt
    return np.concatenate(parts)[start % BAND :][: stop - start]
