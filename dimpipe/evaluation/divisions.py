"""The training and test rows of an evaluation, and a learner's score on one such division."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dimpipe.algorithms.sampling import draw_rows
from dimpipe.algorithms.table import Rows
from dimpipe.core.alignment import Features
from dimpipe.core.dataset import Dataset
from dimpipe.core.layout import Access
from dimpipe.errors import DataError, listing
from dimpipe.evaluation.options import Evaluate
from dimpipe.learners.folds import Folds, Labels
from dimpipe.learners.problem import Problem
from dimpipe.learners.target import Target
from dimpipe.units import counted


@dataclass(frozen=True)
class Outcome:
    """Of one division."""

    score: float
    correct: float
    """NaN unless classes were counted."""
    total: int
    n_features: int


@dataclass(frozen=True, eq=False)
class Division:
    """Steps are fitted on `train` and applied to both; `with_rows` then holds what they gave."""

    train: Dataset
    test: Dataset
    target: Target | None
    """Of the training rows, and then the test rows."""

    def with_rows(self, train: Dataset, test: Dataset) -> Self:
        return replace(self, train=train, test=test)

    def at_most(self, rows: int | None, seed: int) -> Self:
        if rows is None or rows >= max(self.train.shape[0], self.test.shape[0]):
            return self
        masks = [np.zeros(side.shape[0], bool) for side in (self.train, self.test)]
        for mask in masks:
            mask[draw_rows(len(mask), rows, seed)] = True
        target = self.target and self.target.of_rows(np.concatenate(masks))
        return type(self)(self.train.select_rows(masks[0]), self.test.select_rows(masks[1]), target)


class Examiner:
    """Divides the rows the same way for every candidate, and scores the learner on a division."""

    def __init__(self, options: Evaluate, data: Dataset, test: Dataset | None, seed: int) -> None:
        self.options, self.data, self.seed = options, data, seed
        self.test = test and _alike(data, test)
        self.target = options.learner.target(data, options.scoring, options.task)
        self.folds: Folds | None = None
        if self.test is None:
            splitter = options.splitter(data.shape[0])
            self.folds = splitter.folds(
                Labels(data.name, data.shape[0], self.target, data.groups, seed)
            )
            self.method = splitter.describe()
        else:
            self.target = self.target and self.target.followed_by(self.test, options.learner.label)
            self.method = f"the {counted(self.test.shape[0], 'row')} of {self.test.name}"
        self.scoring = options.learner.scoring_for(self.target, options.scoring)

    def __len__(self) -> int:
        return len(self.folds) if self.folds else 1

    @property
    def held_bytes(self) -> int:
        """What stays in memory beside a division's training rows: labels, a few times over."""
        labels = self.data.held_bytes - self.data.source.resident_bytes - self.data.reader_bytes
        targets = 0 if self.target is None else 2 * self.target.values.nbytes
        masks, separate = 3 * self.data.shape[0], self.test.held_bytes if self.test else 0
        return 2 * labels + targets + masks + separate

    def __iter__(self) -> Iterator[Division]:
        if self.folds is None:
            assert self.test is not None
            yield Division(self.data, self.test, self.target)
            return
        for split in range(len(self.folds)):
            masks, target = (self.folds.training(split), self.folds.testing(split)), self.target
            if target is not None:
                target = replace(target, values=np.concatenate([target.values[on] for on in masks]))
            yield Division(self.data.select_rows(masks[0]), self.data.select_rows(masks[1]), target)

    def check_classes(self) -> None:
        """Refuse a separate test input that names its classes in some other way."""
        if self.test is None or self.target is None or not self.target.n_classes:
            return
        sides = np.split(self.target.labels, self.data.shape[:1])
        known, found = (np.unique(side) for side in sides)
        if not np.isin(found, known).any():
            raise DataError(
                f"{self.test.name}: its classes, {listing(found)}, are none of those of training, "
                f'{listing(known)}. Check its "target".'
            )

    def problem(self, division: Division) -> Problem:
        """For scoring any subsets of the division's columns, such as each number of components."""
        division = division.at_most(self.options.max_rows, self.seed)
        rows = Rows((division.train, division.test))
        folds = Folds.holding_out(np.repeat([False, True], [part.shape[0] for part in rows.parts]))
        return self.options.learner.problem(rows, division.target, folds, self.scoring, self.seed)

    def plan(self, division: Division) -> Access:
        return self.options.learner.scorer(self.problem(division)).plan(division.train.shape[1])

    def score(self, division: Division) -> Outcome:
        problem, width = self.problem(division), division.train.shape[1]
        scorer = self.options.learner.scorer(problem)
        scorer.plan(width)
        scores = scorer.score([tuple(range(width))])
        total = problem.rows.parts[1].shape[0]
        return Outcome(scores.values.item(), scores.correct.item(), total, width)


def _alike(data: Dataset, test: Dataset) -> Dataset:
    test = Features(data.columns, data.grid, data.name).taken_from(test)
    if test.shape[1] != data.shape[1]:
        raise DataError(
            f"{test.name} has {counted(test.shape[1], 'column')}, but {data.name} has "
            f"{data.shape[1]:,}. The test rows need the columns of the input."
        )
    return test
