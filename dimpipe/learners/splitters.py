"""The kinds of cross-validation. A draw depends on the seed and the labels, never on chunks."""

from functools import partial
from numbers import Integral
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from dimpipe.arrays.core import Array
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError, JobError
from dimpipe.learners.folds import Folds, Labels, joined_groups
from dimpipe.learners.long_folds import parts_by_hash, stratified_mask, stratified_parts
from dimpipe.params import Choice, Count, Fraction, Natural, OneOf, doc
from dimpipe.stats.duplicates import count_copies
from dimpipe.storage.labels import is_long, mapped_labels, persisted
from dimpipe.storage.masks import repeated


class Splitter(Choice):
    shuffles: ClassVar[bool] = True
    """Whether it draws the rows at random, with copies of a row together."""

    def findings(self, data: Dataset) -> list[str]:
        """What a summary says of the rows that are copies of others."""
        if data.duplicates is None or not self.shuffles:
            return []
        if not (copies := count_copies(data.duplicates)):
            return []
        kept, long = "share a fold", is_long(data.shape[0])
        if data.groups is not None and joined_groups(data.groups, data.duplicates) is None:
            kept = "link most groups, so folds follow the groups alone"
        count = f"{'about ' * long}{copies:,} of {data.shape[0]:,}"
        return [f"identical rows {kept}: {count} repeat an earlier one"]

    def folds(self, labels: Labels) -> Folds:
        raise NotImplementedError

    def describe(self) -> str:
        raise NotImplementedError


# Assigning groups one by one is slow, so only the largest are: overall, and of each class.
_PLACED_SINGLY, _PLACED_SINGLY_PER_FOLD = 2000, 4

Splits = Annotated[Count, Field(ge=2, le=10_000), doc("How many folds.")]


class Shuffled(Splitter, title="shuffled"):
    """Folds drawn by the seed, stratified for classes; rows of one group share a fold."""

    n_splits: Splits = 5

    def folds(self, labels: Labels) -> Folds:
        count = self.n_splits
        if labels.has_many_units and labels.keys is None:
            part = stratified_parts(labels.classes, count, labels.seed)
        elif labels.has_many_units:
            part = parts_by_hash(labels.keys, np.arange(1, count) / count, labels.seed)
        else:
            group, sizes, classes = labels.units(count)
            count = min(count, len(sizes))  # leave-one-out has fewer folds if rows have copies
            order = labels.shuffled(classes)
            if group is None:
                part = np.empty(len(order), np.min_scalar_type(-count))
                part[order] = np.resize(np.arange(count, dtype=part.dtype), len(order))
            else:
                part = _of_rows(_balanced_folds(order, sizes, classes, count), group)
        tested = np.eye(count, dtype=bool)
        return Folds(part, ~tested, tested)

    def describe(self) -> str:
        return f"{self.n_splits} folds"


def _of_rows(parts: Array, group: Any) -> Any:
    """Each row's part, from those of the units."""
    return parts if group is None else persisted(mapped_labels(parts.take, group))


def _balanced_folds(order: Array, sizes: Array, classes: Array, count: int) -> Array:
    """A fold for each group, so that the folds have about as many rows of each class.

    The largest groups go one by one to the fold that has least of their class. The rest, in their
    random `order`, then fill each fold up to the same level.
    """
    part = np.empty(len(order), np.min_scalar_type(-count))
    largest_first = order[np.argsort(-sizes[order], kind="stable")]
    by_class = largest_first[np.argsort(classes[largest_first], kind="stable")]
    edges = np.cumsum(np.bincount(classes))[:-1]
    singly = np.zeros(len(order), bool)
    singly[largest_first[:_PLACED_SINGLY]] = True
    for members in np.split(by_class, edges):
        singly[members[: _PLACED_SINGLY_PER_FOLD * count]] = True
    filled, totals, rows = np.zeros((len(edges) + 1, count)), np.zeros(count), int(sizes.sum())
    for unit in largest_first[singly[largest_first]]:
        crowding = filled[classes[unit]] * (rows + 1) + totals
        part[unit] = fold = crowding.argmin()
        filled[classes[unit], fold] += sizes[unit]
        totals[fold] += sizes[unit]
    for held, members in zip(filled, np.split(order, edges), strict=True):
        rest = members[~singly[members]]
        if not len(rest):
            continue
        ends = np.cumsum(sizes[rest])
        level = np.min((ends[-1] + np.cumsum(np.sort(held))) / np.arange(1, count + 1))
        room = np.maximum(level - held, 0)
        part[rest] = np.searchsorted(np.cumsum(room)[:-1], ends - sizes[rest] / 2)
    return part


