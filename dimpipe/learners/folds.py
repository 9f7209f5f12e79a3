"""Which rows train and which test in each split, and which rows must stay together."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError
from dimpipe.learners.target import Target, class_codes
from dimpipe.stats.repeats import linked_groups, repeated_hashes
from dimpipe.storage.labels import (
    StoredLabels,
    hashed,
    is_long,
    mapped_labels,
    span_of,
    stacked,
    sum_bands,
)
from dimpipe.storage.masks import count_true, selected, thinned, true_rows
from dimpipe.storage.tally import Tally, coded, tally

# Groups that share copies of a row are merged, unless one would then hold more rows than this.
_LARGEST_JOINED_SHARE = 0.5
_INNER_FOLDS, _ROWS_FOR_ONE_INNER_SPLIT = 3, 2000


@dataclass(frozen=True, eq=False)
class Folds:
    """Rows fall into parts, and each split trains on some parts and tests on others.

    So a summary of each part, from one pass, serves every split.
    """

    part: Array
    """Each row's part. Of many rows, a lazy vector."""
    train: Array
    """Splits x parts, true where the split trains on the part."""
    test: Array

    @classmethod
    def holding_out(cls, tested: Array) -> Self:
        part = mapped_labels(partial(np.asarray, dtype=np.int8), tested)
        return cls(part, np.array([[True, False]]), np.array([[False, True]]))

    def with_inner_splits(self, seed: int) -> Self:
        """This one split, followed by splits of its training rows alone, for tuning."""
        training = self.training(0)
        part = np.full(len(training), _INNER_FOLDS, np.int8)
        part[training] = np.random.default_rng(seed).permutation(training.sum()) % _INNER_FOLDS
        inner = _INNER_FOLDS if training.sum() < _ROWS_FOR_ONE_INNER_SPLIT else 1
        # The last part is the outer test set. Split 0 tests it, and no split trains on it.
        test = np.eye(_INNER_FOLDS + 1, dtype=bool)[[-1, *range(inner)]]
        return type(self)(part, ~test & ~test[0], test)

    def __len__(self) -> int:
        return len(self.train)

    @property
    def parts(self) -> int:
        return self.train.shape[1]

    def rows_in(self, parts: Array) -> Any:
        """A mask of the rows in these parts, such as `train[split]`. It is lazy if `part` is."""
        return mapped_labels(parts.take, self.part)

    def training(self, split: int) -> Array:
        """A mask of the rows that this split trains on, in memory."""
        return np.asarray(self.rows_in(self.train[split]))

    def testing(self, split: int) -> Array:
        return np.asarray(self.rows_in(self.test[split]))


