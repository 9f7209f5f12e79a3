"""Which rows train and which test in each split, and which rows must stay together."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError
from dimpipe.learners.target import Target

# Groups that share copies of a row are merged, unless one would then hold more rows than this.
_LARGEST_JOINED_SHARE = 0.5
_INNER_FOLDS, _ROWS_FOR_ONE_INNER_SPLIT = 3, 2000


@dataclass(frozen=True, eq=False)
class Folds:
    """Rows fall into parts, and each split trains on some parts and tests on others.

    So a summary of each part, from one pass, serves every split.
    """

    part: Array
    """Each row's part."""
    train: Array
    """Splits x parts, true where the split trains on the part."""
    test: Array

    @classmethod
    def holding_out(cls, tested: Array) -> Self:
        return cls(tested.astype(np.int8), np.array([[True, False]]), np.array([[False, True]]))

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

    def training(self, split: int) -> Array:
        """A mask of the rows that this split trains on."""
        return self.train[split][self.part]

    def testing(self, split: int) -> Array:
        return self.test[split][self.part]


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

    def units(self, least: int) -> tuple[Array | None, Array, Array]:
        """The units that a splitter deals out: single rows, or groups and copies of one row.

        Returns each row's unit (None if units are single rows), and each unit's size and class.
        A group counts for the class of which it holds the
        largest share, so that those with a rare class are spread even if it is their minority.
        """
        classes = np.zeros(self.rows, np.int8)
        if self.target is not None and self.target.n_classes:
            classes = self.target.values
        if self.groups is None:
            self._require(self.rows, least, "rows", "sample(s)")
        if (group := linked_units(self.groups, self.duplicates)) is None:
            return None, np.ones(self.rows, np.int8), classes
        sizes = np.bincount(group)
        if self.groups is not None:
            self._require(len(sizes), least, "groups", "group(s)")
        self._require(len(sizes), 2, "different rows", "sample(s)")
        if not classes.any():
            return group, sizes, np.zeros(len(sizes), np.int8)
        span = int(classes.max()) + 1
        pairs, counts = np.unique(group * span + classes, return_counts=True)
        shares = counts / np.bincount(classes)[pairs % span]
        # In rising order of share, so that the last write for a group is its leading class.
        pairs = pairs[np.argsort(shares, kind="stable")]
        leading = np.empty(len(sizes), classes.dtype)
        leading[pairs // span] = pairs % span
        return group, sizes, leading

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


def group_codes(labels: Array) -> Array:
    """Each label's index among the distinct labels."""
    names = labels.astype(str) if labels.dtype == object else labels
    return np.unique(names, return_inverse=True)[1]


def linked_units(groups: Array | None, duplicates: Array | None) -> Array | None:
    """A number from 0 for each row, shared by rows of one group and by copies. None if neither."""
    if duplicates is None:
        return None if groups is None else group_codes(groups)
    # Renumber from 0 without gaps, since rows may have been filtered.
    copies = (np.cumsum(np.bincount(duplicates) > 0) - 1)[duplicates]
    if groups is None:
        return copies
    joined = join_groups(group := group_codes(groups), copies)
    return group if joined is None else joined


def join_groups(group: Array, copies: Array) -> Array | None:
    """Groups that hold copies of one row become one. None if that would join most of the rows."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count, home = int(group.max()) + 1, np.empty(int(copies.max()) + 1, group.dtype)
    home[copies] = group
    away = np.flatnonzero(home[copies] != group)
    links = coo_array((np.ones(len(away), bool), (group[away], home[copies[away]])), (count, count))
    joined = connected_components(links, directed=False)[1].astype(np.intp)[group]
    largest = max(_LARGEST_JOINED_SHARE * len(group), np.bincount(group).max())
    return joined if np.bincount(joined).max() <= largest else None
