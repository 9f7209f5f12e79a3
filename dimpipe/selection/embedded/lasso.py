"""The lasso's path, by coordinate descent (Friedman, Hastie and Tibshirani, 2010)."""

from typing import Annotated

import numpy as np
from pydantic import Field

from dimpipe.arrays.core import Array
from dimpipe.params import doc
from dimpipe.selection.embedded.learner import Design, EmbeddedLearner, RegularizationPath

# The penalties to try, as shares of the least one that keeps no column.
_GRID = np.geomspace(1, 1e-4, 101)[1:]
_BISECTIONS = 30
# The path ends once the held-out loss has not improved for this many steps.
_PATIENCE = 15
# A fit has converged when no weight changes its predictions by this share of the target's norm.
# A fold's fit gives only a loss, and can be rougher.
_TOL, _FOLD_TOL = 1e-9, 1e-5
_MAX_SWEEPS = 100_000
# Anderson acceleration extrapolates from this many sweeps (Bertrand and Massias, 2021).
_ANDERSON_DEPTH = 10
# Larger coefficients would lose too many of the residuals' digits.
_MAX_ANDERSON_COEFFICIENT = 1e4


class _LassoSolver:
    """The lasso on the rows in a mask. Each solution is the warm start of the next."""

    def __init__(
        self, design: Design, rows: Array, forced: Array, standardize: bool, tol: float
    ) -> None:
        x, width = design.x, design.x.shape[1]
        self.design, self.forced = design, forced
        self.used, self.ones = rows.astype(float), design.ones * rows
        self.count = self.ones @ self.ones
        self.means, self.squares = design.moments(rows)
        self.stds = np.sqrt(self.squares / self.count)
        # To standardize a column is to multiply its penalty by its standard deviation.
        self.penalty_factors = np.where(standardize & (self.squares > 0), self.stds, 1)
        self.weights = np.zeros((width, design.y.shape[1]))
        self.gradient_norms = np.zeros(width)
        self.residuals = design.y.T.copy()
        self.sums = self.residuals @ self.ones
        self.tolerance = tol * np.linalg.norm(self._training_errors(self.residuals))
        if isinstance(x, np.ndarray):
            indptr = np.arange(width + 1, dtype=np.uint64) * len(x)
            self.csc = x.T.ravel(), np.empty(0, np.uint32), indptr
        else:
            self.csc = x.data, x.indices.astype(np.uint32), x.indptr.astype(np.uint64)
        # Fit the forced columns alone, and find the least penalty that keeps the others out.
        self.alpha = np.inf
        self.solve(np.inf)
        self.alpha = self.gradient_norms[~forced].max(initial=0) / self.count

    def solve(self, alpha: float) -> Array:
        """Fit at this penalty. Returns each standardized column's weight, as a norm over outputs.

        Only a working set of columns is swept. Any other that should have weight then joins it.
        """
        penalties = np.where(self.forced, 0, alpha * self.count * self.penalty_factors)
        # The strong rule of Tibshirani et al. (2012).
        least = alpha if alpha >= self.alpha else max(2 * alpha - self.alpha, alpha / 2)
        working = self.forced | self.weights.any(axis=1)
        working |= self.gradient_norms >= least * self.count
        while True:
            self._descend(np.flatnonzero(working), penalties)
            gradient = self._training_errors(self.residuals) @ self.design.x / self.penalty_factors
            self.gradient_norms = np.where(self.squares > 0, np.linalg.norm(gradient, axis=0), 0)
            violating = (self.gradient_norms > alpha * self.count) & ~working
            if not violating.any():
                break
            working |= violating
        self.alpha = alpha
        return np.linalg.norm(self.weights, axis=1) * self.stds

    def loss(self, alpha: float, test: Array) -> float:
        self.solve(alpha)
        return self._loss(self.residuals, test)

    def baseline(self, test: Array) -> float:
        return self._loss(self.design.y.T, test)

    def _loss(self, residuals: Array, test: Array) -> float:
        errors = self._less_intercept(residuals)[:, test]
        return float(np.vdot(errors, errors) / 2 / (self.design.ones[test] ** 2).sum())

    def _less_intercept(self, residuals: Array) -> Array:
        return residuals - np.outer(residuals @ self.ones / self.count, self.design.ones)

    def _training_errors(self, residuals: Array) -> Array:
        return self._less_intercept(residuals) * self.used

    def _sweep(self, columns: Array, penalties: Array) -> float:
        from dimpipe.selection.embedded.lasso_loops import sweep

        moments = self.means, self.squares, self.count
        state = self.weights, self.residuals, self.sums
        return sweep(self.csc, columns, self.used, moments, penalties, state)

    def _descend(self, columns: Array, penalties: Array) -> None:
        for _ in range(_MAX_SWEEPS // _ANDERSON_DEPTH):
            if self._sweep(columns, penalties) <= self.tolerance:
                return
            active = columns[self.weights[columns].any(axis=1)]
            weights, residuals = [self.weights[active]], [self.residuals.copy()]
            for _ in range(_ANDERSON_DEPTH):
                self._sweep(active, penalties)
                weights.append(self.weights[active])
                residuals.append(self.residuals.copy())
            self._anderson_step(active, penalties[active], np.array(weights), np.array(residuals))

    def _anderson_step(
        self, active: Array, penalties: Array, weights: Array, residuals: Array
    ) -> None:
        """Move to the affine combination of these iterates with the shortest step, if better."""

        def objective(weights: Array, residuals: Array) -> float:
            errors = self._training_errors(residuals)
            return np.vdot(errors, errors) / 2 + penalties @ np.linalg.norm(weights, axis=1)

        steps = np.diff(weights, axis=0) * self.penalty_factors[active, None]
        steps = steps.reshape(_ANDERSON_DEPTH, -1)
        free = np.linalg.lstsq((steps[-1] - steps[:-1]).T, steps[-1])[0]
        coefficients = np.concatenate([[0], free, [1 - free.sum()]])
        if np.abs(coefficients).max() >= _MAX_ANDERSON_COEFFICIENT:
            return
        new_weights = np.einsum("i,i...->...", coefficients, weights)
        new_residuals = np.einsum("i,i...->...", coefficients, residuals)
        if objective(new_weights, new_residuals) < objective(weights[-1], residuals[-1]):
            self.weights[active], self.residuals = new_weights, new_residuals
            self.sums = self.residuals @ self.ones


class Lasso(EmbeddedLearner, title="lasso"):
    """Least squares with a penalty on the weights' sizes, which sets some to zero. For classes, on
    an indicator of each.
    """

    method = "the lasso"
    least_squares = True
    takes_weights = True
    numba = True

    alpha: Annotated[
        Annotated[float, Field(gt=0)] | None,
        doc("The penalty on the weights' sizes. By default it is found from n_features."),
    ] = None
    standardize: Annotated[
        bool,
        doc(
            "Penalize the weights of standardized columns, as glmnet does. With false, the "
            "penalty is scikit-learn's, which depends on the columns' units."
        ),
    ] = True

    def path(self, design: Design, sizes: tuple[int, int], forced: Array) -> RegularizationPath:
        smallest, largest = sizes
        whole = _LassoSolver(design, np.ones(len(design.y), bool), forced, self.standardize, _TOL)
        folds = [
            (_LassoSolver(design, train, forced, self.standardize, _FOLD_TOL), test)
            for train, test in zip(design.train, design.test, strict=True)
        ]

        def size_of(weights: Array) -> int:
            return int(np.count_nonzero((weights > 0) | forced))

        previous = whole.alpha or 1.0
        # Forced columns are also tried alone, just above the penalty that admits another.
        grid = previous * (np.append(1.001, _GRID) if forced.any() else _GRID)
        steps = []
        for alpha in [self.alpha] if self.alpha else grid:
            weights = whole.solve(alpha)
            # If too many columns came in at once, bisect for a penalty that keeps just enough.
            for _ in range(_BISECTIONS):
                if self.alpha or size_of(weights) <= largest:
                    break
                middle = np.sqrt(alpha * previous)
                middle_weights = whole.solve(middle)
                if size_of(middle_weights) >= largest:
                    alpha, weights = middle, middle_weights
                else:
                    previous = middle
            steps.append((weights, [solver.loss(alpha, test) for solver, test in folds], alpha))
            previous, size = alpha, size_of(weights)
            since_best = len(steps) - 1 - np.argmin([np.mean(losses) for _, losses, _ in steps])
            if size >= largest or (size >= smallest and since_best >= _PATIENCE):
                break
        path, losses, penalties = map(np.array, zip(*steps[::-1], strict=True))
        baseline = np.array([solver.baseline(test) for solver, test in folds])
        return RegularizationPath(path, losses, penalties, baseline)
