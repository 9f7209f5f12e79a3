"""Logistic regression, each subset starting from the fit of the columns that it shares.

The objective is scikit-learn's, C x log loss + |w|^2 / 2, solved to convergence. With
`standardize`, w is in units of the columns' standard deviations on the training rows.
"""

from functools import partial

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.weights import total_weight, weighted
from dimpipe.learners.in_memory import InMemory, SplitValues
from dimpipe.learners.linear.logistic_solver import (
    MOST_NEWTON_WEIGHTS,
    REMEMBERED_STEPS,
    Objective,
    indicators,
)
from dimpipe.learners.outputs import observed
from dimpipe.learners.problem import FitError, LearningProblem, Scores, SubsetFamily


class LogisticScorer(InMemory):
    method = "to convergence, from the fit of the shared columns"

    def __init__(self, problem: LearningProblem, strength: float, standardize: bool) -> None:
        super().__init__(problem, partial(_score_family, strength, standardize))

    def task_bytes(self, size: int) -> int:
        classes = self.problem.n_classes
        products = min(classes * (size + 1), MOST_NEWTON_WEIGHTS) + 3 * (size + 1)
        if self.problem.weights is not None:  # a weighted copy of the columns
            products += size + self.spare_columns
        rows = 8 * self.problem.rows.shape[0] * (products + 8 * classes + 24)
        return rows + 8 * (size + 1) * (4 * size + (2 * REMEMBERED_STEPS + 8) * classes)


def _score_family(
    strength: float,
    standardize: bool,
    problem: LearningProblem,
    split: SplitValues,
    family: SubsetFamily,
) -> Scores:
    assert split.y_train is not None and split.y_test is not None
    present = np.flatnonzero(np.bincount(split.y_train))
    codes = np.searchsorted(present, split.y_train)
    if len(present) == 1:
        raise FitError(0, "a fold trains on one class alone. Use fewer folds, or more rows.")
    # Rescaling the columns and their penalties together keeps the optimum and helps convergence.
    train, test, truth = split.train, split.test, indicators(codes, len(present))
    origin = train[:, :1].copy()  # about one of its values, a constant column is exactly zero
    train -= origin
    row_weights, count = split.train_weights, total_weight(split.train_weights, len(codes))
    mean = weighted(train, row_weights).sum(axis=1, keepdims=True) / count
    train -= mean
    variances = np.einsum("ij,ij->i", weighted(train, row_weights), train) / count
    penalty = np.where(standardize & (variances > 0), variances, 1) / strength
    scale = np.sqrt(variances + penalty / count)
    train /= scale[:, None]
    test, penalty = (test - origin - mean) / scale[:, None], penalty / scale**2

    shared, own = family.shared_and_own()
    fixed = 1 + len(shared)
    design = np.ones((1 + family.members.shape[1], len(codes)))
    design[1:fixed] = train[shared]
    penalties = np.concatenate([[0], penalty[shared], np.zeros(own.shape[1])])
    base = Objective(design[:fixed], truth, penalties[:fixed], row_weights)
    start = _converged(base.minimum(np.zeros((len(truth), fixed))), 0)
    one_more = len(truth) == own.shape[1] == 1 and fixed < MOST_NEWTON_WEIGHTS
    shared_start = _SharedStart(base, start, train) if one_more else None
    start = np.pad(start, ((0, 0), (0, own.shape[1])))

    scores, logits = [], np.full((1, problem.n_classes, test.shape[1]), -np.inf)
    logits[0, present[0]] = 0  # of two classes, only the second has weights
    for member, columns in enumerate(own):
        design[fixed:], penalties[fixed:] = train[columns], penalty[columns]
        known = shared_start.with_column(columns[0], penalties[-1]) if shared_start else None
        objective = Objective(design, truth, penalties, row_weights)
        weights = _converged(objective.minimum(start, known), member) if len(columns) else start
        fitted = weights[:, 1:] @ test[[*shared, *columns]] + weights[:, :1]
        logits[0, present[-len(truth) :]] = fitted
        try:
            found = problem.of_logits(logits, split.y_test, weights=split.test_weights)
        except FitError as error:
            raise FitError(member, error.reason) from None
        scores.append(observed(problem, found, logits))
    return Scores.joined(scores)


class _SharedStart:
    """For two classes: the gradient and Hessian at the fit of the shared columns, extended by any
    one more column. It saves each subset the first Newton step's pass over the rows.
    """

    def __init__(self, base: Objective, weights: Array, columns: Array) -> None:
        self.gradient, proba = base.gradient(weights)
        self.curvature, spread = base.curvature(proba), base.spreads(proba)[0]
        self.slopes = np.dot(columns, base.errors(proba)[0])
        self.links = np.dot(columns, (base.design * spread).T)
        self.own = np.einsum("ij,ij,j->i", columns, columns, spread)

    def with_column(self, column: int, penalty: float) -> tuple[Array, Array]:
        curvature = np.pad(self.curvature, (0, 1))
        curvature[-1] = curvature[:, -1] = [*self.links[column], self.own[column] + penalty]
        return np.append(self.gradient, self.slopes[column]), curvature


def _converged(weights: Array | None, member: int) -> Array:
    if weights is None:
        raise FitError(member, 'it did not converge. Lower "C".')
    return weights
