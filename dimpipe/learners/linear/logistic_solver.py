"""Logistic regression's objective, log loss + penalty x w^2 / 2, and its minimum."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dimpipe.arrays.core import Array, diagonal_of
from dimpipe.arrays.weights import weighted

MOST_NEWTON_WEIGHTS = 100
"""With more, a Newton step costs as much as all of a quasi-Newton fit."""
REMEMBERED_STEPS = 20

# A fit ends when what is left of the way, as a squared count of standard errors, is this short.
_CONVERGED = 1e-7
# While each step shrinks by this much, the curvature need not be measured again.
_QUICK_DESCENT = 1e-2
_MOST_STEPS, _MOST_QUASI_STEPS = 200, 20_000
# Gives the intercepts, whose sum is free, and any constant column a curvature.
_LEAST_PENALTY = 1e-9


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


def log_losses(proba: Array, truth: Array) -> Array:
    right = np.einsum("k...,k...->...", proba, truth)
    if len(proba) == 1:
        right += (1 - proba[0]) * (1 - truth[0])
    return -np.log(np.maximum(right, 1e-300))


@dataclass(frozen=True, eq=False)
class Objective:
    design: Array
    """Ones, and then the columns."""
    truth: Array
    penalty: Array
    row_weights: Array | None = None

    def errors(self, proba: Array) -> Array:
        """The slope of each row's loss in its logits."""
        return weighted(proba - self.truth, self.row_weights)

    def spreads(self, proba: Array) -> Array:
        """The curvature of each row's loss in each of its logits."""
        return weighted(proba * (1 - proba), self.row_weights)

    def gradient(self, weights: Array) -> tuple[Array, Array]:
        proba = probabilities(weights @ self.design)
        # Unlike `@`, `dot` lets other threads run even when its result is small.
        slopes = np.dot(self.errors(proba), self.design.T)
        return (slopes + self.penalty * weights).ravel(), proba

    def curvature(self, proba: Array) -> Array:
        outputs, width = len(proba), len(self.design)
        if outputs == 1:
            scaled = self.design * np.sqrt(self.spreads(proba))
            hessian = np.dot(scaled, scaled.T)
        else:
            roots = None if self.row_weights is None else np.sqrt(self.row_weights)
            design = weighted(self.design, roots)
            scaled = (proba[:, None] * design).reshape(outputs * width, -1)
            hessian, own = -np.dot(scaled, scaled.T), np.dot(scaled, design.T)
            for start in range(0, outputs * width, width):
                hessian[start : start + width, start : start + width] += own[start : start + width]
        return _penalized(hessian, np.tile(self.penalty, outputs))

    def minimum(self, weights: Array, start: tuple[Array, Array] | None = None) -> Array | None:
        """`start` is the gradient and curvature at `weights`, if they are known."""
        if weights.size > MOST_NEWTON_WEIGHTS:
            return self._quasi_newton(weights)
        if start is None:
            gradient, proba = self.gradient(weights)
            start = gradient, self.curvature(proba)
        gradient, inverse = start[0], np.linalg.inv(start[1])
        length, fresh = 1.0, True
        for _ in range(_MOST_STEPS):
            step = inverse @ gradient
            size, trial = gradient @ step, weights - length * step.reshape(weights.shape)
            if size < _CONVERGED:
                return trial
            new_gradient, new_proba = self.gradient(trial)
            new_size = new_gradient @ inverse @ new_gradient
            if length == 1 and new_size < _QUICK_DESCENT * size and new_size**2 < _CONVERGED * size:
                return trial - (inverse @ new_gradient).reshape(weights.shape)
            if new_size < size:
                weights, gradient, proba = trial, new_gradient, new_proba
                length, fresh = 1.0, False
            elif fresh:
                length /= 2
            if not fresh and not new_size < _QUICK_DESCENT * size:
                inverse, fresh = np.linalg.inv(self.curvature(proba)), True
        return None

    def _quasi_newton(self, weights: Array) -> Array | None:
        """L-BFGS, from one matrix that stands for the curvature of every class."""
        (gradient, proba), shape = self.gradient(weights), weights.shape
        loss = self._loss(weights, proba)
        history = deque[tuple[Array, Array]](maxlen=REMEMBERED_STEPS)
        for number in range(_MOST_QUASI_STEPS):
            if number == 0 or (number >= 4 and number.bit_count() == 1):
                guess = self._rough_inverse(proba, shape)
            step, length = _two_loop_step(gradient, history, guess), 1.0
            if (size := gradient @ step) < _CONVERGED / 10:
                return weights - step.reshape(shape)
            while True:
                trial = weights - length * step.reshape(shape)
                new_gradient, proba = self.gradient(trial)
                new_loss = self._loss(trial, proba)
                if new_gradient @ step >= 0 or new_loss < loss - 1e-4 * length * size:
                    break
                if (length := length / 3) < 1e-12:
                    return None
            if (change := gradient - new_gradient) @ step > 0:
                history.append((length * step, change))
            weights, gradient, loss = trial, new_gradient, new_loss
        return None

    def _loss(self, weights: Array, proba: Array) -> float:
        losses = weighted(log_losses(proba, self.truth), self.row_weights)
        return losses.sum() + (self.penalty * weights**2).sum() / 2

    def _rough_inverse(self, proba: Array, shape: tuple[int, ...]) -> Callable[[Array], Array]:
        spreads = self.spreads(proba)
        scaled, totals = self.design * np.sqrt(spreads.mean(axis=0)), spreads.sum(axis=1)
        inverse = np.linalg.inv(_penalized(np.dot(scaled, scaled.T), self.penalty))
        shares = ((totals + 1) / (totals.mean() + 1))[:, None]

        def times(gradient: Array) -> Array:
            step = np.dot(gradient.reshape(shape), inverse) / shares
            # Adding the same to every class changes no probability.
            return (step - step.mean(axis=0) * (len(step) > 1)).ravel()

        return times


def _two_loop_step(
    gradient: Array, history: deque[tuple[Array, Array]], guess: Callable[[Array], Array]
) -> Array:
    """Nocedal's two loops, over past steps and the changes in the gradient that they made."""
    left, shares = gradient.copy(), []
    for step, change in reversed(history):
        shares.append(step @ left / (step @ change))
        left -= shares[-1] * change
    direction = guess(left)
    if history:
        step, change = history[-1]
        direction *= step @ change / (change @ guess(change))
    for step, change in history:
        direction += (shares.pop() - change @ direction / (step @ change)) * step
    return direction


def _penalized(hessian: Array, penalty: Array) -> Array:
    diagonal = diagonal_of(hessian)
    diagonal += penalty + _LEAST_PENALTY * (1 + diagonal)
    return hessian
