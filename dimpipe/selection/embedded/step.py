"""The `select_embedded` step."""

from contextlib import suppress
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.base.outputs import Curve, StepFigure
from dimpipe.base.step import StepPlan
from dimpipe.data.dataset import Dataset
from dimpipe.engine.passes import map_tasks
from dimpipe.engine.session import reserving
from dimpipe.errors import BudgetError
from dimpipe.learners.choices import Logistic, Ridge, as_estimator_choice
from dimpipe.learners.folds import Folds
from dimpipe.learners.scoring.metrics import Scoring
from dimpipe.learners.splitters import CrossValidation
from dimpipe.learners.third_party import Estimator
from dimpipe.learners.uses_target import LabelledData, UsesTarget
from dimpipe.params import Choice, OneOf, doc, mistake_at
from dimpipe.selection.embedded.boruta import Boruta
from dimpipe.selection.embedded.design import Design
from dimpipe.selection.embedded.elimination import EliminatingSelector
from dimpipe.selection.embedded.gates import GatedKernelRidge, GatedLogistic, GatedRidge
from dimpipe.selection.embedded.lasso import Lasso
from dimpipe.selection.embedded.learner import (
    DesignKind,
    EmbeddedLearner,
    RegularizationPath,
    load_design,
    plan_design,
)
from dimpipe.selection.embedded.rfe import Rfe
from dimpipe.selection.embedded.screening import screened_design, screening_bytes
from dimpipe.selection.search.trials import first_near_best, round_for_ties
from dimpipe.selection.selector import FeatureCount
from dimpipe.selection.variables import Variables
from dimpipe.stats.class_sums import ClassSums
from dimpipe.storage.masks import selected

EMBEDDED_LEARNERS = GatedRidge, GatedLogistic, GatedKernelRidge, Lasso
_Learner = OneOf("embedded learner", *EMBEDDED_LEARNERS, Estimator, shorthand=as_estimator_choice)
# The cost of a column under `auto`. It is twice Akaike's, because each is the best of many.
_COLUMN_COST = 4


class Penalty(Choice, title="penalty"):
    """Follow a growing penalty on the columns."""


