"""Scores one division's rows, as steps have left them: by a learner, or by their fidelity."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from dimpipe.algorithms.table import Rows
from dimpipe.core.layout import Access
from dimpipe.evaluation.candidates import preparing
from dimpipe.evaluation.divisions import Division, through
from dimpipe.evaluation.fidelity import (
    RECONSTRUCTION,
    TRUSTWORTHINESS,
    fidelity,
    judged_rows,
    plan_fidelity,
)
from dimpipe.learners.folds import Folds
from dimpipe.learners.learner import Learner
from dimpipe.learners.metrics import OVER_CLASSES
from dimpipe.learners.problem import Problem


@dataclass(frozen=True)
class Outcome:
    """Of one candidate on one division."""

    score: float = math.nan
    correct: float = math.nan
    """NaN unless classes were counted."""
    total: int = 0
    n_features: int = 0
    measures: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0
    """To fit the steps. Like the next two, it counts shared work in full."""
    scoring_seconds: float = 0.0
    passes: int = 0
    failure: str = ""


@dataclass(frozen=True, eq=False)
class Judge:
    learner: Learner | None
    scoring: str
    max_rows: int | None
    seed: int

    def plan(self, division: Division) -> Access:
        if self.learner is None:
            assert division.held_out is not None
            count = judged_rows(division.held_out, self.max_rows)
            return plan_fidelity(division.held_out, division.test, count)
        problem = self._problem(self.learner, division)
        return self.learner.scorer(problem).plan(division.train.shape[1])

    def score(self, division: Division, sizes: Sequence[int]) -> list[Outcome]:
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
        return [Outcome(score, correct, total.shape[0], count) for score, correct, count in found]

    def _problem(self, learner: Learner, division: Division) -> Problem:
        division = division.at_most(self.max_rows, self.seed)
        rows = Rows((division.train, division.test))
        folds = Folds.holding_out(np.repeat([False, True], [part.shape[0] for part in rows.parts]))
        problem = learner.problem(rows, division.target, folds, self.scoring, self.seed)
        if self.scoring not in OVER_CLASSES:  # for those, the examiner has seen all the folds
            problem.check_folds()
        return problem

    def _fidelity(self, division: Division, sizes: list[int]) -> list[Outcome]:
        assert division.held_out is not None
        self.plan(division)
        leading = preparing(division.fitted)
        before, rest = through(leading, division.held_out), division.fitted[len(leading) :]
        count, outcomes = judged_rows(division.held_out, self.max_rows), []
        found = fidelity(before, division.test, rest, sizes, count, self.seed)
        for size, measures in zip(sizes, found, strict=True):
            trusting = self.scoring == TRUSTWORTHINESS
            score = measures[TRUSTWORTHINESS] if trusting else -measures[RECONSTRUCTION]
            outcomes.append(
                Outcome(score, math.nan, count, size or division.test.shape[1], measures)
            )
        return outcomes
