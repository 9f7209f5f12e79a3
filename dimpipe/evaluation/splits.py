"""Divides the rows the same way for every candidate, and settles how they are judged."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dimpipe.data.alignment import Features
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError, JobError, listing
from dimpipe.evaluation.candidates import Candidate, ReferenceSpace
from dimpipe.evaluation.fidelity import TRUSTWORTHINESS, can_reconstruct, to_invert
from dimpipe.evaluation.options import Evaluate
from dimpipe.evaluation.scoring import SplitScorer, last_held_out
from dimpipe.evaluation.train_test import TrainTestSplit
from dimpipe.learners.folds import Folds, Labels
from dimpipe.learners.learner import Learner
from dimpipe.learners.prescan import Prescan
from dimpipe.learners.splitters import PerClass
from dimpipe.learners.target import is_whole
from dimpipe.stats.columns import StackedRows
from dimpipe.units import counted


class Splits:
    """Index it for a division."""

    def __init__(self, options: Evaluate, data: Dataset, test: Dataset | None, seed: int) -> None:
        self.options, self.data = options, data
        self.test = test and _alike(data, test)
        learner = options.learner_for(data)
        self.target = learner.target(data, options.scoring, options.task) if learner else None
        self.folds: Folds | None = None
        self.findings = self._target_findings()
        if self.test is None:
            splitter = options.splitter(data.shape[0])
            self.folds = splitter.folds(Labels.of(data, self.target, seed))
            self.method = splitter.describe()
            self.findings += splitter.findings(data)
        else:
            if learner and self.target:
                self.target = self.target.followed_by(self.test, learner.label)
            self.method = f"the {counted(self.test.shape[0], 'row')} of {self.test.name}"
        learner = learner and learner.for_target(self.target)
        scoring = options.scoring or self._usual_scoring(learner)
        self.judge = SplitScorer(learner, scoring, options.max_rows, seed)
        if learner and self.folds:
            learner.problem(
                StackedRows((data,)), self.target, self.folds, scoring, seed
            ).check_folds()

    def _usual_scoring(self, learner: Learner | None) -> str:
        if learner is None:
            return TRUSTWORTHINESS
        if self.folds is not None:
            return learner.headline_scoring(self.target, self.folds)
        assert self.test is not None
        return learner.headline_scoring(self.target, last_held_out(self.data, self.test))

    def _target_findings(self) -> list[str]:
        if self.target is None or not is_whole(self.data.target):
            return []
        kind = counted(self.target.n_classes, "class") if self.target.n_classes else "numbers"
        return [f"the target is read as {kind}"]

    def __len__(self) -> int:
        return len(self.folds) if self.folds else 1

    def __getitem__(self, split: int) -> TrainTestSplit:
        train, test, target = self.data, self.test, self.target
        if self.folds is not None:
            masks = self.folds.training(split), self.folds.testing(split)
            train, test = (self.data.select_rows(mask) for mask in masks)
            if target is not None:
                target = replace(target, values=np.concatenate([target.values[on] for on in masks]))
        assert test is not None
        return TrainTestSplit(train, test, target, None if self.judge.learner else test)

    @property
    def held_bytes(self) -> int:
        """What stays in memory beside a division's training rows: labels, a few times over."""
        source = self.data.source
        labels = self.data.held_bytes - source.resident_bytes - source.reader_bytes
        targets = 0 if self.target is None else 2 * self.target.values.nbytes
        masks, separate = 3 * self.data.shape[0], self.test.held_bytes if self.test else 0
        return 2 * labels + targets + masks + separate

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

    def check_candidates(self, candidates: Sequence[Candidate]) -> None:
        """Refuse those that cannot have the same kind of score as the others."""
        judge, options = self.judge, self.options
        for learner in {repr(one.learner): one.learner for one in candidates}.values():
            if learner is None or judge.learner is None or learner == judge.learner:
                continue
            target = learner.target(self.data, options.scoring, options.task)
            if (target and target.task) != (self.target and self.target.task):
                raise JobError(
                    f"sweep: {learner.label} and {judge.learner.label} do not take the target the "
                    'same way, so their scores cannot be compared. Set "task", or remove one.'
                )
        if judge.learner is not None or judge.scoring == TRUSTWORTHINESS:
            return
        shared = ReferenceSpace.of(candidates).steps
        for step in (step for one in candidates for step in to_invert(one.steps[shared:])):
            if not can_reconstruct([step]):
                raise JobError(
                    f"evaluate: {step.name} has no inverse, and so no reconstruction error. Use "
                    f'"scoring: {TRUSTWORTHINESS}".'
                )


def evaluation_prescan(options: Evaluate, data: Dataset) -> Prescan:
    """What an evaluation needs to know before it divides the rows."""
    learner, tasks = options.learner_for(data), set()
    if learner is not None and learner.supervised:
        tasks.add(learner.wanted_task(options.scoring, options.task))
    if isinstance(options.test, PerClass):
        tasks.add("classification")
    shuffles = options.test_input is None and options.splitter(data.shape[0]).shuffles
    return Prescan(frozenset(tasks), shuffles)


def _alike(data: Dataset, test: Dataset) -> Dataset:
    test = Features(data.columns, data.grid, data.name).taken_from(test)
    if test.shape[1] != data.shape[1]:
        raise DataError(
            f"{test.name} has {counted(test.shape[1], 'column')}, but {data.name} has "
            f"{data.shape[1]:,}. The test rows need the columns of the input."
        )
    return test
