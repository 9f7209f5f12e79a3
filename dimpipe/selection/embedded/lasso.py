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
from dimpipe.selection.embedded.design import Design, Products
from dimpipe.selection.embedded.learner import (
    EmbeddedLearner,
    RegularizationPath,
    equivalent_gradient,
)

# The penalties to try, as shares of the least one that keeps no column.
_GRID = np.geomspace(1, 1e-4, 101)[1:]
_BISECTIONS = 30
# The path ends once the held-out loss has not improved for this many steps, or columns.
_PATIENCE, _PATIENCE_IN_COLUMNS = 15, 200
# A fit has converged when no weight changes its predictions by this share of the target's norm.
# A fold's fit gives only a loss, and can be rougher.
_TOL, _FOLD_TOL = 1e-9, 1e-5
_MAX_SWEEPS = 100_000
_LEAST_JOINING = 100
# A copy for quicker products costs about as much as this many.
_EXACT_PRODUCTS = 16
# A fold starts with the columns whose gradient on all the rows is this near the penalty.
_LIKELY_SHARE = 0.8
# Anderson acceleration extrapolates from this many sweeps (Bertrand and Massias, 2021).
_ANDERSON_DEPTH = 10
# Larger coefficients would lose too many of the residuals' digits.
_MAX_ANDERSON_COEFFICIENT = 1e4


class _Columns:
    """The design's columns as `sweep` reads them. From row-major values, each is copied once."""

    def __init__(self, design: Design) -> None:
        self.design, x = design, design.x
        self.rows = np.empty(0, np.uint32)
        self.products, self.n_products = Products(x, np.ones(x.shape[1])), 0
        self.starts, self.stops = np.zeros((2, x.shape[1]), np.uint64)
        self.copies = isinstance(x, np.ndarray) and not x.flags.f_contiguous
        if self.copies:
            self.values, self.filled = np.empty(x.size), 0  # only written pages take memory
        elif isinstance(x, np.ndarray):
            self.values, self.starts[:] = x.T.ravel(), np.arange(x.shape[1]) * len(x)
            self.stops[:] = self.starts + len(x)
        else:
            self.values, self.rows = x.data, x.indices.astype(np.uint32)
            self.starts[:], self.stops[:] = x.indptr[:-1], x.indptr[1:]

    def load(self, columns: Array) -> None:
        if not self.copies or not len(new := columns[self.stops[columns] == 0]):
            return
        edges = self.filled + len(self.design.x) * np.arange(len(new) + 1)
        self.values[edges[0] : edges[-1]].reshape(len(new), -1)[...] = self.design.x[:, new].T
        self.starts[new], self.stops[new], self.filled = edges[:-1], edges[1:], edges[-1]

    def gradient(self, errors: Array) -> Array:
        """`errors @ x`. On a long path only roughly, which is enough to see what joins."""
        self.n_products += 1
        if self.n_products == _EXACT_PRODUCTS:
            self.products = Products.of(self.design, np.arange(self.design.x.shape[1]))
        return self.products.backward(errors)

    @property
    def csc(self) -> tuple[Array, Array, Array, Array]:
        return self.values, self.rows, self.starts, self.stops