class EmbeddedSelector(EliminatingSelector):
    """Keep the columns that a learner itself makes most use of.

    Under a growing penalty, each column has a gate, from 1 down to 0, that follows the gradient of
    the learner's fit; the lasso penalizes the weights themselves. `rfe` and `boruta` fit any
    estimator many times, on rows in memory. Held-out rows or Boruta's test choose the size. One
    pass. The columns' units do not matter, unless they do to an estimator.
    """

    name = "select_embedded"
    default_splits = 3
    dimensions = EliminatingSelector.dimensions | dict.fromkeys(
        ("path_sizes", "path_losses", "path_penalties"), ("step",)
    )

    learner: Annotated[Any, _Learner, doc("The model that weighs the columns.")] = "ridge"
    n_features: FeatureCount = "auto"
    cv: Annotated[
        CrossValidation | None,
        doc(
            "Shuffled folds, by number, or a kind. By default 3, ordered if a date sorts the rows."
        ),
    ] = None

    _: KW_ONLY
    method: Annotated[
        Annotated[Any, OneOf("method", Penalty, Rfe, Boruta)] | None,
        doc("How columns are dropped. By default penalty; for an estimator, rfe."),
    ] = None
    importance: Annotated[
        Literal["auto", "own", "permutation"],
        doc(
            "For rfe and boruta: the model's own, or the fall in its held-out score when a column "
            "is shuffled. auto permutes with categories, groups or ordered folds, or if it must."
        ),
    ] = "auto"
    scoring: Scoring = None

    @classmethod
    def check_rules(cls, parameters: Any) -> Any:
        learner = parameters.learner
        method = parameters.method or (Rfe() if isinstance(learner, Estimator) else Penalty())
        if not isinstance(method, Penalty):
            _refitted(learner, method).check(parameters.scoring, parameters.task)
            return parameters.model_copy(update={"method": method})
        if isinstance(learner, Estimator):
            raise mistake_at(
                ("method",), 'an estimator has no penalty path. Use "rfe" or "boruta".'
            )
        for key, unset in (("importance", "auto"), ("scoring", None)):
            if getattr(parameters, key) != unset:
                raise mistake_at(
                    (key,), f'"{key}" is for rfe and boruta. Set "method", or remove it.'
                )
        return super().check_rules(parameters)

    def _target_user(self) -> UsesTarget:
        parameters = self.checked()
        if self._eliminates():
            return _refitted(parameters.learner, parameters.method)
        return parameters.learner

    def plan(self, data: Dataset) -> StepPlan:
        if self._eliminates():
            return self._plan_elimination(data)
        learner = self.checked().learner
        labelled = self._labelled(data)
        folds, _ = self._folds(labelled)
        with reserving(numba=learner.numba):
            kind, access = plan_design(learner, labelled, folds)
            screening = 0
            if kind is DesignKind.MOMENTS and (size := screening_bytes(learner, labelled, folds)):
                with suppress(BudgetError), reserving(size):
                    (_, access), screening = plan_design(learner, labelled, folds), size
        return StepPlan(
            learner.method + self._sampled(data, labelled.dataset),
            passes=1,
            access=access,
            output=self._output_meta(data),
            model_bytes=9 * data.shape[1],
            numba=learner.numba,
            held_bytes=screening,
            choices=(kind, screening > 0),
        )

    def _fit(self, data: Dataset, plan: StepPlan) -> None:
        if self._eliminates():
            self._eliminate(data, plan)
            return
        learner, sizes = self.checked().learner, self._sizes(data)
        labelled = self._labelled(data)
        folds, splitter = self._folds(labelled)
        variables, forced = Variables.of(data), self._forced_mask(data)
        kind, screens = plan.choices
        design = screened_design(learner, labelled, folds, forced) if screens else None
        shared = learner, design or load_design(labelled, folds, kind), forced
        [path] = map_tasks(_path, shared, [sizes], label=learner.name)
        self.n_classes_ = labelled.n_classes
        self.path_sizes_ = np.count_nonzero((path.weights > 0) | forced, axis=1)
        self.path_losses_, self.path_penalties_ = path.losses.mean(axis=1), path.penalties
        step, size = self._best_step(path, _column_cost(folds, labelled), *sizes)
        self.scores_ = variables.repeat(path.weights[step])
        self.penalty_ = float(path.penalties[step])
        self.held_out_loss_ = float(self.path_losses_[step])
        self.baseline_loss_ = float(path.baseline.mean())
        # Forced columns come first. Ties in weight go by the total weight along the path.
        totals = round_for_ties(path.weights.sum(axis=0))
        order = np.lexsort([-totals, -round_for_ties(path.weights[step]), ~forced])
        self._keep(data, labelled.dataset, order[:size])
        self._note_folds(splitter, labelled.dataset)

    def _best_step(
        self, path: RegularizationPath, column_cost: float, smallest: int, largest: int
    ) -> tuple[int, int]:
        """The step of the path to use, and how many of its columns to keep."""
        sizes = self.path_sizes_
        allowed = np.flatnonzero((sizes >= smallest) & (sizes <= largest))
        if smallest == largest or len(allowed) < 2:
            step = max(np.flatnonzero(sizes >= smallest), default=0)
            return int(step), int(np.clip(sizes[step], smallest, largest))
        allowed = allowed[np.argsort(sizes[allowed], kind="stable")]
        if self.checked().n_features != "auto":
            step = allowed[round_for_ties(self.path_losses_)[allowed].argmin()]
            return int(step), int(sizes[step])
        # The first candidate is to keep no column. If it wins, the fewest allowed are kept.
        losses = np.vstack([path.baseline, path.losses[allowed]])
        costs = column_cost * np.append(0, sizes[allowed])
        winner = first_near_best(losses * (1 + costs)[:, None])
        if winner == 0:
            return int(allowed[0]), smallest
        step = allowed[winner - 1]
        return int(step), int(sizes[step])

    def figures(self) -> list[StepFigure]:
        if self._eliminates():
            return self._elimination_figures()
        kept = self._kept_columns(self._kept_by_score(self.scores_))
        sizes, losses = self.path_sizes_, self.path_losses_
        if len(losses) < 2:
            return [kept]
        gaps = np.abs(sizes - self.n_features_), np.abs(self.path_penalties_ - self.penalty_)
        chosen = np.lexsort(gaps)[0]
        curve = Curve(
            "Along the penalty's path",
            ("Columns with any weight", "Held-out loss"),
            sizes,
            losses,
            marked=(sizes[chosen], losses[chosen]),
            caption=f"With no column it is {self.baseline_loss_:.3g}. The kept size is marked.",
            wide=True,
        )
        return [curve, kept]

    def findings(self) -> list[str]:
        if self._eliminates():
            return [*super().findings(), *self._elimination_findings()]
        method = self.checked().learner.method
        how = f"by {method}{self._for_target()}, at a penalty of {self.penalty_:.3g}"
        findings = [*super().findings(), how]
        if hasattr(self, "baseline_loss_"):
            findings.append(
                f"held-out loss {self.held_out_loss_:.3g}, against {self.baseline_loss_:.3g} "
                "with no column"
            )
        return findings

    def notices(self) -> list[str]:
        if self._eliminates():
            return [*super().notices(), *self._elimination_notices()]
        notices, wanted = super().notices(), self.n_features_
        if (most := self.path_sizes_.max()) < wanted:
            notices.append(
                f"the learner gives weight to only {most:,} of the {wanted:,} columns kept; the "
                "rest are merely the first. Lower n_features."
            )
        return notices


def _refitted(learner: Any, method: Choice) -> UsesTarget:
    """The learner that `rfe` or `boruta` fits: a linear one loses its gates."""
    if isinstance(learner, GatedRidge):
        return Ridge(alpha=learner.alpha or 1)
    if isinstance(learner, GatedLogistic):
        return Logistic(C=learner.C or 1)
    if not isinstance(learner, Estimator):
        advice = 'Use ridge, logistic or an estimator, or remove "method".'
        raise mistake_at(("learner",), f"{method.name} cannot refit {learner.name}. {advice}")
    return learner


def _column_cost(folds: Folds, labelled: LabelledData) -> float:
    """The share of the held-out loss that a column must save, since noise saves some by luck.

    A loss that is summed over many classes varies less, so the share is then smaller.
    """
    tested = folds.rows_in(folds.test.sum(axis=0) > 0)
    y, weights = selected(labelled.y, tested), selected(labelled.weights, tested)
    n_tested = ClassSums.of(y, weights, 0).effective_size
    return _COLUMN_COST / n_tested / np.sqrt(max(labelled.n_classes - 1, 1))


def _path(
    shared: tuple[EmbeddedLearner, Design, Array], sizes: tuple[int, int]
) -> RegularizationPath:
    learner, design, forced = shared
    with np.errstate(over="ignore"):  # `exp` overflows harmlessly for a probability of 0
        return learner.path(design, sizes, forced)
