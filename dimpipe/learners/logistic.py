"""Logistic regression by Newton's method, each subset starting from the fit of those it shares.

The objective is scikit-learn's, C x log loss + |w|^2 / 2, solved to convergence.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from dimpipe.learners.in_memory import InMemory, Split
from dimpipe.learners.problem import Family, FitError, Problem, Scores
from dimpipe.numerics.arrays import Array

# A fit ends when what is left of the way, as a squared count of standard errors, is this short.
_CONVERGED = 1e-7
# While each step shrinks by this much, the curvature need not be measured again.
_QUICK_DESCENT = 1e-2
_MOST_STEPS = 200
# Gives the intercepts, whose sum is free, and any constant column a curvature.
_LEAST_PENALTY = 1e-9


class LogisticScorer(InMemory):
    method = "by Newton's method, from the fit of the shared columns"

    def __init__(self, problem: Problem, strength: float) -> None:
        super().__init__(problem, partial(_score_family, strength))

    def task_bytes(self, size: int) -> int:
        classes = self.problem.n_classes
        rows = 8 * self.problem.rows.shape[0] * ((2 + classes) * (size + 1) + 5 * classes + 24)
        return rows + 24 * (classes * (size + 1)) ** 2


def probabilities(logits: Array) -> Array:
    """In place. One row of logits is the second of two classes; more are one for each class."""
    if len(logits) == 1:
        np.exp(np.negative(logits, out=logits), out=logits)
        logits += 1
        return np.reciprocal(logits, out=logits)
    logits -= logits.max(axis=0)
    np.exp(logits, out=logits)
    logits /= logits.sum(axis=0)
    return logits


def indicators(codes: Array, classes: int, dtype: type = float) -> Array:
    """Outputs x rows, as `probabilities` gives them."""
    return (codes == np.arange(classes == 2, classes)[:, None]).astype(dtype)


@dataclass(frozen=True, eq=False)
class _Objective:
    design: Array
    """Ones, and then the columns."""
    truth: Array
    penalty: Array

    def gradient(self, weights: Array) -> tuple[Array, Array]:
        chances = probabilities(weights @ self.design)
        # Unlike `@`, `dot` lets other threads run even when its result is small.
        slopes = np.dot(chances - self.truth, self.design.T)
        return (slopes + self.penalty * weights).ravel(), chances

    def curvature(self, chances: Array) -> Array:
        outputs, width = len(chances), len(self.design)
        if outputs == 1:
            weighted = self.design * np.sqrt(chances * (1 - chances))
            hessian = np.dot(weighted, weighted.T)
        else:
            weighted = (chances[:, None] * self.design).reshape(outputs * width, -1)
            hessian, own = -np.dot(weighted, weighted.T), np.dot(weighted, self.design.T)
            for start in range(0, outputs * width, width):
                hessian[start : start + width, start : start + width] += own[start : start + width]
        diagonal = np.einsum("ii->i", hessian)
        diagonal += np.tile(self.penalty, outputs) + _LEAST_PENALTY * (1 + diagonal)
        return hessian

    def minimum(self, weights: Array, start: tuple[Array, Array] | None = None) -> Array | None:
        """`start` is the gradient and curvature at `weights`, if they are known."""
        if start is None:
            gradient, chances = self.gradient(weights)
            start = gradient, self.curvature(chances)
        gradient, inverse = start[0], np.linalg.inv(start[1])
        length, fresh = 1.0, True
        for _ in range(_MOST_STEPS):
            step = inverse @ gradient
            size, trial = gradient @ step, weights - length * step.reshape(weights.shape)
            if size < _CONVERGED:
                return trial
            new_gradient, new_chances = self.gradient(trial)
            new_size = new_gradient @ inverse @ new_gradient
            if length == 1 and new_size < _QUICK_DESCENT * size and new_size**2 < _CONVERGED * size:
                return trial - (inverse @ new_gradient).reshape(weights.shape)
            if new_size < size:
                weights, gradient, chances = trial, new_gradient, new_chances
                length, fresh = 1.0, False
            elif fresh:
                length /= 2
            if not fresh and not new_size < _QUICK_DESCENT * size:
                inverse, fresh = np.linalg.inv(self.curvature(chances)), True
        return None


def _score_family(strength: float, problem: Problem, split: Split, family: Family) -> Scores:
    assert split.y_train is not None and split.y_test is not None
    present = np.flatnonzero(np.bincount(split.y_train))
    codes = np.searchsorted(present, split.y_train)
    if len(present) == 1:
        raise FitError(0, "a fold trains on one class alone. Use fewer folds, or more rows.")
    # Standard columns, with the penalty to match, have the same optimum and a better condition.
    train, test, truth = split.train, split.test, indicators(codes, len(present))
    mean = train.mean(axis=1, keepdims=True)
    train -= mean
    scale = np.sqrt(np.einsum("ij,ij->i", train, train) / len(codes) + 1 / strength / len(codes))
    train /= scale[:, None]
    test, penalty = (test - mean) / scale[:, None], 1 / strength / scale**2

    shared, own = family.shared_and_own()
    fixed = 1 + len(shared)
    design = np.ones((1 + family.members.shape[1], len(codes)))
    design[1:fixed] = train[shared]
    penalties = np.concatenate([[0], penalty[shared], np.zeros(own.shape[1])])
    base = _Objective(design[:fixed], truth, penalties[:fixed])
    start = _converged(base.minimum(np.zeros((len(truth), fixed))), 0)
    shared_start = _SharedStart(base, start, train) if len(truth) == own.shape[1] == 1 else None
    start = np.pad(start, ((0, 0), (0, own.shape[1])))

    predicted = np.empty((len(own), test.shape[1]), present.dtype)
    for member, columns in enumerate(own):
        design[fixed:], penalties[fixed:] = train[columns], penalty[columns]
        known = shared_start.with_column(columns[0], penalties[-1]) if shared_start else None
        weights = _converged(_Objective(design, truth, penalties).minimum(start, known), member)
        logits = weights[:, 1:] @ test[[*shared, *columns]] + weights[:, :1]
        chosen = (logits[0] > 0).astype(np.intp) if len(truth) == 1 else logits.argmax(axis=0)
        predicted[member] = present.take(chosen)
    return problem.of_predictions(predicted, split.y_test)


class _SharedStart:
    """For two classes: the gradient and curvature at the shared fit, for any one more column."""

    def __init__(self, base: _Objective, weights: Array, columns: Array) -> None:
        self.gradient, chances = base.gradient(weights)
        self.curvature, spread = base.curvature(chances), (chances * (1 - chances))[0]
        self.slopes = np.dot(columns, (chances - base.truth)[0])
        self.links = np.dot(columns, (base.design * spread).T)
        self.own = np.einsum("ij,ij,j->i", columns, columns, spread)

    def with_column(self, column: int, penalty: float) -> tuple[Array, Array]:
        curvature = np.pad(self.curvature, (0, 1))
        curvature[-1] = curvature[:, -1] = [*self.links[column], self.own[column] + penalty]
        return np.append(self.gradient, self.slopes[column]), curvature


def _converged(weights: Array | None, member: int) -> Array:
    if weights is None:
        raise FitError(member, 'it did not converge. Lower "C", or standardize the columns.')
    return weights
