"""What every learner offers, and how one is put to work on a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dimpipe.algorithms.table import Rows, Subset
from dimpipe.core.dataset import Dataset
from dimpipe.core.layout import Access
from dimpipe.declare import Choice, mistake_at
from dimpipe.errors import JobError, listing
from dimpipe.learners.folds import Folds
from dimpipe.learners.metrics import OF_ONE_CLASS, SILHOUETTE, is_tallied, task_of
from dimpipe.learners.problem import Problem, Scorer, Scores
from dimpipe.learners.refit import Refit
from dimpipe.learners.target import Target, Task
from dimpipe.numerics.arrays import Array


class Learner(Choice):
    only: ClassVar[Task] = "auto"
    """The one kind of target that it takes, if there is only one."""

    @property
    def supervised(self) -> bool:
        return True

    @property
    def label(self) -> str:
        return self.name

    def task(self) -> Task:
        return self.only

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
        """Refuse in the config what cannot go together."""
        if scoring is not None and (scoring == SILHOUETTE) == self.supervised:
            remedy = "Use it with kmeans." if self.supervised else 'Remove "scoring".'
            raise mistake_at(("scoring",), f"{self.label} cannot be scored by {scoring}. {remedy}")
        wants = {self.label: self.only, f"scoring: {scoring}": task_of(scoring), "task": task}
        wants = {who: wanted for who, wanted in wants.items() if wanted != "auto"}
        if len(set(wants.values())) > 1:
            clash = ", but ".join(f'"{who}" is for {wanted}' for who, wanted in wants.items())
            raise mistake_at(("scoring" if scoring else "task",), f"{clash}. Change one of them.")

    def target(
        self, data: Dataset, scoring: str | None, task: Task, sample: Dataset | None = None
    ) -> Target | None:
        if not self.supervised:
            return None
        wanted = (one for one in (task, task_of(scoring), self.task()) if one != "auto")
        return Target.of_sample(data, sample or data, self.label, next(wanted, "auto"))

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
        problem = Problem(rows, target, folds, scoring, self.label, names, seed)
        problem.check_folds()
        return problem

    def score_leading(self, problem: Problem, order: Array, sizes: Sequence[int]) -> Scores:
        """Of the first so many columns of `order`, for each size."""
        scorer = self.scorer(problem)
        scorer.plan(max(sizes))
        return scorer.score([tuple(np.sort(order[:size]).tolist()) for size in sizes])

    def scorer(self, problem: Problem) -> Scorer:
        fast = self.fast_scorer(problem) if is_tallied(problem.scoring) else None
        if fast is None:
            return Refit(problem, self.estimator(problem))
        limit = self.fast_up_to(problem)
        return fast if limit >= problem.rows.shape[1] else _BySize(self, problem, fast, limit)


@dataclass(eq=False)
class _BySize:
    """The fast scorer for subsets up to a size, and the plain refit for larger ones."""

    learner: Learner
    problem: Problem
    fast: Scorer
    limit: int
    refit: Refit | None = None

    def __post_init__(self) -> None:
        self.method, self.more_passes = self.fast.method, self.fast.more_passes

    def _scorer(self, size: int) -> Scorer:
        if size <= self.limit:
            return self.fast
        self.refit = self.refit or Refit(self.problem, self.learner.estimator(self.problem))
        return self.refit

    def plan(self, size: int) -> Access:
        return self._scorer(size).plan(size)

    def score(self, subsets: Sequence[Subset]) -> Scores:
        scores = Scores.unknown(len(subsets), len(self.problem.folds))
        large = np.array([len(subset) > self.limit for subset in subsets])
        for places in (np.flatnonzero(~large), np.flatnonzero(large)):
            if some := [subsets[place] for place in places.tolist()]:
                scores.put(places, self._scorer(len(some[0])).score(some))
        return scores
