"""Fits a tree of steps on training rows alone, and scores each candidate at its leaf."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from dimpipe.base.pipeline import Effort, Pipeline
from dimpipe.data.dataset import Dataset
from dimpipe.engine.nested import map_fits
from dimpipe.engine.session import current, holding, reserving
from dimpipe.errors import BudgetError, DataError, JobError
from dimpipe.evaluation.candidates import Branch, Leaf
from dimpipe.evaluation.scoring import SplitResult, SplitScorer
from dimpipe.evaluation.splits import Splits, TrainTestSplit, transform
from dimpipe.learners.problem import LearnerError
from dimpipe.stats.columns import StackedRows

Scored = list[tuple[int, SplitResult]]
"""Results, each with its candidate's number."""

SplitAt = Callable[[int], TrainTestSplit]
"""Gives a branch its rows. The argument is a split's number at the root, and below it the size to
which the parent's last step is cut."""


def fit_tree(tree: list[Branch], splits: Splits, scorer: SplitScorer, parallel: bool) -> Scored:
    """Score every candidate on every split. With `parallel`, branches may run side by side."""
    work = [(number, branch) for number in range(len(splits)) for branch in tree]
    if parallel:
        return _fit_branches(work, splits.split, scorer, splits.datasets)
    return [found for item in work for found in _fit_branch((splits.split, scorer), item)]


def _fit_branches(
    work: list[tuple[int, Branch]], split_at: SplitAt, scorer: SplitScorer, data: list[Dataset]
) -> Scored:
    label = "scoring {count} settings and folds"
    with holding(*data):
        each = map_fits(_fit_branch, (split_at, scorer), work, data=data, label=label)
    return [found for scored in each for found in scored]


def _fit_branch(shared: tuple[SplitAt, SplitScorer], item: tuple[int, Branch]) -> Scored:
    """Fit a branch's steps, score its leaves, and go on to its children."""
    split_at, scorer = shared
    number, branch = item
    split, scorer = split_at(number), scorer.on_split(number)
    pipeline = Pipeline([step.unfitted() for step in branch.steps])
    stopwatch = Stopwatch()
    with explaining_refusals(branch.name):
        output = _fit_steps(pipeline, split, branch)
    effort = stopwatch.read()

    scored: Scored = []
    with reserving(pipeline.model_bytes), holding(*split.datasets):
        for leaf in branch.leaves:
            if leaf.refusal:
                scored += [(number, SplitResult(failure=leaf.refusal)) for number in leaf.sizes]
            elif leaf.depth == len(pipeline):
                scored += _score_leaf(leaf, output, scorer, branch.name)
        scored += _fit_branches(branch.children, output.truncated, scorer, output.datasets)
        scored = _add_efforts(scored, [effort])
        del output  # shallower leaves, such as all features, may need its memory
        for leaf in branch.leaves:
            if leaf.depth < len(pipeline) and not leaf.refusal:
                rows = split.transformed(pipeline.steps[: leaf.depth])
                found = _score_leaf(leaf, rows, scorer, branch.name)
                scored += _add_efforts(found, pipeline.efforts[: leaf.depth])
    return scored


def _fit_steps(pipeline: Pipeline, split: TrainTestSplit, branch: Branch) -> TrainTestSplit:
    """Fit on the training rows and transform both sides. Persist reduced rows that are reused."""
    train = pipeline.fit_dataset(split.train, later_peak=branch.later_peak)
    with reserving(pipeline.model_bytes), holding(train):
        test = transform(pipeline.steps, split.test)
        if branch.keeps_rows:
            train, test = StackedRows((train, test)).for_many_passes().parts
    return split.with_rows(train, test, pipeline.steps)


def _score_leaf(leaf: Leaf, split: TrainTestSplit, scorer: SplitScorer, name: str) -> Scored:
    stopwatch, results = Stopwatch(), dict[int, SplitResult]()
    try:
        for own, sizes in scorer.for_leaf(leaf):
            results.update(zip(sizes, own.score(split, list(sizes.values())), strict=True))
    except (BudgetError, DataError) as error:
        # In a share of the budget, a refusal makes `map_fits` try again with all of it.
        retried = isinstance(error, BudgetError) and current().in_share
        # All features may have gaps, say, that the kept ones do not.
        if leaf.optional and not retried:
            return [(number, SplitResult(failure=str(error))) for number in leaf.sizes]
        if not name or not isinstance(error, LearnerError):
            raise
        raise LearnerError(f"evaluate, for {name} or a setting fitted with it: {error}") from None
    effort = stopwatch.read()
    return [
        (number, replace(one, scoring_seconds=effort.seconds, passes=effort.passes))
        for number, one in results.items()
    ]


class Stopwatch:
    """Measures the seconds and the passes since it was made."""

    def __init__(self) -> None:
        self._started, self._passes = time.perf_counter(), len(current().passes)

    def read(self) -> Effort:
        return Effort(len(current().passes) - self._passes, time.perf_counter() - self._started)


def _add_efforts(scored: Scored, efforts: Sequence[Effort]) -> Scored:
    """Add the cost of fitting some steps to the results that depend on them.

    Timings are not handed down the tree instead, because the journal knows a task by a hash of its
    arguments. A timing among them would differ in a resumed run, and no saved result would match.
    """
    total = Effort(sum(one.passes for one in efforts), sum(one.seconds for one in efforts))
    return [(number, one.with_effort(total)) for number, one in scored]


@contextmanager
def explaining_refusals(name: str) -> Iterator[None]:
    """Say that a step's error arose on training rows, since the whole input might not cause it."""
    try:
        yield
    except (DataError, JobError) as error:
        where = f", for {name}" if name else ""
        message = f"evaluate{where}, with the steps fitted on training rows alone: {error}"
        raise JobError(message) from None
