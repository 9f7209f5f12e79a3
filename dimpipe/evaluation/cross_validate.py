"""Scores a job's candidates on every division, and says beforehand what that will take."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from dimpipe.base.pipeline import Pipeline
from dimpipe.base.step import StepPlan
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access
from dimpipe.engine.executor import capacity
from dimpipe.engine.nested import persist_if_small
from dimpipe.engine.session import current, reserving
from dimpipe.errors import BudgetError
from dimpipe.evaluation.candidates import (
    ALL_FEATURES,
    Branch,
    Candidate,
    ReferenceSpace,
    branches,
    preparing,
)
from dimpipe.evaluation.fit_tree import Walk, on_training_rows
from dimpipe.evaluation.results import Evaluation, Setting, described
from dimpipe.evaluation.scoring import SplitResult, SplitScorer
from dimpipe.evaluation.splits import Splits
from dimpipe.evaluation.train_test import TrainTestSplit
from dimpipe.stats.columns import StackedRows
from dimpipe.units import counted

_SCORING_PASSES = 2


class Contest:
    """Without `choosing`, the one candidate is scored beside the same learner on all features."""

    def __init__(self, examiner: Splits, candidates: Sequence[Candidate], choosing: bool) -> None:
        examiner.check_candidates(candidates)
        examiner.judge = replace(examiner.judge, reference=ReferenceSpace.of(candidates))
        self.examiner, self.choosing = examiner, choosing
        self.candidates = [
            replace(one, learner=one.learner and one.learner.for_target(examiner.target))
            for one in candidates
        ]
        if not choosing and examiner.judge.learner is not None:
            leading = preparing(candidates[0].steps)
            self.candidates.append(Candidate(ALL_FEATURES, leading, optional=True))
        settled = (
            replace(one, steps=[step.settled_for(examiner.data) for step in one.steps])
            for one in self.candidates
        )
        self.branches = branches(dict(enumerate(settled)))
        # A wrapper spreads its own work, and is resumed subset by subset.
        self.side_by_side = choosing or not any(one.wraps_learner for one in candidates[0].steps)
        self._access: Access | None = None
        """As planned."""

    def run(self) -> Evaluation:
        examiner, judge = copy.copy(self.examiner), self.examiner.judge
        examiner.check_classes()
        if self._access is not None:
            examiner.data = persist_if_small(examiner.data, self._access)
        work = [(split, branch) for split in range(len(examiner)) for branch in self.branches]
        outcomes: list[list[SplitResult]] = [[] for _ in self.candidates]
        with reserving(examiner.held_bytes):
            for number, outcome in Walk(judge, self.side_by_side).over(examiner, work):
                outcomes[number].append(outcome)
        settings, notices = [], []
        for candidate, found in zip(self.candidates, outcomes, strict=True):
            if failure := next(filter(None, (outcome.failure for outcome in found)), None):
                notices.append(f"evaluate: there is no score on all features to compare. {failure}")
            else:
                settings.append(Setting(candidate, found))
        method = examiner.method
        if judge.learner is None and judge.reference.standardized:
            method += ", against the standardized columns"
        about = self._learners(), judge.scoring, method
        return Evaluation(*about, settings, notices, self.choosing, examiner.findings)

    def plan(self) -> StepPlan:
        """From the last division, which trains on as many rows as any."""
        examiner = self.examiner
        division = examiner[len(examiner) - 1]
        with reserving(examiner.held_bytes) as session:
            plans = [_plan(examiner.judge, branch, division) for branch in self.branches]
        most = max((access for access, _ in plans), key=lambda way: way.peak)
        what = "refitting every step"
        if self.choosing:
            what = f"for {counted(len(self.candidates), 'setting')}"
        if self.side_by_side and len(examiner) * len(self.candidates) > 1:
            standing = session.reserved + division.train.held_bytes
            side_by_side = standing + capacity().threads * max(most.peak - standing, 0)
            most = replace(most, peak=side_by_side)
        self._access = most
        return StepPlan(
            f"{described(examiner.judge.scoring, self._learners(), examiner.method)}, {what}",
            passes=len(examiner) * sum(passes for _, passes in plans),
            access=replace(most, peak=min(most.peak, session.memory)),
            output=division.train,
            more_passes="or thereabouts, each over part of the rows",
        )

    def _learners(self) -> str:
        learners = (one.learner or self.examiner.judge.learner for one in self.candidates)
        return " or ".join(dict.fromkeys(learner.label for learner in learners if learner))


def _plan(judge: SplitScorer, branch: Branch, division: TrainTestSplit) -> tuple[Access, int]:
    """The most that a branch needs at once, and its passes."""
    with on_training_rows(branch.name):
        plans = Pipeline(branch.steps).plan(division.train)
    accesses, passes = [plan.access for plan in plans], sum(plan.passes for plan in plans)
    outputs = [division.train, *(plan.output for plan in plans)]
    reached = [division.with_rows(train, _same_columns(division.test, train)) for train in outputs]
    with reserving(sum(plan.model_bytes for plan in plans)):
        for end in branch.ends:
            passes += _SCORING_PASSES
            try:
                own = replace(judge, learner=end.learner or judge.learner)
                accesses.append(own.plan(reached[end.depth]))
            except BudgetError:
                # All features may be skipped, and a size of auto is not known yet.
                if not end.optional and outputs[end.depth].shape[1] < division.train.shape[1]:
                    raise
                accesses.append(replace(accesses[0], peak=current().memory))
        sides = reached[-1].train, reached[-1].test
        kept = StackedRows(sides).kept_bytes if branch.forks else 0
        for size, forks in branch.forks.items():
            train, test = (side.select_columns(range(size or side.shape[1])) for side in sides)
            rows = division.with_rows(train, test)
            for access, more in (_plan(judge, fork, rows) for fork in forks):
                accesses.append(replace(access, peak=access.peak + kept))
                passes += more
    return max(accesses, key=lambda way: way.peak), passes


def _same_columns(rows: Dataset, like: Dataset) -> Dataset:
    """For plans: these rows, with the edits that are pending on others."""
    if rows.source is like.source:
        return replace(rows, stages=like.stages, view=like.view)
    return rows.meta(like.shape[1])
