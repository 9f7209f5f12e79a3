"""Plans a job's evaluation, and then scores its candidates on every split."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dimpipe.base.pipeline import Effort
from dimpipe.base.step import StepPlan
from dimpipe.data.annotations import Annotations
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access, highest
from dimpipe.engine.nested import in_a_share, persist_if_small, side_by_side_peak
from dimpipe.engine.session import current
from dimpipe.errors import BudgetError, DataError, JobError
from dimpipe.evaluation.candidates import (
    ALL_FEATURES,
    NESTED,
    Branch,
    Candidate,
    build_tree,
    preprocessing_steps,
)
from dimpipe.evaluation.fit_tree import Stopwatch, fit_tree
from dimpipe.evaluation.options import Evaluate
from dimpipe.evaluation.planning import BranchPlan, plan_branch
from dimpipe.evaluation.predictions import Predictions, SplitPredictions
from dimpipe.evaluation.results import CandidateResult, Evaluation, choose, describe_scoring
from dimpipe.evaluation.scoring import SplitResult, SplitScorer
from dimpipe.evaluation.splits import Splits
from dimpipe.evaluation.stability import InputColumns, shared_rows
from dimpipe.units import counted

_CORRECTED = "repeats share their rows, so standard errors have Nadeau and Bengio's correction"


@dataclass(frozen=True, eq=False)
class EvaluationPlan:
    """All that `cross_validate` will do, settled without reading any values."""

    options: Evaluate
    splits: Splits
    """Those of the first repeat."""
    scorer: SplitScorer
    candidates: list[Candidate]
    tree: list[Branch]
    choosing: bool
    """Whether a sweep or compare picks among the candidates."""
    parallel: bool
    cost: StepPlan
    """Its passes and memory, as `dimpipe plan` shows them."""
    carried: Annotations
    """The `keep` columns of the input that is tested, by the numbers of its rows."""

    @property
    def nests(self) -> bool:
        return self.choosing and self.options.nested


def plan_evaluation(
    options: Evaluate,
    candidates: Sequence[Candidate],
    data: Dataset,
    test: Dataset | None,
    *,
    seed: int,
    choosing: bool,
) -> EvaluationPlan:
    """Split the rows and arrange the candidates, or raise whatever can be known to fail.

    Without `choosing` there is one candidate, and the learner is also scored on all features.
    """
    splits = Splits.of(options, data, test, seed)
    _check_options(options, splits, candidates)
    scorer = SplitScorer.of(options, splits, candidates, seed).for_splits(splits, options.repeats)
    nests = choosing and options.nested
    if splits.target is not None and (nests or not choosing):
        scorer = replace(scorer, predictions=(SplitPredictions(Path(), 0),))  # only to plan with
    candidates = [
        replace(one, learner=one.learner.for_target(splits.target)) if one.learner else one
        for one in candidates
    ]
    steps = candidates[0].steps
    _check_same_rows(candidates)
    all_features = Candidate(ALL_FEATURES, preprocessing_steps(steps), optional=True)
    comparable = all_features.row_keys == candidates[0].row_keys
    if not choosing and scorer.learner is not None and comparable:
        candidates.append(all_features)
    settled = (
        replace(one, steps=[step.settled_for(splits.data) for step in one.steps])
        for one in candidates
    )
    tree = build_tree(dict(enumerate(settled)))
    # A wrapper keeps all threads busy by itself, and its own passes resume in finer steps.
    parallel = choosing or not any(step.wraps_learner for step in steps)

    plans = _plan_tree(tree, splits, scorer)
    if (cached := persist_if_small(splits.data, _highest(plans))) is not splits.data:
        with suppress(BudgetError):  # then it is read again each time
            plans = _plan_tree(tree, replace(splits, data=cached), scorer)
            splits = replace(splits, data=cached)
    access = _highest(plans)
    if parallel:
        with splits.held():
            together = side_by_side_peak(access, splits.datasets, len(splits) * len(tree))
        tight = together is not access and together.peak == current().memory
        parallel = not tight or _suits_a_share(plans, splits, scorer)
        access = together if parallel else access
    passes, scorer = sum(plan.passes for plan in plans), replace(scorer, predictions=())
    if nests:
        with _inner_splits(options, splits, len(splits) - 1, seed) as inner:
            inner_plans = _plan_tree(tree, inner, scorer.for_splits(inner))
        passes += len(inner) * sum(plan.passes for plan in inner_plans)
        access = highest([access, _highest(inner_plans)])
    method = _repeated(splits.method, options.repeats)
    scoring = describe_scoring(scorer.scoring, _learner_names(candidates, scorer), method)
    what = f"for {counted(len(candidates), 'setting')}" if choosing else "refitting every step"
    what += ", and again inside each" * nests
    more = "" if all(plan.exact for plan in plans) else "; more if a step needs them"
    cost = StepPlan(
        f"{scoring}, {what}",
        passes=options.repeats * len(splits) * passes,
        access=access,
        output=data,
        more_passes=f"each over part of the rows{more}",
    )
    tree = [plan.branch for plan in plans]
    tested = data if test is None else test
    carried = tested.source_obs.only(tested.carried)
    return EvaluationPlan(
        options, splits, scorer, candidates, tree, choosing, parallel, cost, carried
    )


def _plan_tree(tree: list[Branch], splits: Splits, scorer: SplitScorer) -> list[BranchPlan]:
    split = splits.split(len(splits) - 1)  # it trains on as many rows as any
    with splits.held():
        return [plan_branch(branch, split, scorer) for branch in tree]


def _highest(plans: list[BranchPlan]) -> Access:
    return highest(plan.access for plan in plans)


def _suits_a_share(plans: list[BranchPlan], splits: Splits, scorer: SplitScorer) -> bool:
    """Whether fits that run side by side, each in a part of the budget, could follow the plans."""
    split = splits.split(len(splits) - 1)
    with suppress(BudgetError), splits.held(), in_a_share(splits.datasets):
        smaller = [plan_branch(plan.branch, split, scorer) for plan in plans]
        same = [plan.passes for plan in smaller] == [plan.passes for plan in plans]
        return same and not _highest(smaller).scratch
    return False


def _check_options(options: Evaluate, splits: Splits, candidates: Sequence[Candidate]) -> None:
    if options.repeats > 1 and splits.ordered:
        raise JobError(
            f"evaluate: the test rows are {splits.method}, the same in every repeat. "
            'Remove "repeats", or shuffle the rows with "cv: 5" if their order does not matter.'
        )
    if options.nested and any(one.name == NESTED for one in candidates):
        raise JobError(f'compare: "{NESTED}" is the name of the nested score. Rename that list.')


def _repeated(method: str, repeats: int) -> str:
    return method if repeats == 1 else f"{method}, drawn {repeats:,} times"


def _check_same_rows(candidates: Sequence[Candidate]) -> None:
    for one in candidates:
        if one.row_keys != candidates[0].row_keys:
            raise JobError(
                f"evaluate: {candidates[0].describe()} and {one.describe()} would be scored on "
                "different rows. Give every candidate the same steps up to its last filter_rows."
            )


def cross_validate(plan: EvaluationPlan) -> Evaluation:
    """Refit each candidate's steps on the training rows of each split, and score the test rows."""
    splits, scorer = plan.splits, plan.scorer
    splits.check_classes()
    by_candidate: list[list[SplitResult]] = [[] for _ in plan.candidates]
    choices: list[_InnerChoice] = []
    stored: list[SplitPredictions] = []
    repeats = plan.options.repeats
    for drawn in _draws(splits, repeats, scorer.seed):
        own = [_choose_inside(plan, drawn, at) for at in range(len(drawn))] if plan.nests else []
        # A plain sweep stores none: its choice is not yet known, and depends on these very rows.
        numbers = [one.candidate for one in own] if plan.choosing else [0] * len(drawn)
        places = enumerate(numbers if drawn.target is not None else (), len(stored))
        predictions = tuple(SplitPredictions.in_scratch(*place) for place in places)
        with drawn.held():
            storing = replace(scorer, predictions=predictions)
            for number, result in fit_tree(plan.tree, drawn, storing, plan.parallel):
                by_candidate[number].append(result)
        choices += own
        stored += predictions

    results, notices = [], []
    for candidate, found in zip(plan.candidates, by_candidate, strict=True):
        if failures := [one.failure for one in found if one.failure]:
            notices.append(f"evaluate: there is no score on all features to compare. {failures[0]}")
        else:
            results.append(CandidateResult(candidate, found, repeats))
    if plan.options.nested and not plan.choosing:
        notices.append(
            'evaluate: "nested" adds nothing without a sweep or a comparison. Every step is '
            "refitted in each fold, so the score is no tuning score."
        )
    nested = [
        by_candidate[one.candidate][at].with_effort(one.effort) for at, one in enumerate(choices)
    ]
    method = _repeated(splits.method, repeats)
    if scorer.learner is None and scorer.reference.standardized:
        method += ", against the standardized columns"
    learner = _learner_names(plan.candidates, scorer)
    return Evaluation(
        learner,
        scorer.scoring,
        method,
        results,
        notices,
        plan.choosing,
        splits.findings + [_CORRECTED] * (repeats > 1),
        InputColumns.of(splits.data),
        nested=CandidateResult(Candidate(NESTED, []), nested, repeats) if nested else None,
        nested_choices=[plan.candidates[one.candidate] for one in choices],
        predictions=_predictions(plan, stored),
        n_classes=splits.target.n_classes if splits.target else 0,
        shared=shared_rows(splits.folds, repeats),
    )


