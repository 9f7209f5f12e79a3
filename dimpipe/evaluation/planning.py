"""Works out the memory and the passes that `fit_tree` will take on one split, reading no values."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from dimpipe.base.pipeline import Pipeline
from dimpipe.base.step import Step
from dimpipe.data.dataset import Dataset
from dimpipe.data.fusing import before
from dimpipe.data.row_edits import Logarithm, Scaling
from dimpipe.engine.access import Access, highest
from dimpipe.engine.nested import side_by_side_peak
from dimpipe.engine.session import current, holding, reserving
from dimpipe.errors import BudgetError
from dimpipe.evaluation.candidates import Branch, Leaf
from dimpipe.evaluation.fit_tree import explaining_refusals
from dimpipe.evaluation.scoring import SplitScorer
from dimpipe.evaluation.splits import TrainTestSplit
from dimpipe.selection.variables import Variables
from dimpipe.stats.columns import StackedRows


@dataclass(frozen=True, eq=False)
class BranchPlan:
    """The cost of a branch and of all below it."""

    branch: Branch
    """With the choices that the budget decides."""
    access: Access
    passes: int
    exact: bool
    """False if some step's passes depend on the values."""


def plan_branch(branch: Branch, split: TrainTestSplit, scorer: SplitScorer) -> BranchPlan:
    with explaining_refusals(branch.name):
        plans = Pipeline(branch.steps).plan(split.train)
    passes = sum(plan.passes for plan in plans) + _transforming_passes(branch.steps)
    at_depth = [split]
    for depth, plan in enumerate(plans, 1):
        rows = split.with_rows(plan.output, _meta_like(split.test, plan.output))
        at_depth.append(replace(rows, fitted=(*split.fitted, *branch.steps[:depth])))

    leaves, later, exact = [], [], not any(plan.more_passes for plan in plans)
    with reserving(sum(plan.model_bytes for plan in plans)), holding(*split.datasets):
        for leaf in branch.leaves:
            try:
                access, scoring = _plan_leaf(leaf, at_depth[leaf.depth], split, scorer)
            except BudgetError as refusal:
                if not leaf.optional or current().in_share:
                    raise
                leaves.append(replace(leaf, refusal=str(refusal)))
                continue
            leaves.append(leaf)
            later.append(access)
            passes += scoring
            exact &= scoring > 0 or not leaf.optional
            if leaf.depth < len(plans):  # both sides are transformed again
                passes += 2 * _transforming_passes(branch.steps[: leaf.depth])
        keeping, below = _plan_children(branch, at_depth[-1], scorer)
    if keeping:
        later.append(keeping)
        passes += 2  # one for each side
    later += [plan.access for plan in below]
    settled = replace(
        branch,
        leaves=leaves,
        children=[
            (size, one.branch) for (size, _), one in zip(branch.children, below, strict=True)
        ],
        keeps_rows=keeping is not None,
        later_peak=max((access.peak for access in later), default=0),
    )
    return BranchPlan(
        settled,
        highest([*(plan.access for plan in plans), *later]),
        passes + sum(plan.passes for plan in below),
        exact and all(plan.exact for plan in below),
    )


def _transforming_passes(steps: Sequence[Step]) -> int:
    return sum(step.transforming_passes() for step in steps)


def _plan_leaf(
    leaf: Leaf, rows: TrainTestSplit, given: TrainTestSplit, scorer: SplitScorer
) -> tuple[Access, int]:
    """`rows` are those that the leaf scores, and `given` those that its branch starts from."""
    ways, total = [], 0
    for own, sizes in scorer.for_leaf(leaf):
        try:
            access, passes = own.plan(rows, list(sizes.values()))
        except BudgetError:
            selects = any(hasattr(step, "get_support") for step in rows.fitted)
            if current().in_share or not selects or rows.train.shape[1] < given.train.shape[1]:
                raise
            # A selection that finds its own size is planned at full width: only the run can tell.
            access, passes = own.plan(_leading(rows, 1), [0] * len(sizes))
            access = replace(access, peak=current().memory)
            if leaf.optional:  # it is left out, unless the selection drops enough
                passes = 0
        if own.learner is None:  # the test rows are prepared again, to be compared with
            passes += _transforming_passes(rows.fitted[: own.reference.n_steps])
        ways.append(access)
        total += passes
    return highest(ways), total


def _plan_children(
    branch: Branch, rows: TrainTestSplit, scorer: SplitScorer
) -> tuple[Access | None, list[BranchPlan]]:
    """How the branch's output is kept for its children, if it is; and their plans.

    Reduced rows that several will use are kept, unless that leaves too little memory for one.
    """

    def on(split: TrainTestSplit) -> list[BranchPlan]:
        with holding(*split.datasets):
            plans = [plan_branch(one, _leading(split, at), scorer) for at, one in branch.children]
            together = (side_by_side_peak(one.access, split.datasets, len(plans)) for one in plans)
            return [replace(one, access=way) for one, way in zip(plans, together, strict=True)]

    train = rows.train
    reused = bool(branch.children) and len(branch.children) + len(branch.leaves) > 1
    # Normalizing and logarithms are quick to repeat, and `seurat_v3` needs the counts behind them.
    computed = train.stages and before(train, Scaling, Logarithm) is train
    if reused and computed and train.shape[1] < train.source.shape[1]:
        with suppress(BudgetError):
            kept, access, _ = StackedRows((train, rows.test)).plan_for_many_passes()
            return access, on(rows.with_rows(kept.parts[0], kept.parts[1]))
    return None, on(rows)


def _leading(split: TrainTestSplit, size: int) -> TrainTestSplit:
    """The split with its first so many variables; 0 stands for all."""
    variables = Variables.of(split.train)
    columns = range(variables.starts[min(size or len(variables), len(variables))])
    return split.with_rows(split.train.select_columns(columns), split.test.select_columns(columns))


def _meta_like(test: Dataset, train: Dataset) -> Dataset:
    """The test rows, with the edits that are planned for the training rows."""
    if test.source is train.source:
        return train.with_rows_of(test)
    width = train.shape[1]
    chosen = not train.stages and width <= test.shape[1]
    return test.select_columns(range(width)) if chosen else test.meta(width)
