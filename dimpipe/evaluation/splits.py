"""The training and test rows of each split, which are the same for every candidate."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.base.step import Step
from dimpipe.data.alignment import Features
from dimpipe.data.dataset import Dataset
from dimpipe.engine.session import holding, reserving
from dimpipe.errors import DataError, listing
from dimpipe.evaluation.options import Evaluate
from dimpipe.learners.folds import Folds, Labels
from dimpipe.learners.splitters import Splitter
from dimpipe.learners.target import Target, is_whole, sample_mask
from dimpipe.stats.class_sums import ClassSums
from dimpipe.storage.labels import is_long, stacked
from dimpipe.storage.masks import selected
from dimpipe.units import counted


@dataclass(frozen=True, eq=False)
class TrainTestSplit:
    """The two sides of one split, as the steps fitted so far have transformed them."""

    train: Dataset
    test: Dataset
    target: Target | None
    """The target of the training rows, followed by that of the test rows."""
    raw_test: Dataset | None = None
    """The test rows before any step. Only scoring by fidelity keeps them."""
    fitted: tuple[Step, ...] = ()

    @property
    def datasets(self) -> list[Dataset]:
        return [one for one in (self.train, self.test, self.raw_test) if one is not None]

    def with_rows(self, train: Dataset, test: Dataset, steps: Sequence[Step] = ()) -> Self:
        """The split with these as its sides, which these further steps have produced."""
        split = replace(self, train=train, test=test, fitted=(*self.fitted, *steps))
        if not any(step.drops_rows for step in steps):
            return split
        left = self.train.rows_left_in(train), self.test.rows_left_in(test)
        target = self.target and self.target.of_rows(stacked(left))
        return replace(
            split, target=target, raw_test=self.raw_test and self.raw_test.select_rows(left[1])
        )

    def transformed(self, steps: Sequence[Step]) -> Self:
        return self.with_rows(transform(steps, self.train), transform(steps, self.test), steps)

    def truncated(self, size: int) -> Self:
        """The split as if its last step had been fitted at a smaller size; 0 changes nothing."""
        if not size:
            return self
        *earlier, last = self.fitted
        columns = last.leading_columns(size)
        train, test = self.train.select_columns(columns), self.test.select_columns(columns)
        return replace(self, train=train, test=test, fitted=(*earlier, last.truncated(size)))

    def subsampled(self, max_rows: int | None, seed: int) -> Self:
        """A stratified sample of each side, so that scores keep their meaning."""
        n_train, n_test = self.train.shape[0], self.test.shape[0]
        if max_rows is None or max_rows >= max(n_train, n_test):
            return self

        def target_of(rows: slice | Array) -> Target | None:
            return self.target.of_rows(rows) if self.target else None

        in_train = sample_mask(n_train, target_of(slice(n_train)), max_rows, seed)
        in_test = sample_mask(n_test, target_of(slice(n_train, None)), max_rows, seed)
        target = target_of(stacked([in_train, in_test]))
        return type(self)(self.train.select_rows(in_train), self.test.select_rows(in_test), target)


def transform(steps: Sequence[Step], data: Dataset) -> Dataset:
    for step in steps:
        data = step.transform_dataset(data)
    return data


@dataclass(frozen=True, eq=False)
class Splits:
    """An evaluation's splits: the `folds` of `data`, or else one split with a separate `test`."""

    data: Dataset
    folds: Folds | None
    test: Dataset | None
    target: Target | None
    """The target of `data`, followed by that of any separate test rows."""
    keeps_raw_test: bool
    method: str
    """Such as "5 folds"."""
    findings: list[str]
    splitter: Splitter | None

    @classmethod
    def of(cls, options: Evaluate, data: Dataset, test: Dataset | None, seed: int) -> Self:
        data = data.counted_rows()
        test = _with_columns_of(data, test).counted_rows() if test else None
        learner = options.learner_for(data)
        target = learner.target(data, options.scoring, options.task) if learner else None
        findings, splitter = [], None
        if target is not None and is_whole(data.target):
            kind = counted(target.n_classes, "class") if target.n_classes else "numbers"
            findings.append(f"the target is read as {kind}")
        if test is None:
            splitter = options.splitter(data, target)
            folds, method = splitter.folds(Labels.of(data, target, seed)), splitter.describe()
            findings += splitter.findings(data)
        else:
            folds, method = None, f"the {counted(test.shape[0], 'row')} of {test.name}"
            if learner and target:
                target = target.followed_by(test, learner.label)
        return cls(data, folds, test, target, learner is None, method, findings, splitter)

    @property
    def ordered(self) -> bool:
        """Whether the rows are taken in their order, and not drawn at random."""
        return self.splitter is not None and not self.splitter.shuffles

    def redrawn(self, seed: int) -> Self:
        """The same kind of folds, by another seed."""
        assert self.splitter is not None
        return replace(self, folds=self.splitter.folds(Labels.of(self.data, self.target, seed)))

    def __len__(self) -> int:
        return len(self.folds) if self.folds else 1

    def split(self, number: int) -> TrainTestSplit:
        train, test, target = self.data, self.test, self.target
        if self.folds is not None:
            folds = self.folds
            masks = [folds.rows_in(parts[number]) for parts in (folds.train, folds.test)]
            train, test = (self.data.select_rows(mask) for mask in masks)
            if target is not None:
                target = replace(
                    target, values=stacked([selected(target.values, on) for on in masks])
                )
        assert test is not None
        return TrainTestSplit(train, test, target, test if self.keeps_raw_test else None)

    @property
    def datasets(self) -> list[Dataset]:
        return [self.data] if self.test is None else [self.data, self.test]

    @contextmanager
    def held(self) -> Iterator[None]:
        """Count the input against the budget, with the copies of its labels that a split makes."""
        source = self.data.source
        labels = self.data.held_bytes - source.resident_bytes - source.reader_bytes
        targets = 0 if self.target is None else 2 * self.target.values.nbytes
        masks = 0 if is_long(self.data.shape[0]) else 3 * self.data.shape[0]
        with holding(*self.datasets), reserving(labels + targets + masks):
            yield

    def check_classes(self) -> None:
        """Refuse a separate test input that names its classes in some other way."""
        if self.test is None or self.target is None or not self.target.n_classes:
            return
        n_train, target = self.data.shape[0], self.target
        assert target.classes is not None
        sides = (target.of_rows(rows).values for rows in (slice(n_train), slice(n_train, None)))
        counts = (ClassSums.of(side, None, target.n_classes).rows for side in sides)
        known, found = (target.classes[one > 0] for one in counts)
        if not np.isin(found, known).any():
            raise DataError(
                f"{self.test.name}: its classes, {listing(found)}, are none of those of training, "
                f'{listing(known)}. Check its "target".'
            )


def _with_columns_of(data: Dataset, test: Dataset) -> Dataset:
    test = Features.of(data, data.name).taken_from(test)
    if test.shape[1] != data.shape[1]:
        raise DataError(
            f"{test.name} has {counted(test.shape[1], 'column')}, but {data.name} has "
            f"{data.shape[1]:,}. The test rows need the columns of the input."
        )
    return test
