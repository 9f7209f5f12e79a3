"""A target as learners use it: classes as codes, or numbers."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal, Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.ranges import LARGEST_VALUE
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError
from dimpipe.learners.long_folds import stratified_mask
from dimpipe.params import doc
from dimpipe.stats.sampling import class_quotas, draw_rows, draw_stratified
from dimpipe.storage.labels import held_if_short, is_long, mapped_labels, span_of, stacked
from dimpipe.storage.masks import (
    count_true,
    first_true,
    is_constant,
    mask_of_rows,
    repeated,
    selected,
)
from dimpipe.storage.tally import MOST_LEVELS, coded, places_in, tally
from dimpipe.units import counted

Task = Literal["auto", "classification", "regression"]
TaskParameter = Annotated[
    Task,
    doc(
        "What the target is. auto takes text, and whole numbers that look like codes, for classes."
    ),
]

# Whole numbers may be codes if few values cover many rows, or if nearly every row's is repeated.
_FEW_CLASSES = 20
_MOST_CLASSES = 10_000
_MOST_LONE_ROWS = 0.1
# Fractions are classes only on request, and if they repeat more clearly than that.
_MOST_FRACTIONS, _MOST_LONE_FRACTIONS = 1000, 0.05
# Frequencies can show that values are a quantity only if they differ by at least this factor.
_UNEVEN = 4
# Round values must be favoured by this many standard errors, which takes nine of them.
_HEAPING = 4


@dataclass(frozen=True, eq=False)
class Target:
    values: Array
    """Numbers, or each row's index into `classes`. Of many rows, a lazy vector."""
    classes: Array | None = None

    @classmethod
    def of(cls, data: Dataset, user: str, task: Task = "auto") -> Self:
        """The dataset's target, checked and encoded. `user` names what needs it, for messages."""
        if data.targets is not None:
            raise DataError(
                f"{data.name}: {user} takes one target, but there are {data.targets.shape[1]:,}. "
                "Give it one. Only the step pls takes several, as numbers."
            )
        if data.target is None:
            raise DataError(
                f"{data.name}: {user} requires y to be passed, but the target y is None. "
                'Name the column or array to predict as "target" under "input".'
            )
        labels = _complete(data, data.target)
        numeric = labels.dtype.kind in "iuf"
        if task == "regression" and labels.dtype.kind not in "biuf":
            raise DataError(
                f'{data.name}: {user} needs a numeric target, but it holds text, such as "'
                f'{labels[0]}". Choose a learner or criterion for classes.'
            )
        whole = not numeric or labels.dtype.kind != "f" or _all_whole(labels)
        if task == "regression" or (task == "auto" and not whole):
            return cls._of_numbers(labels)
        if (found := tally(labels)) is None:
            if task == "auto" and numeric:
                return cls._of_numbers(labels)
            raise _continuous(data, user, f"over {MOST_LEVELS:,}")
        classes, counts = found.values, found.counts
        repeats = len(classes) <= _MOST_FRACTIONS and np.mean(counts == 1) <= _MOST_LONE_FRACTIONS
        few = len(classes) <= min(_FEW_CLASSES, max(len(labels) // 2, 2))
        if numeric and task == "auto":
            shown = _many_repeat(counts) and data.task == "classification"
            if not (shown or (few and not _follow_a_curve(counts))):
                return cls._of_numbers(labels)
        elif not (whole or few or repeats):
            raise _continuous(data, user, f"{len(classes):,}")
        return cls(_codes_among(classes, labels), classes)

    @classmethod
    def _of_numbers(cls, labels: Any) -> Self:
        return cls(held_if_short(mapped_labels(partial(np.asarray, dtype=float), labels)))

    @classmethod
    def of_sample(cls, data: Dataset, sample: Dataset, user: str, task: Task) -> Self:
        """The target of a sample, of the kind that all the rows show it to be."""
        whole = cls.of(data, user, task)
        if sample is not data:
            whole = cls.of(sample, user, whole.task)
        return whole.varying(sample)

    def followed_by(self, data: Dataset, user: str) -> Self:
        """This target with that of other rows appended. They may bring new classes."""
        other = self.of(data, user, self.task)
        if self.classes is None:
            return type(self)(stacked([self.values, other.values]))
        assert other.classes is not None
        classes = np.unique(np.concatenate([self.classes, other.classes]))
        sides = [
            mapped_labels(_codes_among(classes, own.astype(classes.dtype)).take, values)
            for own, values in ((self.classes, self.values), (other.classes, other.values))
        ]
        return type(self)(stacked(sides), classes)

    def varying(self, data: Dataset) -> Self:
        """This target, unless it is constant: then it raises."""
        if is_constant(self.values):
            raise DataError(
                f"{data.name}: every row has the same target (one class), so there is nothing to "
                'predict. Check "target".'
            )
        return self

    @property
    def n_classes(self) -> int:
        """0 for numbers."""
        return 0 if self.classes is None else len(self.classes)

    @property
    def task(self) -> Task:
        return "classification" if self.n_classes else "regression"

    @property
    def labels(self) -> Array:
        return self.values[:] if self.classes is None else self.classes[self.values[:]]

    def of_rows(self, rows: Any) -> Self:
        """Of a slice, a mask or some positions."""
        if isinstance(rows, slice):
            return replace(self, values=span_of(self.values, *rows.indices(len(self.values))[:2]))
        return replace(self, values=held_if_short(selected(self.values, rows)))


def several_numbers(data: Dataset) -> Any:
    """The dataset's `targets`. Raises if any is missing."""
    _complete(data, mapped_labels(_largest_in_row, data.targets))
    return data.targets


def _largest_in_row(values: Array) -> Array:
    return np.abs(values).max(axis=1)


def class_codes(rows: int, target: Target | None) -> Any:
    """Each row's class. Without classes, all the rows are of one."""
    if target is not None and target.n_classes:
        return target.values
    return repeated(np.zeros(1, np.int8), [rows])


def sample_mask(rows: int, target: Target | None, count: int, seed: int, floor: int = 1) -> Array:
    """A mask of `count` of the rows. Classes keep their shares, and rare ones `floor` rows."""
    if count >= rows:
        return repeated(np.ones(1, bool), [rows])
    if is_long(rows):
        quotas_of = partial(class_quotas, count=count, floor=floor)
        return stratified_mask(class_codes(rows, target), quotas_of, seed)
    if target is not None and target.n_classes:
        return mask_of_rows(draw_stratified(target.values, count, seed, floor), rows)
    return mask_of_rows(draw_rows(rows, count, seed), rows)


def is_whole(labels: Array | None) -> bool:
    """Whether a target holds whole numbers, which may stand for classes or for themselves."""
    if labels is None or labels.dtype.kind not in "iuf":
        return False
    return labels.dtype.kind != "f" or _all_whole(labels)


def is_ambiguous(labels: Array | None) -> bool:
    """Whether a target's own values cannot say if it is classes or numbers."""
    if labels is not None and labels.dtype.kind == "O" and not isinstance(labels[0], str):
        labels = np.array(labels.tolist())
    if labels is None or not is_whole(labels):
        return False
    if isinstance(labels, np.ndarray) and float(labels.max()) - float(labels.min()) < _FEW_CLASSES:
        return False  # which saves a sort
    if (found := tally(labels)) is None:
        return False
    return _many_repeat(found.counts) and not _heap_on_round_values(found.values, found.counts)


def _heap_on_round_values(values: Array, counts: Array) -> bool:
    """Whether multiples of 5 are commoner than their neighbours, as among prices and stated ages.

    The features would mislead there: rows priced 150 are of another kind than those priced 151.
    Among codes, a value is commoner than both its neighbours at most a third of the time.
    """
    flanked = 1 + np.flatnonzero((values[1:-1] % 5 == 0) & (values[:-2] + 2 == values[2:]))
    peaks = np.count_nonzero(counts[flanked] > np.maximum(counts[flanked - 1], counts[flanked + 1]))
    return bool(3 * peaks - len(flanked) > _HEAPING * np.sqrt(2 * len(flanked)))


def _many_repeat(counts: Array) -> bool:
    lone = np.count_nonzero(counts == 1)
    return _FEW_CLASSES < len(counts) <= _MOST_CLASSES and lone <= _MOST_LONE_ROWS * counts.sum()


def _follow_a_curve(counts: Array) -> bool:
    """Whether neighbouring values are about as common as each other, as ages and counts are.

    The order of codes says nothing of their frequencies, unless they were numbered by size. Von
    Neumann's ratio is then near 1, and below this limit about once in a thousand orders.
    """
    roots = np.sqrt(counts)
    steps = np.diff(roots)
    if counts.max() < _UNEVEN * counts.min() or (steps <= 0).all() or (steps >= 0).all():
        return False
    return bool(
        steps @ steps / (2 * len(roots) * roots.var()) < min(1 - 2.5 / len(roots) ** 0.5, 0.4)
    )


def _continuous(data: Dataset, user: str, count: str) -> DataError:
    return DataError(
        f"{data.name}: {user} needs classes, but the target is continuous, with {count} values. "
        "Choose a method for numbers, such as pls, ridge or f_test."
    )


def _codes_among(classes: Array, labels: Any) -> Any:
    return held_if_short(mapped_labels(partial(places_in, classes), labels))


def _all_whole(values: Any) -> bool:
    return not any(count_true(mapped_labels(_has_fraction, one)) for one in (values[:100], values))


def _has_fraction(values: Array) -> Array:
    return values != np.rint(values)


def _complete(data: Dataset, labels: Any) -> Any:
    """The labels as plain numbers, or as coded text. Raises if any is missing."""
    if getattr(labels, "hashes", None) is not None and tally(labels.hashes) is None:
        raise DataError(
            f"{data.name}: the target has over {MOST_LEVELS:,} different texts, such as "
            f'"{labels[0]}", which are too many to be classes. Check "target".'
        )
    if labels.dtype.kind in "OT":
        labels = coded(labels)
    if labels.dtype.kind not in "OfU":
        return labels
    missing = mapped_labels(_is_missing, labels)
    if count := count_true(missing):
        raise DataError(
            f'{data.place_of(first_true(missing))}: "target" has no value, or is NaN or '
            f"infinite (in {counted(count, 'row')}). Fill it in, or set "
            '"drop_incomplete_rows: true" under "input".'
        )
    if labels.dtype.kind != "O":
        return labels
    return replace(labels, levels=np.array(labels.levels.tolist()))


def _is_missing(labels: Array) -> Array:
    if labels.dtype.kind == "O":
        # A missing value is None, or differs from itself.
        entries = labels.tolist()
        missing = [one is None or (one == one) is not True for one in map(_plain, entries)]
        if any(missing) or (plain := np.array(entries)).dtype.kind == "O":
            return np.array(missing)
        labels = plain
    if labels.dtype.kind == "f":
        return ~((labels < LARGEST_VALUE) & (labels > -LARGEST_VALUE))
    return labels == "" if labels.dtype.kind == "U" else np.zeros(len(labels), bool)


def _plain(entry: Any) -> Any:
    return entry.item() if isinstance(entry, np.generic) else entry
