"""The lasso's path, by coordinate descent (Friedman, Hastie and Tibshirani, 2010).

A category is a group (Yuan and Lin, 2006): the penalty is on the norm of its standardized weights.
It is raised so that a category of noise comes in about when a numeric column of noise would.
"""

from typing import Annotated

import numpy as np
from pydantic import Field

from dimpipe.arrays.core import Array
from dimpipe.arrays.points import as_dense
from dimpipe.params import doc
from dimpipe.selection.embedded.learner import (
    Design,
    EmbeddedLearner,
    RegularizationPath,
    as_one_column,
)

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
        self.variables, self.degrees = design.variables, np.ones(len(design.variables))
        self.curvatures, self.spreads = self.squares.copy(), self.stds.copy()
        for variable, indicators in self.variables.categories():
            self._group(variable, indicators)
        self.weights = np.zeros((width, design.y.shape[1]))
        self.gradient_norms = np.zeros(len(self.variables))
        self.residuals = design.y.T.copy()
        self.sums = self.residuals @ self.ones
        # The norm of the target is also about the gradient of a standardized column of noise.
        self.noise = float(np.linalg.norm(self._training_errors(self.residuals)))
        self.tolerance = tol * self.noise
        if isinstance(x, np.ndarray):
            indptr = np.arange(width + 1, dtype=np.uint64) * len(x)
            self.csc = x.T.ravel(), np.empty(0, np.uint32), indptr
        else:
            self.csc = x.data, x.indices.astype(np.uint32), x.indptr.astype(np.uint64)
        # Fit the forced columns alone, and find the least penalty that keeps the others out.
        self.alpha = np.inf
        self.solve(np.inf)
        self.alpha = self.gradient_norms[~forced].max(initial=0) / self.count

    def _group(self, variable: int, indicators: slice) -> None:
        """Set a category's penalty, and a curvature that bounds the loss's in all its weights."""
        varying = indicators.start + np.flatnonzero(self.squares[indicators])
        if (levels := len(varying)) < 2:
            return
        x = self.design.x[:, varying]
        means, roots = self.means[varying], np.sqrt(self.squares[varying])
        scatter = as_dense((x.T * self.used) @ x) - self.count * np.outer(means, means)
        self.curvatures[varying] *= np.linalg.eigvalsh(scatter / np.outer(roots, roots))[-1]
        self.spreads[varying] *= np.sqrt(levels / (levels - 1))
        self.penalty_factors[varying], self.degrees[variable] = self.spreads[varying], levels - 1

    def _norms(self, values: Array) -> Array:
        """Each variable's norm, over its rows of features x outputs."""
        return np.sqrt(self.variables.sum(np.einsum("ij,ij->i", values, values)))

    def _has_weight(self) -> Array:
        return self.variables.sum(np.count_nonzero(self.weights, axis=1)) > 0

    def solve(self, alpha: float) -> Array:
        """Fit at this penalty. Returns the norm of each variable's standardized weights.

        Only a working set of columns is swept. Any other that should have weight then joins it.
        """
        penalty, roots = alpha * self.count, np.sqrt(self.degrees)
        # The norms that `as_one_column` takes to this penalty.
        penalties = np.minimum(penalty + (roots - 1) * self.noise, penalty * roots)
        penalties[self.forced] = 0
        # The strong rule of Tibshirani et al. (2012).
        least = alpha if alpha >= self.alpha else max(2 * alpha - self.alpha, alpha / 2)
        working = self.forced | self._has_weight()
        working |= self.gradient_norms >= least * self.count
        while True:
            self._descend(np.flatnonzero(working), penalties)
            gradient = self._training_errors(self.residuals) @ self.design.x / self.penalty_factors
            norms = self._norms(np.where(self.squares > 0, gradient, 0).T)
            self.gradient_norms = as_one_column(norms, self.degrees, self.noise)
            violating = (self.gradient_norms > alpha * self.count) & ~working
            if not violating.any():
                break
            working |= violating
        self.alpha = alpha
        return self._norms(self.weights * self.spreads[:, None])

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

    def _sweep(self, chosen: Array, penalties: Array) -> float:
        from dimpipe.selection.embedded.lasso_loops import sweep

        moments = self.means, self.curvatures, self.count
        penalty = self.variables.starts, penalties, self.penalty_factors
        state = self.weights, self.residuals, self.sums
        return sweep(self.csc, chosen, self.used, moments, penalty, state)

    def _descend(self, chosen: Array, penalties: Array) -> None:
        for _ in range(_MAX_SWEEPS // _ANDERSON_DEPTH):
            if self._sweep(chosen, penalties) <= self.tolerance:
                return
            active = chosen[self._has_weight()[chosen]]
            features = self.variables.features(active)
            weights, residuals = [self.weights[features]], [self.residuals.copy()]
            for _ in range(_ANDERSON_DEPTH):
                self._sweep(active, penalties)
                weights.append(self.weights[features])
                residuals.append(self.residuals.copy())
            self._anderson_step(active, penalties[active], np.array(weights), np.array(residuals))

    def _anderson_step(
        self, active: Array, penalties: Array, weights: Array, residuals: Array
    ) -> None:
        """Move to the affine combination of these iterates with the shortest step, if better."""
        features = self.variables.features(active)
        factors = self.penalty_factors[features, None]
        owners = np.repeat(np.arange(len(active)), self.variables.sizes[active])

        def objective(weights: Array, residuals: Array) -> float:
            errors = self._training_errors(residuals)
            squares = np.bincount(owners, ((weights * factors) ** 2).sum(axis=1))
            return np.vdot(errors, errors) / 2 + penalties @ np.sqrt(squares)

        steps = np.diff(weights, axis=0) * factors
        steps = steps.reshape(_ANDERSON_DEPTH, -1)
        free = np.linalg.lstsq((steps[-1] - steps[:-1]).T, steps[-1])[0]
        coefficients = np.concatenate([[0], free, [1 - free.sum()]])
        if np.abs(coefficients).max() >= _MAX_ANDERSON_COEFFICIENT:
            return
        new_weights = np.einsum("i,i...->...", coefficients, weights)
        new_residuals = np.einsum("i,i...->...", coefficients, residuals)
        if objective(new_weights, new_residuals) < objective(weights[-1], residuals[-1]):
            self.weights[features], self.residuals = new_weights, new_residuals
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
