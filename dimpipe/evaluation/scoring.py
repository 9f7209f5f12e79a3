"""Scores the transformed rows of one split: with a learner, or by their fidelity."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access
from dimpipe.errors import JobError
from dimpipe.evaluation.candidates import Candidate
from dimpipe.evaluation.fidelity import (
    ReferenceSpace,
    fidelity,
    plan_fidelity,
    sample_size,
    steps_to_invert,
)
from dimpipe.evaluation.options import RECONSTRUCTION, TRUSTWORTHINESS, Evaluate
from dimpipe.evaluation.splits import Splits, TrainTestSplit
from dimpipe.learners.folds import Folds
from dimpipe.learners.learner import Learner
from dimpipe.learners.problem import LearningProblem
from dimpipe.learners.scoring.baseline import baseline
from dimpipe.learners.scoring.metrics import AUCS, OVER_CLASSES
from dimpipe.selection.variables import Variables
from dimpipe.stats.columns import StackedRows
from dimpipe.storage.masks import (
    repeated,
)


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
    """From these test rows alone, for the scorings that have a formula for it."""
    measures: dict[str, float] = field(default_factory=dict)
    fit_seconds: float = 0.0
    """Work that candidates share counts in full for each, here and in the next two."""
    scoring_seconds: float = 0.0
    passes: int = 0
    failure: str = ""
    """Why an optional candidate could not be scored."""


@dataclass(frozen=True, eq=False)
class SplitScorer:
    """Trains the learner on a split and scores it. With no learner, measures fidelity."""

    learner: Learner | None
    scoring: str
    max_rows: int | None
    seed: int
    reference: ReferenceSpace

    @classmethod
    def of(
        cls, options: Evaluate, splits: Splits, candidates: Sequence[Candidate], seed: int
    ) -> Self:
        """The evaluation's scorer. Refuses folds or candidates that it could not score."""
        reference = ReferenceSpace.of(candidates)
        learner = options.learner_for(splits.data)
        if learner is None:
            scoring = options.scoring or TRUSTWORTHINESS
            if scoring != TRUSTWORTHINESS:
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

    def with_learner(self, learner: Learner | None) -> Self:
        """This scorer with a candidate's own learner, if it has one."""
        return replace(self, learner=learner or self.learner)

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
            return self._score_fidelity(split, sizes, counts)
        problem = self._problem(self.learner, split)
        order = split.fitted[-1].column_order() if any(sizes) else np.arange(width)
        scores = self.learner.score_leading(problem, order, widths)
        values, n_correct = scores.values[:, 0].tolist(), scores.correct[:, 0].tolist()
        test, base = problem.rows.parts[1], baseline(problem)
        total = round(test.total_weight)
        if test.weighting is not None and not test.weighting.totals.whole:
            n_correct = [math.nan] * len(values)  # a sum of fractions counts no rows
        return [
            SplitResult(score, correct, total, n_features, base, _standard_error(problem, score))
            for score, correct, n_features in zip(values, n_correct, counts, strict=True)
        ]

    def _problem(self, learner: Learner, split: TrainTestSplit) -> LearningProblem:
        split = split.subsampled(self.max_rows, self.seed)
        rows = StackedRows((split.train, split.test))
        folds = _single_split(split.train, split.test)
        problem = learner.problem(rows, split.target, folds, self.scoring, self.seed)
        # Scorings that average over classes were checked by `of`, on all the folds together.
        if self.scoring not in OVER_CLASSES:
            problem.check_folds()
        return problem

    def _score_fidelity(
        self, split: TrainTestSplit, sizes: list[int], widths: list[int]
    ) -> list[SplitResult]:
        total = sample_size(split, self.max_rows)
        plan_fidelity(split, total)  # refuses a sample that does not fit the budget
        found, base = fidelity(split, self.reference, sizes, total, self.seed)
        return [
            SplitResult(self._signed(one), math.nan, total, width, self._signed(base), measures=one)
            for one, width in zip(found, widths, strict=True)
        ]

    def _signed(self, measures: dict[str, float]) -> float:
        """The measure that is the score, such that higher is better."""
        if self.scoring == TRUSTWORTHINESS:
            return measures[TRUSTWORTHINESS]
        return -measures[RECONSTRUCTION]


def _single_split(train: Dataset, test: Dataset) -> Folds:
    """One fold over the two sets of rows end to end, which holds out the second."""
    return Folds.holding_out(repeated(np.array([False, True]), [train.shape[0], test.shape[0]]))


def _check_invertible(candidates: Sequence[Candidate], reference: ReferenceSpace) -> None:
    for candidate in candidates:
        for step in steps_to_invert(candidate.steps[reference.n_steps :]):
            if not step.invertible:
                raise JobError(
                    f"evaluate: {step.name} has no inverse, and so no reconstruction error. Use "
                    f'"scoring: {TRUSTWORTHINESS}".'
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


def _standard_error(problem: LearningProblem, score: float) -> float | None:
    """The binomial standard error of an accuracy, or Hanley and McNeil's (1982) of an AUC."""
    if problem.scoring not in ("accuracy", *AUCS):
        return None
    sums = problem.tested_sums(0)
    if problem.scoring == "accuracy":
        return math.sqrt(max(score * (1 - score), 0) / sums.effective_size)
    counts = sums.effective_sizes
    counts = counts[counts > 0]
    fewer, more = np.sort([counts, counts.sum() - counts], axis=0)
    variances = (
        score * (1 - score)
        + (fewer - 1) * (score / (2 - score) - score**2)
        + (more - 1) * (2 * score**2 / (1 + score) - score**2)
    ) / (fewer * more)
    return float(np.sqrt(np.maximum(variances, 0)).mean())
