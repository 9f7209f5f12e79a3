"""The base class of learners, and the choice of the scorer that suits a subset's size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, ClassVar

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access, highest
from dimpipe.errors import JobError, listing
from dimpipe.learners.folds import Folds
from dimpipe.learners.native import takes_sparse
from dimpipe.learners.problem import LearningProblem, Scorer, Scores
from dimpipe.learners.refit import Refit
from dimpipe.learners.scoring.metrics import (
    BINARY_SCORINGS,
    BRIER,
    LOG_LOSS,
    SILHOUETTE,
    SQUARED_ERROR,
    WITHOUT_WEIGHTS,
)
from dimpipe.learners.target import Target, Task
from dimpipe.learners.uses_target import UsesTarget
from dimpipe.params import mistake_at
from dimpipe.stats.additions import subset_sizes, subsets_at
from dimpipe.stats.class_sums import ClassSums
from dimpipe.stats.columns import StackedRows, Subset
from dimpipe.storage.masks import is_constant, selected

# Sparse subsets of more columns than this are not filled in, if the learner can take them so.
_MOST_FILLED_COLUMNS = 500
# If one class holds more of the rows than this, guessing it is hard to beat on accuracy.
_DOMINANT_SHARE = 0.75
# Accuracy overlooks a class with less than this share of the rows of an average class.
_RARE_SHARE = 0.5


class Learner(UsesTarget):
    weighted_kinds = (
        "linear, ridge, lda, qda, gaussian_nb, logistic, or an estimator that takes sample_weight"
    )
    calibrated: ClassVar[bool] = False
    """Whether it is fitted by log loss, so that its probabilities need no temperature scaling."""

    def for_target(self, target: Target | None) -> "Learner":
        """The learner to use on this target. Only `auto` gives another than itself."""
        return self

    def probabilistic(self) -> bool:
        """Whether it gives the probabilities of classes."""
        return True

    def ranks_classes(self) -> bool:
        """Whether it orders rows by how likely they are to be of a class."""
        return True

    def class_loss(self) -> str | None:
        """The default scoring for ranking subsets on classes, if it has a proper loss."""
        return LOG_LOSS if self.probabilistic() else None

    def estimator(self, problem: LearningProblem) -> Any:
        """The same model as a scikit-learn estimator."""
        raise NotImplementedError

    def fast_scorer(self, problem: LearningProblem) -> Scorer | None:
        """A scorer that shares work between subsets, if there is one for this scoring."""
        return None

    def refitting_scorer(self, problem: LearningProblem) -> Scorer:
        return Refit(problem, self.estimator(problem))

    def fast_up_to(self, problem: LearningProblem) -> int:
        """The largest subset for which the fast scorer is the better one."""
        return problem.rows.shape[1]

    def check(self, scoring: str | None, task: Task) -> None:
        if scoring is not None and (scoring == SILHOUETTE) == self.supervised:
            remedy = "Use it with kmeans." if self.supervised else 'Remove "scoring".'
            raise mistake_at(("scoring",), f"{self.label} cannot be scored by {scoring}. {remedy}")
        super().check(scoring, task)

    def ranking_scoring(self, target: Target | None, weights: Array | None) -> str:
        """The default scoring for ranking subsets: one that still tells if a class is rare."""
        if target is None or not target.n_classes:
            return SILHOUETTE if target is None else "r2"
        if loss := self.class_loss():
            return loss
        counts = _class_totals(target, weights)
        if counts.min() >= _RARE_SHARE * counts.mean():
            return "accuracy"
        return _area_scoring(target) if self.ranks_classes() else "balanced_accuracy"

    def headline_scoring(
        self,
        target: Target | None,
        folds: Folds,
        rivals: Sequence["Learner"],
        weights: Array | None,
    ) -> str:
        """The default scoring to report: one that a constant guess cannot win.

        It suits the `rivals` too, so that their scores can be compared.
        """
        learners = [self, *rivals]
        if target is None or not target.n_classes:
            return SILHOUETTE if target is None else "r2"
        counts = _class_totals(target, weights)
        if counts.max() <= _DOMINANT_SHARE * counts.sum():
            return "accuracy"
        tested = (selected(target.values, folds.rows_in(parts)) for parts in folds.test)
        mixed = [not is_constant(values) for values in tested]
        if all(mixed) and all(learner.ranks_classes() for learner in learners):
            return _area_scoring(target)
        losses = {learner.class_loss() for learner in learners}
        if all(mixed) or None in losses or (SQUARED_ERROR in losses and len(losses) > 1):
            return "balanced_accuracy" if any(mixed) else "accuracy"
        # An area is undefined on a fold that tests one class, but a loss is not.
        return BRIER if BRIER in losses else str(losses.pop())

    def check_scoring(self, target: Target | None, scoring: str) -> None:
        classes = [] if target is None or target.classes is None else target.classes.tolist()
        if scoring in BINARY_SCORINGS and (len(classes) > 2 or 1 not in classes):
            raise JobError(
                f'"scoring: {scoring}" is for two classes of which one is 1, but the target has '
                f'{listing(classes)}. Use "{scoring}_macro", or recode the target.'
            )
        if scoring == "roc_auc" and len(classes) > 2:
            raise JobError(
                f'"scoring: roc_auc" is for two classes, but the target has {listing(classes)}. '
                'Use "roc_auc_ovr".'
            )
        if scoring in (LOG_LOSS, BRIER) and not self.probabilistic():
            raise JobError(
                f'"scoring: {scoring}" needs probabilities, which {self.label} does not give. '
                'Use "lda" or "logistic", or remove "scoring".'
            )

    def _check_weighted(self, rows: StackedRows, scoring: str) -> None:
        self.check_weights(rows.name)
        if scoring in (*WITHOUT_WEIGHTS, SILHOUETTE):
            raise JobError(
                f'{rows.name}: "scoring: {scoring}" cannot honour row weights. Remove the weights, '
                'or use another scoring, such as "matthews_corrcoef".'
            )

    def problem(
        self, rows: StackedRows, target: Target | None, folds: Folds, scoring: str | None, seed: int
    ) -> LearningProblem:
        """The problem to score. If `scoring` is None, it gets the default for ranking subsets."""
        classes = target is not None and target.n_classes > 0
        by_default, weights = scoring is None, rows.weights()
        scoring = scoring or self.ranking_scoring(target, weights)
        self.check_scoring(target, scoring)
        if weights is not None:
            self._check_weighted(rows, scoring)
        return LearningProblem(
            rows,
            target,
            folds,
            scoring,
            self.label,
            rows.parts[0].columns,
            seed,
            probabilistic=classes and self.probabilistic(),
            by_default=by_default,
            tempered=by_default and scoring == LOG_LOSS and not self.calibrated,
            weights=weights,
        )

    def score_leading(self, problem: LearningProblem, order: Array, sizes: Sequence[int]) -> Scores:
        """Scores of the first columns of `order`, at each of the sizes."""
        scorer = self.scorer(problem)
        scorer.plan_once(sizes)
        return scorer.score([tuple(np.sort(order[:size]).tolist()) for size in sizes])

    def plan_leading(self, problem: LearningProblem, sizes: Sequence[int]) -> tuple[Access, int]:
        """How `score_leading` would read the rows, and in how many passes."""
        return self.scorer(problem).plan_once(sizes)

    def sparse_scorer(self, problem: LearningProblem) -> Scorer | None:
        """A scorer that keeps many sparse columns sparse, if the learner has one."""
        estimator = self.estimator(problem)
        return Refit(problem, estimator, sparse=True) if takes_sparse(estimator) else None

    def scorer(self, problem: LearningProblem) -> Scorer:
        return _BySize(self, problem)


def is_too_wide_to_fill(data: Dataset, n_columns: int) -> bool:
    """Whether so many of its columns should go to a learner sparse, if it can take them so."""
    return data.sparse and data.view.shift is None and n_columns > _MOST_FILLED_COLUMNS


def _class_totals(target: Target, weights: Array | None) -> Array:
    """The weight of each class that has rows."""
    totals = ClassSums.of(target.values, weights, target.n_classes).totals
    return totals[totals > 0]


def _area_scoring(target: Target) -> str:
    return "roc_auc" if target.n_classes == 2 else "roc_auc_ovr"


@dataclass(eq=False)
class _BySize:
    """The fast scorer for subsets up to a size, and the plain refit for larger ones."""

    learner: Learner
    problem: LearningProblem

    def __post_init__(self) -> None:
        problem = self.problem
        self._fast = self.learner.fast_scorer(problem)
        self._limit = self.learner.fast_up_to(problem) if self._fast else 0
        first = self._scorer(1)
        self.method, self.more_passes = first.method, first.more_passes

    @cached_property
    def _refit(self) -> Scorer:
        return self.learner.refitting_scorer(self.problem)

    @cached_property
    def _sparse(self) -> Scorer | None:
        return self.learner.sparse_scorer(self.problem)

    def _scorer(self, size: int) -> Scorer:
        rows = self.problem.rows
        if rows.sparse and is_too_wide_to_fill(rows.parts[0], size) and self._sparse:
            return self._sparse
        return self._fast if self._fast and size <= self._limit else self._refit

    def plan(self, size: int) -> Access:
        return self._scorer(size).plan(size)

    def plan_once(self, sizes: Sequence[int]) -> tuple[Access, int]:
        shares = groupby(sorted(sizes), self._scorer)
        plans = [scorer.plan_once(list(served)) for scorer, served in shares]
        return highest(access for access, _ in plans), sum(passes for _, passes in plans)

    def score(self, subsets: Sequence[Subset]) -> Scores:
        problem, sizes = self.problem, subset_sizes(subsets)
        scores = problem.blank_scores(len(subsets))
        shares: dict[Scorer, list[int]] = {}
        for size in np.unique(sizes).tolist():
            shares.setdefault(self._scorer(size), []).append(size)
        for scorer, served in shares.items():
            places = np.flatnonzero(np.isin(sizes, served))
            scores.put(places, scorer.score(subsets_at(subsets, places)))
        return replace(scores, values=problem.at_best_temperature(scores.values))
