"""Refits steps on training rows alone, and scores them beside the same learner on all features."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile

from sklearn.base import clone

from dimpipe.catalog import prepares
from dimpipe.core.dataset import Dataset
from dimpipe.core.pipeline import Pipeline
from dimpipe.core.session import current, reserving
from dimpipe.core.step import Step, StepPlan
from dimpipe.errors import BudgetError, DataError, JobError
from dimpipe.evaluation.divisions import Division, Examiner
from dimpipe.evaluation.table import ALL_FEATURES, STEPS, Evaluation, Setting
from dimpipe.learners.problem import LearnerError


@dataclass(frozen=True)
class Refitted:
    """Steps fitted on one division's training rows, and the division as they leave it."""

    pipeline: Pipeline
    division: Division


def refit(steps: Sequence[Step], division: Division) -> Refitted:
    pipeline = Pipeline([clone(step) for step in steps])
    with _on_training_rows():
        train = pipeline.fit_dataset(division.train)
    computed = 0 if train.source is division.train.source else train.source.resident_bytes
    with reserving(pipeline.model_bytes + computed):
        test = _through(pipeline.steps, division.test)
    return Refitted(pipeline, division.with_rows(train, test))


def evaluate(examiner: Examiner, steps: Sequence[Step]) -> Evaluation:
    """All features means after the leading steps that only prepare them, such as `standardize`."""
    reduced, whole = Setting({"candidate": STEPS}), Setting({"candidate": ALL_FEATURES})
    notices: list[str] = []
    examiner.check_classes()
    steps = [step.settled_for(examiner.data) for step in steps]
    with reserving(examiner.held_bytes):
        for division in examiner:
            with reduced.measuring():
                fitted = refit(steps, division)
                with reserving(fitted.pipeline.model_bytes):
                    reduced.outcomes.append(examiner.score(fitted.division))
            leading = _preparing(fitted.pipeline.steps)
            del fitted
            if notices:
                continue
            try:
                with whole.measuring():
                    sides = (_through(leading, side) for side in (division.train, division.test))
                    whole.outcomes.append(examiner.score(division.with_rows(*sides)))
            except (BudgetError, LearnerError) as error:
                notices.append(f"evaluate: there is no score on all features to compare. {error}")
    settings = [reduced] if notices else [reduced, whole]
    learner = examiner.options.learner.label
    return Evaluation(learner, examiner.scoring, examiner.method, settings, notices)


def plan_evaluation(examiner: Examiner, steps: Sequence[Step]) -> StepPlan:
    """From the last division, which trains on as many rows as any."""
    [division] = deque(examiner, maxlen=1)
    steps = [step.settled_for(examiner.data) for step in steps]
    with reserving(examiner.held_bytes):
        with _on_training_rows():
            plans = Pipeline(steps).plan(division.train)
        accesses = [plan.access for plan in plans]
        outputs = [division.train, *(plan.output for plan in plans)]
        with reserving(sum(plan.model_bytes for plan in plans)):
            for train in (outputs[-1], outputs[len(_preparing(steps))]):
                test = _same_columns(division.test, train)
                try:
                    accesses.append(examiner.plan(division.with_rows(train, test)))
                except BudgetError:
                    # All features may be skipped, and a size of auto is not known yet.
                    if train.shape[1] < division.train.shape[1]:
                        raise
                    accesses.append(replace(accesses[0], peak=current().memory))
    learner = examiner.options.learner.label
    return StepPlan(
        f"{examiner.scoring} of {learner} on {examiner.method}, refitting every step",
        passes=len(examiner) * (sum(plan.passes for plan in plans) + 4),
        access=max(accesses, key=lambda way: way.peak),
        output=outputs[-1],
        more_passes="or thereabouts, each over part of the rows",
    )


@contextmanager
def _on_training_rows() -> Iterator[None]:
    """Explains a refusal that the whole input would not have met."""
    try:
        yield
    except (DataError, JobError) as error:
        raise JobError(f"evaluate, with the steps fitted on training rows alone: {error}") from None


def _same_columns(rows: Dataset, like: Dataset) -> Dataset:
    """For plans: these rows, with the edits that are pending on others."""
    if rows.source is like.source:
        return replace(rows, stages=like.stages, view=like.view)
    return rows.outline(like.shape[1])


def _preparing(steps: Sequence[Step]) -> list[Step]:
    return list(takewhile(lambda step: prepares(step.name), steps))


def _through(steps: Sequence[Step], data: Dataset) -> Dataset:
    for step in steps:
        data = step.transform_dataset(data)
    return data
