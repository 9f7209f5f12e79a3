"""Scores the transformed rows of one split: with a learner, or by their fidelity."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np

from dimpipe.base.pipeline import Effort
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access
from dimpipe.errors import JobError
from dimpipe.evaluation.candidates import Candidate, Leaf
from dimpipe.evaluation.fidelity import (
    ReferenceSpace,
    fidelity,
    plan_fidelity,
    sample_size,
    steps_to_invert,
)
from dimpipe.evaluation.options import RECALL, RECONSTRUCTION, Evaluate
from dimpipe.evaluation.predictions import SplitPredictions
from dimpipe.evaluation.splits import Splits, TrainTestSplit
from dimpipe.evaluation.stability import Selection, selections
from dimpipe.evaluation.standard_errors import WITH_A_FORMULA, by_formula, jackknife_for
from dimpipe.learners.folds import Folds
from dimpipe.learners.learner import Learner
from dimpipe.learners.outputs import Observer
from dimpipe.learners.problem import LearningProblem
from dimpipe.learners.scoring.baseline import baseline
from dimpipe.learners.scoring.jackknife import Jackknife
from dimpipe.learners.scoring.metrics import CLASS_AVERAGES
from dimpipe.selection.variables import Variables
from dimpipe.stats.columns import StackedRows
from dimpipe.storage.labels import span_of
from dimpipe.storage.masks import repeated


@dataclass(frozen=True)
class SplitResult:
    """One candidate's score on one split."""

    score: float = math.nan
    correct: float = math.nan
    """The test rows that were classified correctly, or NaN if none were classified."""
    total: int = 0
    n_features: int = 0
    baseline: float = math.nan
    """The score of using no column."""
    standard_error: float | None = None
    """From these test rows alone, if they are the evaluation's only ones."""
    test_ratio: float = 0.0
    """The test rows for each training row."""
    selection: Selection | None = None
    measures: dict[str, float] = field(default_factory=dict)
    fit_seconds: float = 0.0
    """Work that candidates share counts in full for each, here and in the next two."""
    scoring_seconds: float = 0.0
    passes: int = 0
    failure: str = ""
    """Why an optional candidate could not be scored."""

    def with_effort(self, fitting: Effort) -> Self:
        """With the cost of more fitting added."""
        seconds, passes = self.fit_seconds + fitting.seconds, self.passes + fitting.passes
        return replace(self, fit_seconds=seconds, passes=passes)