def _draws(first: Splits, repeats: int, seed: int) -> Iterator[Splits]:
    """The splits of each repeat. Those of later ones are not a job's with the next seed."""
    yield first
    for later in np.random.SeedSequence(seed).generate_state(repeats - 1).tolist():
        yield first.redrawn(later)


@dataclass(frozen=True)
class _InnerChoice:
    """The number of the candidate that some training rows chose, and what choosing took."""

    candidate: int
    effort: Effort


@contextmanager
def _inner_splits(options: Evaluate, outer: Splits, number: int, seed: int) -> Iterator[Splits]:
    """Splits of one outer split's training rows. An error says that it arose among them."""
    task = outer.target.task if outer.target else options.task
    try:
        with outer.held():
            yield Splits.of(options.inner(task), outer.split(number).train, None, seed)
    except (DataError, JobError) as error:
        where = f"evaluate, for the nested choice among the training rows of fold {number}"
        raise JobError(f"{where}: {error}") from None


def _choose_inside(plan: EvaluationPlan, outer: Splits, number: int) -> _InnerChoice:
    """A sweep's choice, made again inside one split's training rows.

    The sweep scores every candidate on every split anyway, so the nested score needs no further
    fit: it is the split's score of the candidate chosen here.
    """
    results = [CandidateResult(candidate, []) for candidate in plan.candidates]
    with _inner_splits(plan.options, outer, number, plan.scorer.seed) as inner, inner.held():
        stopwatch, scorer = Stopwatch(), plan.scorer.for_splits(inner)
        for candidate, result in fit_tree(plan.tree, inner, scorer, plan.parallel):
            results[candidate].splits.append(result)
    return _InnerChoice(results.index(choose(results)), stopwatch.read())


def _predictions(plan: EvaluationPlan, stored: list[SplitPredictions]) -> Predictions | None:
    if not stored or plan.splits.target is None:
        return None
    learners = (plan.candidates[one.candidate].learner or plan.scorer.learner for one in stored)
    probabilistic = all(learner is not None and learner.probabilistic() for learner in learners)
    classes = plan.splits.target.classes
    return Predictions(stored, plan.options.repeats, classes, probabilistic, plan.carried)


def _learner_names(candidates: Sequence[Candidate], scorer: SplitScorer) -> str:
    learners = (one.learner or scorer.learner for one in candidates)
    return " or ".join(dict.fromkeys(learner.label for learner in learners if learner))
