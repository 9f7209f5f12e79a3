"""Scores one division's rows, as steps have left them: by a learner, or by their fidelity."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access
from dimpipe.evaluation.candidates import ReferenceSpace
from dimpipe.evaluation.fidelity import (
    RECONSTRUCTION,
    TRUSTWORTHINESS,
    fidelity,
    judged_rows,
    plan_fidelity,
)
from dimpipe.evaluation.train_test import TrainTestSplit, through
from dimpipe.learners.folds import Folds
from dimpipe.learners.learner import Learner
from dimpipe.learners.problem import LearningProblem
from dimpipe.learners.scoring.baseline import baseline
from dimpipe.learners.scoring.metrics import AUCS, OVER_CLASSES
from dimpipe.stats.columns import StackedRows


@dataclass(frozen=True)
class SplitResult:
    """Of one candidate on one division."""

    score: float = math.nan
    correct: float = math.nan
    """NaN unless classes were counted."""
    total: int = 0
    n_features: int = 0
    baseline: float = math.nan
    """The score of using no column."""
    standard_error: float | None = None
    """From these test rows alone, for the scorings that have a formula for it."""
    measures: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0
    """To fit the steps. Like the next two, it counts shared work in full."""
    scoring_seconds: float = 0.0
    passes: int = 0
    failure: str = ""


@dataclass(frozen=True, eq=False)
class SplitScorer:
    learner: Learner | None
    scoring: str
    max_rows: int | None
    seed: int
    reference: ReferenceSpace = field(default_factory=ReferenceSpace)

    def plan(self, division: TrainTestSplit) -> Access:
        if self.learner is None:
            assert division.held_out is not None
            count = judged_rows(division.held_out, self.max_rows)
            return plan_fidelity(division.held_out, division.test, count)
        problem = self._problem(self.learner, division)
        return self.learner.scorer(problem).plan(division.train.shape[1])

    def score(self, division: TrainTestSplit, sizes: Sequence[int]) -> list[SplitResult]:
        """At each size of the last step; 0 stands for all its columns."""
        if self.learner is None:
            return self._fidelity(division, list(sizes))
        problem, width = self._problem(self.learner, division), division.train.shape[1]
        order = division.fitted[-1].column_order() if any(sizes) else np.arange(width)
        counts = [size or width for size in sizes]
        scores, total = self.learner.score_leading(problem, order, counts), problem.rows.parts[1]
        found = zip(
            scores.values[:, 0].tolist(), scores.correct[:, 0].tolist(), counts, strict=True
        )
        base = baseline(problem)
        return [
            SplitResult(
                score, correct, total.shape[0], count, base, _standard_error(problem, score)
            )
            for score, correct, count in found
        ]

    def _problem(self, learner: Learner, division: TrainTestSplit) -> LearningProblem:
        division = division.at_most(self.max_rows, self.seed)
        rows = StackedRows((division.train, division.test))
        folds = last_held_out(*rows.parts)
        problem = learner.problem(rows, division.target, folds, self.scoring, self.seed)
        if self.scoring not in OVER_CLASSES:  # for those, the examiner has seen all the folds
            problem.check_folds()
        return problem

    def _fidelity(self, division: TrainTestSplit, sizes: list[int]) -> list[SplitResult]:
        assert division.held_out is not None
        self.plan(division)
        shared, standardized = self.reference.steps, self.reference.standardized
        before, rest = (
            through(division.fitted[:shared], division.held_out),
            division.fitted[shared:],
        )
        count, outcomes = judged_rows(division.held_out, self.max_rows), []
        found, chance = fidelity(before, division.test, rest, sizes, count, self.seed, standardized)
        name, sign = (
            (TRUSTWORTHINESS, 1) if self.scoring == TRUSTWORTHINESS else (RECONSTRUCTION, -1)
        )
        for size, measures in zip(sizes, found, strict=True):
            score, width = sign * measures[name], size or division.test.shape[1]
            outcomes.append(
                SplitResult(score, math.nan, count, width, sign * chance[name], measures=measures)
            )
        return outcomes


def last_held_out(train: Dataset, test: Dataset) -> Folds:
    """One split, of the two sets of rows end to end."""
    return Folds.holding_out(np.repeat([False, True], [train.shape[0], test.shape[0]]))


def _standard_error(problem: LearningProblem, score: float) -> float | None:
    """The binomial one of an accuracy, and Hanley and McNeil's (1982) of an area."""
    counts = problem.class_counts[-1].astype(float)
    if problem.scoring == "accuracy":
        return math.sqrt(score * (1 - score) / counts.sum())
    if problem.scoring not in AUCS:
        return None
    counts = counts[counts > 0]
    fewer, more = np.sort([counts, counts.sum() - counts], axis=0)
    variances = (
        score * (1 - score)
        + (fewer - 1) * (score / (2 - score) - score**2)
        + (more - 1) * (2 * score**2 / (1 + score) - score**2)
    ) / (fewer * more)
    return float(np.sqrt(np.maximum(variances, 0)).mean())
