"""The part of `select_embedded` that fits any estimator again and again: `rfe` and `boruta`."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.base.outputs import Curve, StepFigure
from dimpipe.base.step import StepPlan
from dimpipe.data.dataset import Dataset
from dimpipe.engine.session import reserving
from dimpipe.errors import JobError, listing
from dimpipe.learners.learner import Learner
from dimpipe.learners.problem import LearnerError, LearningProblem
from dimpipe.learners.splitters import Ordered, Splitter
from dimpipe.learners.target import sample_mask
from dimpipe.selection.embedded.boruta import CONFIRMED, TENTATIVE, Boruta, run_boruta
from dimpipe.selection.embedded.estimator_fits import EstimatorFits, FitRequest, Layout
from dimpipe.selection.embedded.rfe import Elimination, Rfe
from dimpipe.selection.selector import Selector
from dimpipe.selection.variables import Variables, variable_names
from dimpipe.units import MB, counted

# What importing scikit-learn's ensembles, or a boosting library, adds to a process.
_LIBRARY_BYTES = 160 * MB
# A fit on so many rows, with so many of a rare class, shows whether a model has importances.
_PROBE_ROWS, _PROBE_ROWS_OF_A_CLASS = 300, 20


class EliminatingSelector(Selector):
    """A subclass declares `method`, `importance`, `scoring`, `cv` and `n_features`."""

    dimensions = Selector.dimensions | {
        **dict.fromkeys(("ranking", "decisions", "hits", "trials"), ("feature",)),
        **dict.fromkeys(("sizes", "best_scores", "best_errors"), ("size",)),
    }

    def _eliminates(self) -> bool:
        return isinstance(self.checked().method, Rfe | Boruta)

    def _learner(self) -> Learner:
        learner = self._target_user()
        assert isinstance(learner, Learner)
        return learner

    def _plan_elimination(self, data: Dataset) -> StepPlan:
        (problem, _), method = self._problem(data), self.checked().method
        estimator, held = self._learner().estimator(problem), _LIBRARY_BYTES + problem.nbytes
        problem.check_folds()
        with reserving(held):
            layout = Layout.of(problem.dataset, estimator)
            at_once, access = layout.plan(estimator, problem.n_classes, isinstance(method, Boruta))
        return StepPlan(
            f"{method.name} with {problem.learner}{self._sampled(data, problem.dataset)}",
            passes=1,
            access=access,
            output=self._output_meta(data),
            model_bytes=48 * data.shape[1],
            held_bytes=held,
            choices=at_once,
        )

    def _eliminate(self, data: Dataset, plan: StepPlan) -> None:
        (problem, splitter), method = self._problem(data), self.checked().method
        sample, variables = problem.dataset, Variables.of(data)
        fits = self._fits(problem, splitter, plan.choices)
        forced = self._forced_mask(data)
        by_method = self._by_boruta if isinstance(method, Boruta) else self._by_rfe
        order, size, by_variable = by_method(fits, forced, *self._sizes(data))
        by_variable["ranking"] = np.argsort(order) + 1
        vars(self).update({f"{key}_": variables.repeat(one) for key, one in by_variable.items()})
        self.order_ = order[:size]
        self._keep(data, sample, self.order_)
        self.learner_, self.scoring_ = problem.learner, problem.scoring
        self.importance_ = "permutation" if fits.permutes else "own"
        if problem.target is not None:
            self.n_classes_ = problem.n_classes
        if fits.permutes or hasattr(self, "sizes_"):
            self._note_folds(splitter, sample)

    def _fits(self, problem: LearningProblem, splitter: Splitter, at_once: int) -> EstimatorFits:
        """Load the rows, and settle where importances come from."""
        sample, importance = problem.dataset, self.checked().importance
        estimator = self._learner().estimator(problem)
        layout = Layout.of(sample, estimator)
        problem = replace(problem.without_rows(), names=variable_names(sample))
        values = layout.load()
        fits = EstimatorFits(estimator, problem, values, layout.variables, layout.is_coded, at_once)
        # On its training rows, a model makes much of whatever tells levels, groups or times apart.
        misleading = sample.categories or sample.groups is not None or isinstance(splitter, Ordered)
        if importance == "permutation" or (importance == "auto" and misleading):
            return replace(fits, permutes=True)
        if _has_importances(fits):
            return fits
        if importance == "own":
            raise JobError(
                f"{self.name}: {problem.learner} has no feature_importances_ or coef_ for these "
                'columns. Remove "importance: own", and they will be found by permutation.'
            )
        return replace(fits, permutes=True)

    def _by_rfe(
        self, fits: EstimatorFits, forced: Array, smallest: int, largest: int
    ) -> tuple[Array, int, dict[str, Array]]:
        parameters, size = self.checked(), smallest
        elimination = Elimination(parameters.method, fits, forced)
        if smallest < largest:
            size = elimination.best_size(smallest, largest, parameters.n_features == "auto")
            self.sizes_, scores = elimination.curve()
            self.best_scores_, folds = scores.mean(axis=1), scores.shape[1]
            self.best_errors_ = scores.std(axis=1) / np.sqrt(max(folds - 1, 1))
            self.search_score_ = float(self.best_scores_[self.sizes_ == size][0])
        elimination.down_to(max(min(size, parameters.method.rank_to or size), int(forced.sum())))
        self.n_fits_ = elimination.n_fits
        return elimination.orders[0], size, {"scores": elimination.importances}

    def _by_boruta(
        self, fits: EstimatorFits, forced: Array, smallest: int, largest: int
    ) -> tuple[Array, int, dict[str, Array]]:
        record = run_boruta(self.checked().method, fits, forced)
        self.n_fits_ = int(record.trials.max())
        size = np.count_nonzero((record.decisions == CONFIRMED) | forced)
        learned = {name: getattr(record, name) for name in ("decisions", "hits", "trials")}
        learned["scores"] = record.importances
        return record.order(forced), int(np.clip(size, smallest, largest)), learned

    def nested_parameter(self) -> str | None:
        return "n_features" if self._has_fixed_size() and self._eliminates() else None

    def covering(self, smallest: int) -> Self:
        method = self.checked().method
        if not isinstance(method, Rfe):
            return self
        return self.unfitted(method=Rfe(step=method.step, rank_to=smallest))

    def evaluation_defaults(self) -> dict[str, Any]:
        if not self._eliminates():
            return super().evaluation_defaults()
        own = {key: getattr(self.checked(), key) for key in ("scoring", "max_rows")}
        return super().evaluation_defaults() | own | {"learner": self._learner()}

    def _elimination_figures(self) -> list[StepFigure]:
        caption = f"From the best down. A score is its {self.importance_} importance."
        kept = self._kept_columns(self.order_, caption)
        if len(getattr(self, "sizes_", ())) < 2:
            return [kept]
        curve = Curve(
            "As columns are eliminated",
            ("Columns", self.scoring_),
            self.sizes_,
            self.best_scores_,
            error=self.best_errors_,
            marked=(self.n_features_, self.search_score_),
            caption="The scores that chose the size, which are optimistic. It is marked.",
        )
        return [curve, kept]

    def _elimination_findings(self) -> list[str]:
        lines = [
            f"by {self.checked().method.name} with {self.learner_}{self._for_target()}, on "
            f"{self.importance_} importances from {counted(self.n_fits_, 'fit')}"
        ]
        if hasattr(self, "search_score_"):
            score = f"{self.scoring_} {self.search_score_:.4g}"
            lines.append(f"its own {score} chose the size, and is optimistic")
        if hasattr(self, "decisions_"):
            confirmed, tentative = map(self._decided, (CONFIRMED, TENTATIVE))
            rejected = len(self._variables) - len(confirmed) - len(tentative)
            line = f"{len(confirmed):,} confirmed, {rejected:,} rejected"
            if tentative:
                line += f", {len(tentative):,} tentative: {listing(tentative)}"
            lines.append(line)
        return lines

    def _elimination_notices(self) -> list[str]:
        if hasattr(self, "decisions_") and not self._decided(CONFIRMED):
            return ["boruta confirmed no column, so the best were kept without evidence."]
        return []

    def _decided(self, decision: int) -> list[str]:
        """The names of the variables with this decision."""
        found = np.flatnonzero(self.decisions_[self._variables.first] == decision)  # type: ignore[attr-defined]
        names = getattr(self, "variable_names_", self.features.names)
        return [f"x{at}" if names is None else names[at] for at in found]


def _has_importances(fits: EstimatorFits) -> bool:
    if hasattr(type(fits.estimator), "feature_importances_"):
        return True
    height, problem = fits.values.shape[1], fits.problem
    mask = sample_mask(height, problem.target, _PROBE_ROWS, problem.seed, _PROBE_ROWS_OF_A_CLASS)
    probe = FitRequest(np.arange(len(fits.variables)), rows=np.flatnonzero(mask[:]))
    try:
        [result] = fits.run([probe], "looking for importances")
    except LearnerError:  # its parameters may ask for more rows
        [result] = fits.run([replace(probe, rows=np.arange(height))], "looking for importances")
    return result.importances is not None
