"""Fits a tree of steps on training rows alone, and scores each candidate where it ends."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

from dimpipe.base.pipeline import Effort, Pipeline
from dimpipe.engine.executor import capacity
from dimpipe.engine.nested import SMALL_STORED_BYTES, in_this_thread
from dimpipe.engine.passes import map_tasks
from dimpipe.engine.session import current, reserving
from dimpipe.errors import BudgetError, DataError, JobError
from dimpipe.evaluation.candidates import Branch, Leaf
from dimpipe.evaluation.scoring import SplitResult, SplitScorer
from dimpipe.evaluation.train_test import TrainTestSplit, through
from dimpipe.learners.problem import LearnerError
from dimpipe.stats.columns import StackedRows
from dimpipe.storage.dask_source import DaskSource
from dimpipe.units import MB

Scored = list[tuple[int, SplitResult]]
"""Outcomes, each with its candidate's number."""

# A pass over less than this is too few tasks to keep even a small cluster busy.
_SMALL_BYTES = 64 * MB


class Divisions(Protocol):
    def __getitem__(self, number: int, /) -> TrainTestSplit: ...


@dataclass(frozen=True, eq=False)
class _BySize:
    division: TrainTestSplit

    def __getitem__(self, size: int) -> TrainTestSplit:
        return self.division.truncated(size)


@dataclass(frozen=True, eq=False)
class Walk:
    judge: SplitScorer
    parallel: bool
    """Whether whole branches may run side by side, each in a share of the memory."""
    in_a_share: bool = False

    def over(self, divisions: Divisions, work: Sequence[tuple[int, Branch]]) -> Scored:
        """Each branch on the division of that number. Large rows spread each pass instead."""
        scored: Scored = []
        if self.parallel and len(work) > 1 and (limits := _limits(divisions[0], len(work))):
            # A last round would leave most threads idle, so those few take turns.
            slots = capacity().workers * capacity().threads
            left = len(work) % slots * (len(work) > slots >= 2 * (len(work) % slots))
            shared, together = (replace(self, in_a_share=True), divisions, limits), len(work) - left
            with suppress(BudgetError):  # then all take turns, with all of the memory
                label = f"scoring {together:,} settings and folds"
                for found, labels in map_tasks(_task, shared, work[:together], label=label):
                    scored += found
                    current().passes.extend(labels)
                work = work[together:]
        for split, branch in work:
            scored += self.along(branch, divisions[split])
        return scored

    def along(self, branch: Branch, division: TrainTestSplit) -> Scored:
        pipeline, scored = Pipeline([step.unfitted() for step in branch.steps]), []
        with _Meter() as fitting, on_training_rows(branch.name):
            reached = _fitted(pipeline, division)
            if _readers(branch) > 1:
                with reserving(pipeline.model_bytes):
                    reached = _kept(reached)
        with reserving(pipeline.model_bytes + _left_behind(division, reached)):
            for end in (end for end in branch.ends if end.depth == len(pipeline)):
                scored += self._at(end, reached, branch.name)
            forks = [(size, fork) for size, forks in branch.forks.items() for fork in forks]
            scored += self.over(_BySize(reached), forks)
        scored = _charged(scored, [fitting.effort])
        del reached
        for end in (end for end in branch.ends if end.depth < len(pipeline)):
            with reserving(pipeline.model_bytes):
                found = self._at(end, division.through(pipeline.steps[: end.depth]), branch.name)
            scored += _charged(found, pipeline.efforts[: end.depth])
        return scored

    def _at(self, end: Leaf, division: TrainTestSplit, name: str) -> Scored:
        judge = replace(self.judge, learner=end.learner or self.judge.learner)
        try:
            with _Meter() as scoring:
                outcomes = judge.score(division, list(end.sizes.values()))
        except (BudgetError, LearnerError) as error:
            if end.optional and not (self.in_a_share and isinstance(error, BudgetError)):
                return [(number, SplitResult(failure=str(error))) for number in end.sizes]
            if isinstance(error, BudgetError) or not name:
                raise
            raise LearnerError(
                f"evaluate, for {name} or a setting fitted with it: {error}"
            ) from None
        seconds, passes = scoring.effort.seconds, scoring.effort.passes
        timed = (replace(one, scoring_seconds=seconds, passes=passes) for one in outcomes)
        return list(zip(end.sizes, timed, strict=True))


@contextmanager
def on_training_rows(name: str) -> Iterator[None]:
    """Explains a refusal that the whole input would not have met."""
    try:
        yield
    except (DataError, JobError) as error:
        at = name and f", for {name}"
        message = f"evaluate{at}, with the steps fitted on training rows alone: {error}"
        raise JobError(message) from None


def _fitted(pipeline: Pipeline, division: TrainTestSplit) -> TrainTestSplit:
    train = pipeline.fit_dataset(division.train)
    computed = 0 if train.source is division.train.source else train.source.resident_bytes
    with reserving(pipeline.model_bytes + computed):
        return division.with_rows(train, through(pipeline.steps, division.test), pipeline.steps)


def _readers(branch: Branch) -> int:
    return sum(map(len, branch.forks.values())) + len(branch.ends) * bool(branch.forks)


def _kept(division: TrainTestSplit) -> TrainTestSplit:
    """Reduced rows are computed once for all that follows."""
    train = division.train
    if not train.stages or train.shape[1] >= train.source.shape[1]:
        return division
    train, test = StackedRows((train, division.test)).for_many_passes().parts
    return division.with_rows(train, test)


def _left_behind(before: TrainTestSplit, after: TrainTestSplit) -> int:
    """The memory of rows that later passes no longer read, and so do not count."""
    sources = {before.train.source} - {after.train.source, after.test.source}
    return sum(source.resident_bytes for source in sources)


def _limits(division: TrainTestSplit, units: int) -> dict[str, Any] | None:
    """Each task's session, if the rows are in memory or few, and every thread has work."""
    sides = (division.train, division.test, division.held_out or division.test)
    sources, offered, session = {side.source for side in sides}, capacity(), current()
    size, slots = sum(source.nbytes for source in sources), offered.workers * offered.threads
    stored = [source for source in sources if not source.in_memory]
    if stored and (size > SMALL_STORED_BYTES or any(isinstance(one, DaskSource) for one in stored)):
        return None
    if slots == 1 or units < offered.threads or (2 * units < slots and size > _SMALL_BYTES):
        return None
    standing = session.reserved + StackedRows(sides[:2]).held_bytes
    share = standing + (session.memory - standing) // offered.threads
    return {"memory": share, "reserved": session.reserved, "scratch": session.scratch}


def _task(
    shared: tuple[Walk, Divisions, dict[str, Any]], item: tuple[int, Branch]
) -> tuple[Scored, list[str]]:
    (walk, divisions, limits), (split, branch) = shared, item
    with in_this_thread(**limits) as session:
        return walk.along(branch, divisions[split]), session.passes


class _Meter:
    """Efforts are added to outcomes on the way back, so no pass ever has one as an operand."""

    def __enter__(self) -> "_Meter":
        self._started, self._passes = time.perf_counter(), len(current().passes)
        return self

    def __exit__(self, *_: object) -> None:
        passes = len(current().passes) - self._passes
        self.effort = Effort(passes, time.perf_counter() - self._started)


def _charged(scored: Scored, efforts: Sequence[Effort]) -> Scored:
    seconds, passes = sum(one.seconds for one in efforts), sum(one.passes for one in efforts)
    return [
        (number, replace(one, seconds=one.seconds + seconds, passes=one.passes + passes))
        for number, one in scored
    ]