@dataclass(frozen=True, eq=False)
class Labels:
    """What a splitter knows of the rows."""

    name: str
    rows: int
    target: Target | None
    groups: Array | None
    seed: int
    duplicates: Array | None = None
    counted: Array | None = None
    """If rows of zero weight were left out, a mask of these rows among all that were given."""

    @classmethod
    def of(cls, data: Dataset, target: Target | None, seed: int) -> Self:
        rows = data.shape[0]
        return cls(data.name, rows, target, data.groups, seed, data.duplicates, data.counted)

    @property
    def classes(self) -> Any:
        return class_codes(self.rows, self.target)

    @cached_property
    def keys(self) -> Any:
        return unit_keys(self.groups, self.duplicates)

    @cached_property
    def has_many_units(self) -> bool:
        """Whether there are too many of the `units` to list them."""
        return is_long(self.rows) and (self.keys is None or self._key_counts is None)

    @cached_property
    def _key_counts(self) -> Tally | None:
        return tally(self.keys)

    def units(self, least: int) -> tuple[Array | None, Array, Array]:
        """The units that a splitter deals out: single rows, or groups and copies of one row.

        Returns each row's unit (None if units are single rows), and each unit's size and class.
        A group counts for the class of which it holds the
        largest share, so that those with a rare class are spread even if it is their minority.
        """
        classes, group = self.classes, self.keys
        if self.groups is None:
            self._require(self.rows, least, "rows", "sample(s)")
        if group is None:
            return None, np.ones(self.rows, np.int8), classes[:]
        if is_long(self.rows):
            found = self._key_counts or Tally.of(group[:])
            group, sizes = mapped_labels(found.values.searchsorted, group), found.counts
        else:
            sizes = np.bincount(group)
        if self.groups is not None:
            self._require(len(sizes), least, "groups", "group(s)")
        self._require(len(sizes), 2, "different rows", "sample(s)")
        if self.target is None or not (span := self.target.n_classes):
            return group, sizes, np.zeros(len(sizes), np.int8)
        cells = sum_bands(partial(_count_pairs, span), group, classes)
        pairs = cells.values
        shares = cells.counts / np.bincount(pairs % span, cells.counts)[pairs % span]
        # In rising order of share, so that the last write for a group is its leading class.
        pairs = pairs[np.argsort(shares, kind="stable")]
        leading = np.empty(len(sizes), classes.dtype)
        leading[pairs // span] = pairs % span
        return group, sizes, leading

    def runs(self, least: int) -> Any:
        """The row at which each group starts, or each row without groups, and last, their end."""
        if self.groups is None:
            self._require(self.rows, least, "rows", "sample(s)")
            return StoredLabels(np.arange, self.rows + 1)
        keys = mapped_labels(_odd, unit_keys(self.groups, None))
        earlier, later = span_of(keys, 0, self.rows - 1), span_of(keys, 1, self.rows)
        starts = stacked([np.ones(1, bool), mapped_labels(np.not_equal, earlier, later)])
        if len(repeated_hashes(selected(keys, starts))):
            raise DataError(
                f"{self.name}: ordered folds need each group's rows to be together, but "
                'groups are interleaved. Remove "groups", or use shuffled folds.'
            )
        self._require(count_true(starts), least, "groups", "group(s)")
        return stacked([true_rows(starts), np.array([self.rows])])

    def shuffled(self, classes: Array) -> Array:
        """The units' numbers, sorted by class and shuffled within each."""
        order = np.arange(len(classes), dtype=np.min_scalar_type(len(classes)))
        np.random.default_rng(self.seed).shuffle(order)
        return order[np.argsort(classes[order], kind="stable")] if classes.any() else order

    def _require(self, found: int, least: int, plural: str, counted: str) -> None:
        if found < least:
            raise DataError(
                f"{self.name}: these folds need at least {least} {plural}, but found {found} "
                f'{counted}. Lower "cv".'
            )


def _count_pairs(span: int, group: Array, classes: Array) -> Tally:
    return Tally.of(group * span + classes)


def _odd(keys: Array) -> Array:
    """Keys of which none is 0."""
    return keys.astype(np.uint64) * np.uint64(2) + np.uint64(1)


def group_codes(labels: Any) -> Array:
    """Each label's index among the distinct labels."""
    if labels.dtype != object:
        return np.unique(labels[:], return_inverse=True)[1]
    labels = coded(labels[:])
    names = np.array(list(map(str, labels.levels.tolist())), np.dtypes.StringDType())
    return np.unique(names, return_inverse=True)[1][labels.codes[:]]


def unit_keys(groups: Any, duplicates: Any) -> Any:
    """As `linked_units`; but of many rows, a lazy hash."""
    if groups is not None and is_long(len(groups)):
        joined = None if duplicates is None else joined_groups(groups, duplicates)
        return hashed(groups) if joined is None else joined
    if duplicates is not None and is_long(len(duplicates)):
        return duplicates if duplicates.dtype == np.uint64 else hashed(duplicates)
    return linked_units(groups, duplicates)


def linked_units(groups: Array | None, duplicates: Array | None) -> Array | None:
    """A number from 0 for each row, shared by rows of one group and by copies. None if neither."""
    if duplicates is None:
        return None if groups is None else group_codes(groups)
    if groups is None:
        return group_codes(duplicates)
    joined = _join_codes(group := group_codes(groups), group_codes(duplicates))
    return group if joined is None else joined


def joined_groups(groups: Any, duplicates: Any) -> Any:
    """A key for each row, the same in groups that hold copies of one row.

    None if that would join most of the rows, or take more links than may be held.
    """
    if not is_long(len(groups)):
        return _join_codes(group_codes(groups), group_codes(duplicates))
    keys = hashed(groups)
    if (links := linked_groups(unit_keys(None, duplicates), keys)) is None:
        return None
    if not len(links):
        return keys
    linked, ends = np.unique(links, return_inverse=True)
    components = _components(ends.flat[::2], ends.flat[1::2], len(linked))
    leaders = linked[np.unique(components, return_index=True)[1]][components]
    relabel, sample = partial(_replaced, linked, leaders), selected(keys, thinned(len(keys)))[:]
    if _joins_most(group_codes(sample), group_codes(relabel(sample))):
        return None
    return mapped_labels(relabel, keys)


def _replaced(old: Array, new: Array, keys: Array) -> Array:
    places = np.minimum(old.searchsorted(keys), len(old) - 1)
    return np.where(old[places] == keys, new[places], keys)


def _join_codes(group: Array, copies: Array) -> Array | None:
    home = np.empty(int(copies.max()) + 1, group.dtype)
    home[copies] = group
    away = np.flatnonzero(home[copies] != group)
    joined = _components(group[away], home[copies[away]], int(group.max()) + 1)[group]
    return None if _joins_most(group, joined) else joined


def _components(first: Array, second: Array, count: int) -> Array:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(first), bool), (first, second)), (count, count))
    return connected_components(links, directed=False)[1].astype(np.intp)


def _joins_most(group: Array, joined: Array) -> bool:
    largest = max(_LARGEST_JOINED_SHARE * len(group), np.bincount(group).max())
    return bool(np.bincount(joined).max() > largest)
