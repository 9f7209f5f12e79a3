"""Fits of any estimator on some of the variables, side by side. Each gives their importances."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import scipy.sparse

from dimpipe.arrays.core import Array, Matrix
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access
from dimpipe.engine.executor import capacity
from dimpipe.engine.passes import map_tasks
from dimpipe.errors import BudgetError
from dimpipe.learners.in_memory import SplitValues
from dimpipe.learners.learner import is_too_wide_to_fill
from dimpipe.learners.native import on_threads, takes_categories, takes_gaps, takes_sparse
from dimpipe.learners.problem import FitError, LearnerError, LearningProblem
from dimpipe.learners.refit import as_fit_error, as_rows, fit_model, score_fitted
from dimpipe.selection.embedded.importance import (
    PERMUTED_ROWS,
    own_importances,
    permutation_importances,
    permutation_rows,
)
from dimpipe.selection.variables import Variables
from dimpipe.stats.columns import (
    StackedRows,
    gather_columns,
    gather_sparse,
    holding_footprint,
    table_footprint,
)

# A fit's own rows, and the copies that estimators commonly make.
_COPIES = 3
_NODE_BYTES = 64


@dataclass(frozen=True, eq=False)
class FitRequest:
    variables: Array
    split: int | None = None
    """None trains on all the rows."""
    shadows: Array = field(default_factory=lambda: np.empty((0, 2), np.int64))
    """Shuffled copies, which follow the variables: each one's variable, and its shuffle's seed."""
    seed: int | None = None
    """Replaces the estimator's own."""
    ranks: bool = True
    """Whether importances are wanted."""
    scores: bool = False
    rows: Array | None = None
    """The training rows of a probe, which only asks whether the model has importances."""


@dataclass(frozen=True, eq=False)
class FitResult:
    importances: Array | None
    """Of the variables and then the shadows. None if not wanted, or if the model has none."""
    score: Array | None = None
    """On the split's test rows; under temperature scaling, one for each temperature."""


@dataclass(frozen=True, eq=False)
class Layout:
    """The rows in the form that an estimator takes."""

    rows: StackedRows
    variables: Variables
    is_coded: Array
    """A mask of the variables that are one column of codes."""
    sparse: bool

    @classmethod
    def of(cls, data: Dataset, estimator: Any) -> Self:
        variables, gaps = Variables.of(data), takes_gaps(estimator)
        data, is_coded = data.allowing_missing() if gaps else data, np.zeros(len(variables), bool)
        if variables.categorical and takes_categories(estimator):
            data, is_coded = variables.coded(data), variables.is_category
            variables = Variables(np.arange(len(variables) + 1))
        wide = is_too_wide_to_fill(data, data.shape[1])
        return cls(StackedRows((data,)), variables, is_coded, wide and takes_sparse(estimator))

    def plan(self, estimator: Any, n_classes: int, shadows: bool) -> tuple[int, Access]:
        """How many fits a process has room for at once, and the pass that loads the rows."""
        (height, width), dtype = self.rows.shape, self.rows.parts[0].float_dtype
        table = table_footprint(height, width, dtype)
        size = table.held // 2
        if self.sparse:
            table = holding_footprint(self.rows)
            size = table.held // 3
        values = size * (1 + shadows) * _COPIES * (1 + min(PERMUTED_ROWS / height, 1))
        fit = round(values) + 64 * height * (n_classes + 1)
        fit += _forest_nodes(estimator, height) * (_NODE_BYTES + 8 * max(n_classes, 1))
        work, threads = f"fitting {height:,} rows in memory", capacity().threads
        while True:
            try:
                return threads, self.rows.room_for(replace(table, finish=threads * fit), work)
            except BudgetError:
                if threads == 1:
                    raise
                threads -= 1

    def load(self) -> Matrix:
        """Columns x rows."""
        if self.sparse:
            return gather_sparse(self.rows)[0].T.tocsr()
        return gather_columns(self.rows, self.rows.parts[0].float_dtype)