class _LassoSolver:
    """The lasso on the rows of one of the design's fits. Each solution starts the next."""

    def __init__(
        self, columns: _Columns, fit: int, forced: Array, standardize: bool, tol: float
    ) -> None:
        design = columns.design
        rows, width = design.fits[fit], design.x.shape[1]
        self.design, self.columns, self.forced = design, columns, forced
        self.used, self.ones = rows.astype(float), design.ones * rows
        self.count = self.ones @ self.ones
        self.means, self.squares = (moment[fit] for moment in design.moments)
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
        self.alpha = np.inf

    def start(self) -> float:
        """Fit the forced columns alone. Returns the least penalty that keeps the others out."""
        self.solve(np.inf)
        self.alpha = self.gradient_norms[~self.forced].max(initial=0) / self.count
        return self.alpha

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

    def solve(self, alpha: float, likely: Array | None = None) -> Array:
        """Fit at this penalty. Returns the norm of each variable's standardized weights.

        Only a working set of columns is swept, which starts with any that are `likely` to have
        weight. Of the others that should have some, the steepest then join it.
        """
        penalty, roots = alpha * self.count, np.sqrt(self.degrees)
        # The norms that `equivalent_gradient` takes to this penalty.
        penalties = np.minimum(penalty + (roots - 1) * self.noise, penalty * roots)
        penalties[self.forced] = 0
        # The strong rule of Tibshirani et al. (2012).
        least = alpha if alpha >= self.alpha else max(2 * alpha - self.alpha, alpha / 2)
        working = self.forced | self._has_weight()
        working |= self._steepest(self.gradient_norms >= least * self.count, working)
        working |= False if likely is None else likely
        while True:
            self.columns.load(self.variables.features(np.flatnonzero(working)))
            self._descend(np.flatnonzero(working), penalties)
            gradient = self.columns.gradient(self._training_errors(self.residuals))
            gradient /= self.penalty_factors
            norms = self._norms(np.where(self.squares > 0, gradient, 0).T)
            self.gradient_norms = equivalent_gradient(norms, self.degrees, self.noise)
            violating = (self.gradient_norms > alpha * self.count) & ~working
            if not violating.any():
                break
            working |= self._steepest(violating, working)
        self.alpha = alpha
        return self._norms(self.weights * self.spreads[:, None])

    def _steepest(self, wanting: Array, working: Array) -> Array:
        """Those with the steepest gradients, so that the working set at most doubles."""
        norms = np.where(wanting & ~working, self.gradient_norms, 0)
        most = max(int(working.sum()), _LEAST_JOINING)
        least = np.partition(norms, -most)[-most] if most < len(norms) else 0
        return (norms >= least) & (norms > 0)

    def loss(self, alpha: float, test: Array, likely: Array) -> float:
        self.solve(alpha, likely)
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
        return sweep(self.columns.csc, chosen, self.used, moments, penalty, state)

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
    reads_in_place = True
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

    def weights(self, design: Design, forced: Array) -> Array:
        """At `alpha`, as the design's fits x columns x outputs."""
        assert self.alpha is not None
        columns, found = _Columns(design), []
        for fit in range(len(design.fits)):
            solver = _LassoSolver(columns, fit, forced, self.standardize, _TOL)
            solver.solve(self.alpha)
            found.append(solver.weights)
        return np.array(found)

    def path(self, design: Design, sizes: tuple[int, int], forced: Array) -> RegularizationPath:
        smallest, largest = sizes
        columns = _Columns(design)
        whole = _LassoSolver(columns, 0, forced, self.standardize, _TOL)
        folds = [
            (_LassoSolver(columns, fit, forced, self.standardize, _FOLD_TOL), test)
            for fit, test in enumerate(design.test, 1)
        ]

        def size_of(weights: Array) -> int:
            return int(np.count_nonzero((weights > 0) | forced))

        previous = whole.start() or 1.0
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
            # A fold's solution is unique, so this hint saves work and tells it nothing.
            likely = whole.gradient_norms > _LIKELY_SHARE * alpha * whole.count
            losses = [solver.loss(alpha, test, likely) for solver, test in folds]
            steps.append((weights, losses, alpha))
            previous, size = alpha, size_of(weights)
            best = int(np.argmin([np.mean(step[1]) for step in steps]))
            added = size - size_of(steps[best][0])
            stale = len(steps) - 1 - best >= _PATIENCE or added >= _PATIENCE_IN_COLUMNS
            if size >= largest or (size >= smallest and stale):
                break
        path, held_out, penalties = map(np.array, zip(*steps[::-1], strict=True))
        baseline = np.array([solver.baseline(test) for solver, test in folds])
        return RegularizationPath(path, held_out, penalties, baseline)