class Holdout(Splitter, title="holdout"):
    """One held-out part, drawn as folds are."""

    test_size: Annotated[Fraction, doc("The share of the rows to hold out.")] = 0.2

    def folds(self, labels: Labels) -> Folds:
        if labels.has_many_units and labels.keys is None:
            return Folds.holding_out(stratified_mask(labels.classes, self._quotas, labels.seed))
        if labels.has_many_units:
            cut = np.array([1 - self.test_size])
            return Folds.holding_out(parts_by_hash(labels.keys, cut, labels.seed))
        group, sizes, classes = labels.units(2)
        order = labels.shuffled(classes)
        # Evenly spaced units of an order that is sorted by class make a stratified sample.
        wanted = min(max(round(self.test_size * len(order)), 1), len(order) - 1)
        drawn = np.zeros(len(sizes), bool)
        drawn[(2 * np.arange(wanted) + 1) * len(order) // (2 * wanted)] = True
        _keep_every_class(drawn, np.bincount(classes))
        tested = np.empty_like(drawn)
        tested[order] = drawn
        return Folds.holding_out(_of_rows(tested, group))

    def describe(self) -> str:
        return f"a {100 * self.test_size:g}% holdout"

    def _quotas(self, sizes: Array) -> Array:
        """Each class's share, such that it trains, and is tested if it has two rows."""
        return np.minimum(np.maximum(np.rint(self.test_size * sizes), 1), np.maximum(sizes - 1, 0))


def _keep_every_class(tested: Array, counts: Array) -> None:
    """Trade units until each class trains, and is tested if the holdout has room for it.

    `tested` is a mask over units that are sorted by class, and `counts` are the classes' sizes.
    """
    counts = counts[counts > 0]
    starts = np.cumsum(counts) - counts
    drawn = np.add.reduceat(tested, starts, dtype=np.intp)
    most = counts - 1
    if not most.any():
        return
    total = min(drawn.sum(), most.sum())
    least = np.minimum(most, 1 if total >= np.count_nonzero(most) else 0)
    quotas, shares = np.clip(drawn, least, most), total * counts / counts.sum()
    while quotas.sum() > total:
        quotas[np.where(quotas > least, quotas - shares, -np.inf).argmax()] -= 1
    while quotas.sum() < total:
        quotas[np.where(quotas < most, shares - quotas, -np.inf).argmax()] += 1
    for at in np.flatnonzero(quotas != drawn):
        tested[starts[at] : starts[at] + counts[at]] = np.arange(counts[at]) < quotas[at]


class PerClass(Splitter, title="per_class"):
    """The same number of rows of each class, or of groups if there are any, held out."""

    per_class: Annotated[Count, doc("How many of each class to hold out.")]

    def folds(self, labels: Labels) -> Folds:
        if labels.target is None or labels.target.classes is None:
            raise DataError(f"{labels.name}: per_class needs a target of classes. Give a fraction.")
        if labels.has_many_units and labels.keys is None:
            quotas_of = partial(self._quotas, labels)
            return Folds.holding_out(stratified_mask(labels.classes, quotas_of, labels.seed))
        group, _, classes = labels.units(2)
        counts = np.bincount(classes, minlength=labels.target.n_classes)
        self._quotas(labels, counts)
        starts = np.cumsum(counts) - counts
        tested = np.zeros(len(classes), bool)
        tested[labels.shuffled(classes)[starts[:, None] + np.arange(self.per_class)]] = True
        return Folds.holding_out(_of_rows(tested, group))

    def describe(self) -> str:
        return f"{self.per_class} of each class held out"

    def _quotas(self, labels: Labels, sizes: Array) -> Array:
        """How many to hold out of classes with so many units. Raises if any has too few."""
        assert labels.target is not None and labels.target.classes is not None
        if sizes.min() <= self.per_class:
            unit = "rows" if labels.duplicates is None else "different rows"
            unit = unit if labels.groups is None else "groups"
            raise DataError(
                f'{labels.name}: class "{labels.target.classes[sizes.argmin()]}" has only '
                f"{sizes.min()} {unit}, so holding out "
                f"{self.per_class} leaves none to train on. Lower per_class."
            )
        return np.full(len(sizes), self.per_class)


class Ordered(Splitter, title="ordered"):
    """For time series: each fold trains on all the rows before those that it tests."""

    shuffles = False

    n_splits: Splits = 5
    gap: Annotated[Natural, doc("Rows (or groups) left out between training and testing.")] = 0

    def folds(self, labels: Labels) -> Folds:
        runs = labels.runs((self.n_splits + 1) * (self.gap + 1))
        units = len(runs) - 1
        size, count = self._tests(units)
        starts = units - size * np.arange(count, 0, -1)
        cuts = np.unique([0, *starts, *(starts - self.gap)])
        lengths = np.diff(runs[np.append(cuts, units)])
        part = repeated(np.arange(len(cuts), dtype=np.int16), lengths)
        starts = starts[:, None]
        return Folds(part, cuts < starts - self.gap, (cuts >= starts) & (cuts < starts + size))

    def describe(self) -> str:
        return f"{self.n_splits} ordered folds"

    def _tests(self, units: int) -> tuple[int, int]:
        """The length of each test span, and how many there are."""
        return units // (self.n_splits + 1), self.n_splits


class Latest(Ordered, title="latest"):
    """A holdout of ordered rows: the last of them."""

    n_splits: Count = 1
    test_size: Fraction

    def describe(self) -> str:
        return f"the last {100 * self.test_size:g}% of the rows"

    def _tests(self, units: int) -> tuple[int, int]:
        return min(max(round(self.test_size * units), 1), units - self.gap - 1), 1


class Given(Splitter, title="given"):
    """A scikit-learn splitter, or pairs of training and test rows. A saved model only names it."""

    shuffles = False

    splitter: Annotated[Any, Field(exclude=True)] = None

    def folds(self, labels: Labels) -> Folds:
        splits = self.splitter
        if splits is None:
            raise JobError('cv: "given" stands for a splitter that was not saved. Set cv again.')
        # A list numbers the rows as they were given, with any whose weight is zero.
        counted = None if hasattr(splits, "split") else labels.counted
        if hasattr(splits, "split"):
            target = None if labels.target is None else labels.target.labels
            groups = None if labels.groups is None else labels.groups[:]
            splits = splits.split(np.empty((labels.rows, 0)), target, groups)
        # A part is a set of rows with one role (0 unused, 1 train, 2 test) in every split so far.
        part, roles = np.zeros(labels.rows, np.intp), np.zeros((0, 1), np.int8)
        for train, test in splits:
            role = np.zeros(labels.rows if counted is None else len(counted), np.int8)
            try:
                role[train], role[test] = 1, 2
            except IndexError:
                raise JobError(
                    f"cv: splits must hold row numbers under {len(role):,}. With max_rows or "
                    "evaluate, pass a splitter and not a list."
                ) from None
            counts = [np.count_nonzero(role == one) for one in (1, 2)]
            role = role if counted is None else role[counted]
            if counts != [len(train), len(test)] or not all((role == one).any() for one in (1, 2)):
                raise JobError("cv: each split needs training and test rows, with no row twice.")
            cut = 3 * part + role
            present = np.bincount(cut) > 0
            kinds, part = np.flatnonzero(present), (np.cumsum(present) - 1)[cut]
            roles = np.vstack([roles[:, kinds // 3], (kinds % 3).astype(np.int8)])
        if not len(roles):
            raise JobError("cv gave no splits. Pass a splitter or a list, not a spent generator.")
        return Folds(part.astype(np.min_scalar_type(-roles.shape[1])), roles == 1, roles == 2)

    def describe(self) -> str:
        return "the given splits"


def _shorthand(value: Any) -> Any:
    if isinstance(value, Integral) or (isinstance(value, str) and value.lstrip("-").isdigit()):
        return {"shuffled": {"n_splits": value}}
    if value == {"given": {}}:
        return Given()
    if isinstance(value, list | tuple) and all(isinstance(pair, tuple) for pair in value):
        return Given(splitter=value)
    return Given(splitter=value) if hasattr(value, "get_n_splits") else value


CrossValidation = Annotated[
    Any,
    OneOf("kind of folds", Shuffled, Holdout, Ordered, shorthand=_shorthand, bare="integer"),
]