def _forest_nodes(estimator: Any, height: int) -> int:
    """About how many nodes scikit-learn's forests grow, which can outweigh the rows."""
    given = estimator.get_params()
    leaf, depth = given.get("min_samples_leaf"), given.get("max_depth") or 64
    if not isinstance(leaf, int) or "n_estimators" not in given:
        return 0
    leaves = min(height // leaf, 2 ** min(depth, 64), given.get("max_leaf_nodes") or height)
    return int(given["n_estimators"] * 2 * leaves)


@dataclass(frozen=True, eq=False)
class EstimatorFits:
    """Runs batches of fits. Each batch is journaled, so a run that was cut off resumes."""

    estimator: Any
    problem: LearningProblem
    """Without its rows."""
    values: Matrix
    """Columns x rows."""
    variables: Variables
    is_coded: Array
    at_once: int
    """How many fits a process has room for."""
    permutes: bool = False

    def run(self, requests: Sequence[FitRequest], label: str) -> list[FitResult]:
        # Threads that no fit would take are shared among the fits.
        available = capacity()
        side_by_side = min(self.at_once, -(-len(requests) // available.workers))
        shared = self, max(available.threads // side_by_side, 1)
        return map_tasks(_task, shared, requests, label=label, threads=self.at_once)

    def fit(self, request: FitRequest, threads: int) -> FitResult:
        from sklearn import clone

        problem, model = self.problem, clone(self.estimator)
        if request.seed is not None:
            seeds = [key for key in model.get_params() if key.endswith("random_state")]
            model.set_params(**dict.fromkeys(seeds, request.seed))
        train, test = self._sides(request)
        chosen = np.append(request.variables, request.shadows[:, 0])
        runs = Variables(np.append(0, np.cumsum(self.variables.sizes[chosen])))
        categories = runs.first[self.is_coded[chosen]].tolist()
        y, weights = problem.labels_at(train)
        with on_threads(model, threads):
            values = self._values(request, train)
            rows = values.T if isinstance(values, np.ndarray) else as_rows(values)
            fit_model(model, problem, rows, y, weights, categories)
            importances = own_importances(model, rows, weights, runs) if request.ranks else None
            del rows, values
            if not (request.scores or self.permutes):
                return FitResult(importances)
            y_test, test_weights = problem.labels_at(test)
            split = SplitValues(np.empty(0), np.empty(0), y, y_test, weights, test_weights)
            if request.ranks and self.permutes:
                importances = self._permuted(model, request, split, test, runs, importances)
            if not request.scores:
                return FitResult(importances)
            found = score_fitted(model, problem, split, as_rows(self._values(request, test)))
        return FitResult(importances, found.values[0])

    def _permuted(
        self,
        model: Any,
        request: FitRequest,
        split: SplitValues,
        test: Array,
        runs: Variables,
        own: Array | None,
    ) -> Array:
        seed = self.problem.seed if request.seed is None else request.seed
        at, donors, split = permutation_rows(self.problem, split, len(test), seed)
        split = replace(split, test=self._values(request, test[at]))
        # A variable that the model does not use cannot change its score.
        used = np.arange(len(runs)) if own is None else np.flatnonzero(own)
        shuffled = self._values(request, test[donors])
        return permutation_importances(model, self.problem, split, shuffled, runs, used)

    def _sides(self, request: FitRequest) -> tuple[Array, Array]:
        if request.split is None:
            train = np.arange(self.values.shape[1]) if request.rows is None else request.rows
            return train, train[:0]
        folds, split = self.problem.folds, request.split
        return np.flatnonzero(folds.training(split)), np.flatnonzero(folds.testing(split))

    def _values(self, request: FitRequest, rows: Array) -> Matrix:
        """The variables' features and then the shadows', as columns x rows."""
        parts = [(self.variables.features(request.variables), rows)]
        sources, seeds = request.shadows.T
        for run in np.split(np.arange(len(seeds)), np.flatnonzero(np.diff(seeds)) + 1):
            if len(run):
                shuffle = np.random.default_rng(seeds[run[0]]).permutation(self.values.shape[1])
                parts.append((self.variables.features(sources[run]), shuffle[rows]))
        if not isinstance(self.values, np.ndarray):
            return scipy.sparse.vstack([self.values[some][:, at] for some, at in parts], "csr")
        columns = [(feature, at) for features, at in parts for feature in features]
        values = np.empty((len(columns), len(rows)), self.values.dtype)
        for out, (feature, at) in zip(values, columns, strict=True):
            self.values[feature].take(at, out=out, mode="clip")
        return values


def _task(shared: tuple[EstimatorFits, int], request: FitRequest) -> FitResult:
    fits, threads = shared
    problem = fits.problem
    try:
        with as_fit_error(), np.errstate(over="ignore"):
            result = fits.fit(request, threads)
    except FitError as error:
        raise problem.failure(request.variables, error.reason) from None
    if request.ranks and request.rows is None and result.importances is None:
        raise LearnerError(f'{problem.learner} gave no importances. Set "importance: permutation".')
    if not all(np.isfinite(one).all() for one in vars(result).values() if one is not None):
        raise LearnerError(
            f"{problem.learner} gave an importance or a {problem.scoring} that is not a number. "
            "Use fewer folds, or another learner."
        )
    return result
