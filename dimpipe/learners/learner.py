"""What every learner offers, and how one is put to work on a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dimpipe.algorithms.table import Rows, Subset
from dimpipe.core.layout import Access
from dimpipe.declare import mistake_at
from dimpipe.errors import JobError, listing
from dimpipe.learners.assessor import Assessor
from dimpipe.learners.folds import Folds
from dimpipe.learners.metrics import OF_ONE_CLASS, SILHOUETTE, is_tallied
from dimpipe.learners.problem import Problem, Scorer, Scores
from dimpipe.learners.refit import Refit
from dimpipe.learners.target import Target, Task
from dimpipe.numerics.arrays import Array

# Sparse subsets of more columns than this are not filled in, if the learner can take them so.
_MOST_FILLED_COLUMNS = 500


class Learner(Assessor):
    def estimator(self, problem: Problem) -> Any:
        """The same model as a scikit-learn estimator."""
        raise NotImplementedError

    def fast_scorer(self, problem: Problem) -> Scorer | None:
        """One that gives the scores of refitting `estimator`, for a scoring made of tallies."""
        return None

    def fast_up_to(self, problem: Problem) -> int:
        """The largest subset for which the fast scorer is the better one."""
        return problem.rows.shape[1]

    def check(self, scoring: str | None, task: Task) -> None:
        if scoring is not None and (scoring == SILHOUETTE) == self.supervised:
            remedy = "Use it with kmeans." if self.supervised else 'Remove "scoring".'
            raise mistake_at(("scoring",), f"{self.label} cannot be scored by {scoring}. {remedy}")
        super().check(scoring, task)

    def scoring_for(self, target: Target | None, scoring: str | None) -> str:
        classes = [] if target is None or target.classes is None else target.classes.tolist()
        if scoring in OF_ONE_CLASS and (len(classes) > 2 or 1 not in classes):
            raise JobError(
                f'"scoring: {scoring}" is for two classes of which one is 1, but the target has '
                f'{listing(classes)}. Use "{scoring}_macro", or recode the target.'
            )
        return scoring or (
            SILHOUETTE if target is None else "accuracy" if target.n_classes else "r2"
        )

    def problem(
        self, rows: Rows, target: Target | None, folds: Folds, scoring: str | None, seed: int
    ) -> Problem:
        names, scoring = rows.parts[0].columns, self.scoring_for(target, scoring)
        return Problem(rows, target, folds, scoring, self.label, names, seed)

    def score_leading(self, problem: Problem, order: Array, sizes: Sequence[int]) -> Scores:
        """Of the first so many columns of `order`, for each size."""
        scorer = self.scorer(problem)
        scorer.plan(max(sizes))
        return scorer.score([tuple(np.sort(order[:size]).tolist()) for size in sizes])

    def sparse_scorer(self, problem: Problem) -> Scorer | None:
        """For many sparse columns, if it can do without filling them in."""
        estimator = self.estimator(problem)
        tags = estimator.__sklearn_tags__() if hasattr(estimator, "__sklearn_tags__") else None
        return Refit(problem, estimator, sparse=True) if tags and tags.input_tags.sparse else None

    def scorer(self, problem: Problem) -> Scorer:
        return _BySize(self, problem)


@dataclass(eq=False)
class _BySize:
    """The fast scorer for subsets up to a size, and the plain refit for larger ones."""

    learner: Learner
    problem: Problem

    def __post_init__(self) -> None:
        problem = self.problem
        self._fast = self.learner.fast_scorer(problem) if is_tallied(problem.scoring) else None
        self._limit = self.learner.fast_up_to(problem) if self._fast else 0
        self._stays_sparse = problem.rows.sparse and problem.rows.parts[0].view.shift is None
        first = self._scorer(1)
        self.method, self.more_passes = first.method, first.more_passes

    @cached_property
    def _refit(self) -> Scorer:
        return Refit(self.problem, self.learner.estimator(self.problem))

    @cached_property
    def _sparse(self) -> Scorer | None:
        return self.learner.sparse_scorer(self.problem)

    def _scorer(self, size: int) -> Scorer:
        if self._stays_sparse and size > _MOST_FILLED_COLUMNS and self._sparse:
            return self._sparse
        return self._fast if self._fast and size <= self._limit else self._refit

    def plan(self, size: int) -> Access:
        return self._scorer(size).plan(size)

    def score(self, subsets: Sequence[Subset]) -> Scores:
        scores, sizes = (
            Scores.unknown(len(subsets), len(self.problem.folds)),
            list(map(len, subsets)),
        )
        shares: dict[Scorer, list[int]] = {}
        for size in sorted(set(sizes)):
            shares.setdefault(self._scorer(size), []).append(size)
        for scorer, served in shares.items():
            places = np.flatnonzero(np.isin(sizes, served))
            scores.put(places, scorer.score([subsets[place] for place in places.tolist()]))
        return scores