@dataclass(frozen=True, eq=False)
class SplitScorer:
    """Trains the learner on a split and scores it. With no learner, measures fidelity."""

    learner: Learner | None
    scoring: str
    max_rows: int | None
    seed: int
    reference: ReferenceSpace
    single: bool = False
    """Whether there is only one split, so that its test rows must give the standard error."""
    ordered: bool = False
    predictions: tuple[SplitPredictions, ...] = ()
    """Where to store predictions: for each split, or inside a split's fit, for that one."""

    @classmethod
    def of(
        cls, options: Evaluate, splits: Splits, candidates: Sequence[Candidate], seed: int
    ) -> Self:
        """The evaluation's scorer. Refuses folds or candidates that it could not score."""
        reference = ReferenceSpace.of(candidates, options.metric)
        learner = options.learner_for(splits.data)
        if learner is None:
            scoring = options.scoring or RECALL
            if scoring.endswith(RECONSTRUCTION):
                _check_invertible(candidates, reference)
            return cls(None, scoring, options.max_rows, seed, reference)
        learner = learner.for_target(splits.target)
        folds = splits.folds or _single_split(*splits.datasets)
        rivals = [one.learner.for_target(splits.target) for one in candidates if one.learner]
        weights = StackedRows(tuple(splits.datasets)).weights()
        scoring = options.scoring or learner.headline_scoring(splits.target, folds, rivals, weights)
        if splits.folds:
            rows = StackedRows((splits.data,))
            learner.problem(rows, splits.target, folds, scoring, seed).check_folds()
        _check_same_task(candidates, learner, options, splits)
        return cls(learner, scoring, options.max_rows, seed, reference)

    def for_splits(self, splits: Splits, repeats: int = 1) -> Self:
        return replace(self, single=len(splits) * repeats == 1, ordered=splits.ordered)

    def on_split(self, number: int) -> Self:
        """With the predictions of that split alone. Once it has, this changes nothing."""
        if len(self.predictions) <= 1:
            return self
        return replace(self, predictions=(self.predictions[number],))

    def for_leaf(self, leaf: Leaf) -> list[tuple[Self, dict[int, int]]]:
        """Scorers, each with some of the leaf's `sizes`. One that stores predictions has one."""
        scorer, others = replace(self, learner=leaf.learner or self.learner), dict(leaf.sizes)
        numbers = [one.candidate for one in self.predictions if one.candidate in others]
        stored = {number: others.pop(number) for number in numbers}
        shares = (scorer, stored), (replace(scorer, predictions=()), others)
        return [(own, sizes) for own, sizes in shares if sizes]

    def plan(self, split: TrainTestSplit, sizes: list[int]) -> tuple[Access, int]:
        """How `score` would read the rows, and in how many passes."""
        if self.learner is None:
            # The test rows are drawn as they were, and as the steps leave them.
            return plan_fidelity(split, sample_size(split, self.max_rows)), 2
        width, starts = split.train.shape[1], Variables.of(split.train).starts
        widths = [int(starts[size]) if 0 < size < len(starts) else width for size in sizes]
        return self.learner.plan_leading(self._problem(self.learner, split), widths)

    def score(self, split: TrainTestSplit, sizes: list[int]) -> list[SplitResult]:
        """A result for each size of the split's last step; 0 stands for all its columns."""
        width, variables = split.train.shape[1], Variables.of(split.train)
        counts = widths = [size or len(variables) for size in sizes]
        if variables.categorical:  # each counts as one, but the learner is given its indicators
            widths = [len(split.fitted[-1].leading_columns(one)) if one else width for one in sizes]
        if self.learner is None:
            results = self._score_fidelity(split, sizes, counts)
        else:
            results = self._score_learner(split, sizes, widths, counts)
        ratio = split.test.shape[0] / split.train.shape[0]
        return [
            replace(result, test_ratio=ratio, selection=selection)
            for result, selection in zip(results, selections(split.fitted, widths), strict=True)
        ]

    def _score_learner(
        self, split: TrainTestSplit, sizes: list[int], widths: list[int], counts: list[int]
    ) -> list[SplitResult]:
        assert self.learner is not None
        problem = self._problem(self.learner, split)
        (n_rows, width), test = problem.rows.shape, problem.rows.parts[1]
        for stored in self.predictions:
            stored.write_labels(test, span_of(problem.y, n_rows - test.shape[0], n_rows))
        order = split.fitted[-1].column_order() if any(sizes) else np.arange(width)
        scores = self.learner.score_leading(problem, order, widths)
        values, n_correct = scores.values[:, 0].tolist(), scores.correct[:, 0].tolist()
        total, base = round(test.total_weight), baseline(problem)
        if test.weighting is not None and not test.weighting.totals.whole:
            n_correct = [math.nan] * len(values)  # a sum of fractions counts no rows
        errors = [math.nan] * len(values) if scores.error is None else scores.error[:, 0].tolist()
        if self.single and self._has_formula(test):
            errors = [by_formula(problem, score) for score in values]
        return [
            SplitResult(score, correct, total, n_features, base, _if_known(error))
            for score, correct, n_features, error in zip(
                values, n_correct, counts, errors, strict=True
            )
        ]

    def _has_formula(self, test: Dataset) -> bool:
        """The formulas are for independent rows."""
        return self.scoring in WITH_A_FORMULA and test.groups is None and not self.ordered

    def _jackknife(self, test: Dataset) -> Jackknife | None:
        if not self.single or self._has_formula(test):
            return None
        return jackknife_for(test, self.scoring, ordered=self.ordered)

    def _problem(self, learner: Learner, split: TrainTestSplit) -> LearningProblem:
        split = split.subsampled(self.max_rows, self.seed)
        rows = StackedRows((split.train, split.test))
        folds = _single_split(split.train, split.test)
        problem = learner.problem(rows, split.target, folds, self.scoring, self.seed)
        # Scorings that average over classes were checked by `of`, on all the folds together.
        if self.scoring not in CLASS_AVERAGES:
            problem.check_folds()
        jackknife, write = self._jackknife(split.test), None
        for stored in self.predictions:
            write = partial(stored.write_outputs, problem.probabilistic)
        if jackknife is None and write is None:
            return problem
        return replace(problem, observer=Observer(split.train.shape[0], jackknife, write))

    def _score_fidelity(
        self, split: TrainTestSplit, sizes: list[int], widths: list[int]
    ) -> list[SplitResult]:
        total = sample_size(split, self.max_rows)
        plan_fidelity(split, total)  # refuses a sample that does not fit the budget
        jackknife = self._jackknife(split.test)
        found, base = fidelity(split, self.reference, sizes, total, self.seed, jackknife)
        # The measure that is the score, with the sign that makes higher better.
        name = self.scoring.removeprefix("neg_")
        sign = 1 if name == self.scoring else -1
        return [
            SplitResult(
                sign * one.measures[name],
                total=total,
                n_features=width,
                baseline=sign * base[name],
                standard_error=_if_known(one.errors.get(name, math.nan)),
                measures=one.measures,
            )
            for one, width in zip(found, widths, strict=True)
        ]


def _if_known(error: float) -> float | None:
    return error if math.isfinite(error) else None


def _single_split(train: Dataset, test: Dataset) -> Folds:
    """One fold over the two sets of rows end to end, which holds out the second."""
    return Folds.holding_out(repeated(np.array([False, True]), [train.shape[0], test.shape[0]]))


def _check_invertible(candidates: Sequence[Candidate], reference: ReferenceSpace) -> None:
    for candidate in candidates:
        for step in steps_to_invert(candidate.steps[reference.n_steps :]):
            if not step.invertible:
                raise JobError(
                    f"evaluate: {step.name} has no inverse, and so no reconstruction error. Use "
                    f'"scoring: {RECALL}".'
                )


def _check_same_task(
    candidates: Sequence[Candidate], default: Learner, options: Evaluate, splits: Splits
) -> None:
    """Refuse swept learners that would not all classify, all regress or all cluster."""
    task = splits.target.task if splits.target else None
    for learner in {repr(one.learner): one.learner for one in candidates}.values():
        if learner is None or learner == default:
            continue
        target = learner.target(splits.data, options.scoring, options.task)
        if (target.task if target else None) != task:
            raise JobError(
                f"sweep: {learner.label} and {default.label} do not take the target the "
                'same way, so their scores cannot be compared. Set "task", or remove one.'
            )
