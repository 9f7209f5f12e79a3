"""The `select_wrapper` step."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any

from dimpipe.base.step import StepPlan
from dimpipe.data.dataset import Dataset
from dimpipe.engine.session import reserving
from dimpipe.learners.choices import AnyLearner
from dimpipe.learners.folds import unit_keys
from dimpipe.learners.problem import LearningProblem, Scorer
from dimpipe.learners.scoring.baseline import baseline, evidence
from dimpipe.learners.scoring.metrics import Scoring
from dimpipe.learners.splitters import CrossValidation, Splitter
from dimpipe.params import doc
from dimpipe.selection.search.selector import AnySearch, SearchingSelector, SearchPlan
from dimpipe.selection.search.trials import Baseline
from dimpipe.selection.selector import FeatureCount
from dimpipe.selection.variables import Variables
from dimpipe.stats.columns import StackedRows


@dataclass(frozen=True, eq=False)
class WrapperPlan:
    search: SearchPlan
    problem: LearningProblem
    """The target, folds and scoring, without the rows."""
    splitter: Splitter


class WrapperSelector(SearchingSelector):
    """Keep the columns on which a learner scores best, by cross-validation.

    The search's own score is optimistic; a job with this step evaluates itself on held-out rows.
    Least squares takes one pass however many subsets are tried. Gaussian classifiers take one more
    for each batch of subsets. Other learners hold the columns in use in memory.
    """

    name = "select_wrapper"
    wraps_learner = True

    learner: Annotated[AnyLearner, doc("The model that scores a subset.")] = "auto"
    search: Annotated[AnySearch, doc("What proposes subsets.")] = "forward"
    n_features: FeatureCount = "auto"
    cv: Annotated[
        CrossValidation | None,
        doc(
            "Shuffled folds, by number, or a kind. By default 5, ordered if a date sorts the rows."
        ),
    ] = None
    scoring: Scoring = None

    def plan(self, data: Dataset) -> StepPlan:
        problem, splitter = self._problem(data)
        problem.check_folds()
        search = self._plan_search(data)
        scorer, folds = self._scorer(problem), splitter.describe()
        held = search.record_bytes + problem.nbytes
        with reserving(held):
            access = scorer.plan(Variables.of(data).most_features(search.size))
        return StepPlan(
            f"{search.words}; {problem.learner} on {folds}, {scorer.method}",
            passes=1,
            access=access,
            output=self._output_meta(data),
            more_passes=scorer.more_passes,
            model_bytes=search.record_bytes // 8,  # the saved record has no Python overhead
            held_bytes=held,
            choices=WrapperPlan(search, problem.without_rows(), splitter),
        )

    def _fit(self, data: Dataset, plan: StepPlan) -> None:
        sample, variables = self._sample(data), Variables.of(data)
        problem = replace(plan.choices.problem, rows=StackedRows((sample,)), names=data.columns)
        scorer, base = self._scorer(problem), baseline(problem)
        evidence_of = evidence(problem, base, unit_keys(sample.groups, sample.duplicates))
        self._search(
            data,
            sample,
            plan.choices.search,
            lambda subsets: scorer.score(variables.subsets(subsets)).values,
            baseline=Baseline(base, evidence_of) if evidence_of else None,
        )
        self._note_folds(plan.choices.splitter, sample)
        self.learner_, self.scoring_, self.baseline_ = problem.learner, problem.scoring, base
        if problem.target is not None:
            self.n_classes_ = problem.n_classes

    def _scorer(self, problem: LearningProblem) -> Scorer:
        return self.checked().learner.for_target(problem.target).scorer(problem)

    def _score_name(self) -> str:
        return self.scoring_

    def evaluation_defaults(self) -> dict[str, Any]:
        own = {key: getattr(self.checked(), key) for key in ("learner", "scoring", "max_rows")}
        return super().evaluation_defaults() | own

    def findings(self) -> list[str]:
        # Models of format 1 recorded neither their learner nor a baseline.
        learner = getattr(self, "learner_", self.checked().learner.label) + self._for_target()
        score = f"{self.scoring_} {self.search_score_:.4g}"
        if not math.isnan(base := getattr(self, "baseline_", math.nan)):
            score += f" (baseline {base:.4g})"
        return [
            *super().findings(),
            f"{self._searched()} with {learner}; its own {score} is optimistic, not an estimate",
        ]
