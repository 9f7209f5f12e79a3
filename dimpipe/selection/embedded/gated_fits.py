"""Learners on gated columns. Each makes several fits, which have rows and gates of their own."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from dimpipe.arrays.core import Array, diagonal_of
from dimpipe.learners.linear.logistic_solver import log_losses, probabilities
from dimpipe.linalg.kernels.kernel import Kernel
from dimpipe.selection.embedded.design import Design, Products
from dimpipe.selection.embedded.learner import equivalent_gradient
from dimpipe.selection.variables import Variables

# The share of the L2 penalty that intercepts bear. With none, softmax's could all shift together.
_INTERCEPT_L2 = 1e-6
# A Newton step of logistic regression is solved until this share of the gradient is left.
_NEWTON_FORCING = 0.05
_MAX_NEWTON_STEPS = 30
_FEW_COLUMNS = 10


class GatedFits(Protocol):
    """Gates are fits x columns, and multiply the columns as standardized on each fit's rows."""

    def gradient(self, gates: Array) -> Array:
        """The gradient in the gates of each fit's objective, over its rows. 0 at a closed gate."""

    def losses(self, gates: Array, test: Array) -> Array:
        """Each fit's mean loss on the rows of its mask in `test`."""


@dataclass(frozen=True, eq=False)
class SharedGates:
    """Fits with one gate for each variable, which all the indicators of a category share."""

    fits: GatedFits
    variables: Variables
    scales: Array
    """What multiplies each variable's standardized features at a gate of 1."""

    def gradient(self, gates: Array) -> Array:
        gradient = self.fits.gradient(self.variables.repeat(gates * self.scales))
        return self.variables.sum(gradient) * self.scales

    def losses(self, gates: Array, test: Array) -> Array:
        return self.fits.losses(self.variables.repeat(gates * self.scales), test)


@dataclass(eq=False)
class LinearFits:
    """Least squares or logistic regression, all the fits at once, by Newton-CG.

    The objective is the minimum of loss + l2 x weights^2 / 2. By the envelope theorem, its gradient
    in the gates needs only the fitted weights. Unlike the solver in `learners/linear`, this one
    forms no matrix of columns x columns, so it suits wide and sparse data.
    """

    design: Design
    fits: slice
    """Which of the design's."""
    l2: Array
    """Each fit's penalty on its squared weights."""
    logistic: bool
    tol: float = 1e-2
    """Fitting stops when the gradient is this share of that of a column of noise."""

    def __post_init__(self) -> None:
        design, y = self.design, self.design.y
        # Sparse columns are centred here, so that they take the very steps of dense ones.
        self.means, self.scales = design.moments[0][self.fits], design.scales(self.fits)
        self.train = design.fits[self.fits]
        self.counts, self.truth = self.train @ design.ones**2, y.T[:, None]
        means = y.T @ (self.train * design.ones).T / self.counts
        errors = (self.truth - means[..., None] * design.ones) * self.train
        self.target_squares = (errors**2).sum(axis=2, keepdims=True)
        self.tolerance = self.tol * np.linalg.norm(errors) / np.sqrt(len(self.train))
        # Outputs x fits x (1 + columns), with the intercept first. They are kept as a warm start.
        self.weights = np.zeros((*means.shape, 1 + design.x.shape[1]))
        if not self.logistic:
            self.weights[..., 0] = means
        # The columns in use, with their values and means.
        self.gates = np.ones(self.scales.shape)
        self._use_columns(np.arange(design.x.shape[1]))

    def gradient(self, gates: Array) -> Array:
        self._fit(gates, predicts=False)
        squares = (self.weights[..., 1:] ** 2).sum(axis=0)
        slopes = np.divide(squares, gates, out=np.zeros(gates.shape), where=gates > 0)
        return -slopes * (self.l2 / self.counts)[:, None]

    def noise_gradient(self, gates: Array) -> Array:
        """About the size of the gradient in the gate of a column of noise."""
        l2, counts, squares = self.l2[:, None], self.counts[:, None], self.target_squares
        curvatures = gates**2 * (squares if self.logistic else counts) + l2
        return gates * (squares / curvatures**2).sum(axis=0) * l2 / counts

    def losses(self, gates: Array, test: Array) -> Array:
        fitted = self._fit(gates, predicts=True)
        if self.logistic:
            ones = self.design.ones
            losses = log_losses(fitted, self.truth / ones) * ones**2
        else:
            losses = ((fitted - self.truth) ** 2).sum(axis=0) / 2
        return (losses * test).sum(axis=1) / (test @ self.design.ones**2)

    def _fit(self, gates: Array, *, predicts: bool) -> Array:
        """Update the weights. If asked, predict outputs x fits x rows."""
        self._drop_closed_columns(gates)
        scales = (gates * self.scales)[:, self.columns]
        l2 = np.outer(self.l2, np.append(_INTERCEPT_L2, np.ones(len(self.columns))))
        used, ones = np.append(0, 1 + self.columns), self.design.ones
        # Start from the weights that the new gates would give if no columns were correlated.
        was, now = self.gates[:, self.columns], gates[:, self.columns]
        curvatures, self.gates = self._curvatures(now), gates.copy()
        weights = self.weights[..., used]
        change = now * self._curvatures(was)[..., 1:] / curvatures[..., 1:]
        weights[..., 1:] *= np.divide(change, was, out=np.zeros_like(change), where=was > 0)
        weights[..., 1:][:, scales == 0] = 0
        for _ in range(_MAX_NEWTON_STEPS):
            linear = self._forward(weights, scales)
            # Rows are multiplied by `ones`, the roots of their weights. Probabilities are not.
            fitted = probabilities(np.divide(linear, ones, out=linear)) if self.logistic else linear
            errors = (fitted * ones if self.logistic else fitted) - self.truth
            gradient = self._backward(errors, scales) + l2 * weights
            if np.linalg.norm(gradient) <= self._tolerance:
                break
            step = self._newton_step(fitted, scales, l2, gradient, curvatures)
            if self.logistic:
                # Shorten a step that changes the logits by more than 1 on average.
                change = np.abs(self._forward(step, scales)).mean(axis=0)
                mean_change = (change * self.train) @ ones / self.counts
                step /= np.maximum(mean_change, 1)[:, None]
            weights -= step
            if not self.logistic:  # one step solves least squares
                fitted = self._forward(weights, scales) if predicts else fitted
                break
        self.weights[..., used] = weights
        return fitted

    @property
    def _tolerance(self) -> float:
        """Of the gradient's norm. Over many columns, each keeps its share of it."""
        return self.tolerance * math.sqrt(max(len(self.columns) / _FEW_COLUMNS, 1))

    def _curvatures(self, gates: Array) -> Array:
        """About the Hessian's diagonal, in the shape of the weights."""
        sizes = self.target_squares if self.logistic else self.counts[None, :, None]
        with_intercept = np.column_stack([np.ones(len(gates)), gates])
        return with_intercept**2 * sizes + self.l2[:, None]

    def _drop_closed_columns(self, gates: Array) -> None:
        """Keep a copy of just the columns that some fit has open, once a quarter have closed."""
        opened = np.flatnonzero(gates.any(axis=0))
        if 4 * len(opened) < 3 * len(self.columns) or not np.isin(opened, self.columns).all():
            del self.x
            self._use_columns(opened)

    def _use_columns(self, columns: Array) -> None:
        self.columns, self.centers = columns, self.means[:, columns]
        self.x = Products.of(self.design, columns)

    def _forward(self, weights: Array, scales: Array) -> Array:
        """Multiply the centred and scaled design by weights."""
        slopes = weights[..., 1:] * scales
        intercepts = weights[..., 0] - np.einsum("kfj,fj->kf", slopes, self.centers)
        return self.x.forward(slopes) + intercepts[..., None] * self.design.ones

    def _backward(self, errors: Array, scales: Array) -> Array:
        """Multiply its transpose, on each fit's training rows, by errors."""
        errors = errors * self.train
        intercepts = (errors @ self.design.ones)[..., None]
        slopes = self.x.backward(errors) - intercepts * self.centers
        return np.concatenate([intercepts, slopes * scales], axis=-1)

    def _newton_step(
        self, fitted: Array, scales: Array, l2: Array, gradient: Array, curvatures: Array
    ) -> Array:
        from scipy.sparse.linalg import LinearOperator, cg

        def hessian_times(flat: Array) -> Array:
            direction = flat.reshape(gradient.shape)
            change = self._forward(direction, scales)
            if self.logistic:
                change = fitted * (change - (fitted * change).sum(axis=0))
            return (self._backward(change, scales) + l2 * direction).ravel()

        operator = LinearOperator((gradient.size,) * 2, hessian_times, dtype=float)
        share = _NEWTON_FORCING if self.logistic else 0.0
        diagonal = np.broadcast_to(curvatures, gradient.shape).ravel()
        jacobi = LinearOperator(operator.shape, lambda flat: flat / diagonal, dtype=float)
        step, _ = cg(operator, gradient.ravel(), rtol=share, atol=self._tolerance / 2, M=jacobi)
        return step.reshape(gradient.shape)


@dataclass(eq=False)
class GroupedLinearFits:
    """Linear fits in which a category is not favoured for the noise in its many weights."""

    fits: LinearFits

    def __post_init__(self) -> None:
        variables = self.fits.design.variables
        levels = np.maximum(variables.sum((self.fits.scales > 0).astype(np.intp)), 1)
        self.degrees = np.maximum(levels - 1, 1)
        # So scaled, the indicators are like one uncorrelated column for each degree of freedom.
        self.shared = SharedGates(self.fits, variables, np.sqrt(self.degrees / levels))

    def gradient(self, gates: Array) -> Array:
        norms, noise = np.sqrt([-self.shared.gradient(gates), self.fits.noise_gradient(gates)])
        return -(equivalent_gradient(norms, self.degrees, noise) ** 2)

    def losses(self, gates: Array, test: Array) -> Array:
        return self.shared.losses(gates, test)


@dataclass(eq=False)
class KernelFits:
    """Ridge regression with a Gaussian kernel, one fit at a time.

    A kernel can fit its training rows with any column, so their loss is no guide. The objective is
    minus the log marginal likelihood of the Gaussian process, at its best scale.
    With A = kernel + alpha x I, that is (rows x log(y' A^-1 y) + log det A) / 2.
    """

    design: Design
    fits: slice
    """Which of the design's."""
    alpha: float
    gamma: float
    block_rows: int = 1500
    """Time grows with the cube of the rows, so the objective is summed over blocks of this many."""

    def __post_init__(self) -> None:
        self.train, self.scales = self.design.fits[self.fits], self.design.scales(self.fits)

    def gradient(self, gates: Array) -> Array:
        gradient = np.zeros(gates.shape)
        for fit in np.flatnonzero(gates.any(axis=1)).tolist():
            rows, opened = np.flatnonzero(self.train[fit]), np.flatnonzero(gates[fit])
            blocks, open_gates = math.ceil(len(rows) / self.block_rows), gates[fit, opened]
            # Dealt in the order of the target, so that every block has its share of a rare class.
            rows = rows[np.lexsort(self.design.y[rows].T)]
            slopes = np.zeros(len(opened))
            for block in (rows[start::blocks] for start in range(blocks)):
                x = self._gated(fit, gates[fit], block)
                slopes += self._log_scale_gradient(x, self.design.y[block])
            if open_gates @ open_gates > 1:  # the chain rule, through the kernel's width
                slopes -= slopes.sum() * open_gates**2 / (open_gates @ open_gates)
            gradient[fit, opened] = slopes / open_gates / len(rows)
        return gradient

    def losses(self, gates: Array, test: Array) -> Array:
        losses, y = np.empty(len(gates)), self.design.y
        for fit, (train, tested) in enumerate(zip(self.train, test, strict=True)):
            mean = y[train].mean(axis=0)
            errors = y[tested] - mean
            if gates[fit].any():
                x = self._gated(fit, gates[fit], train)
                dual = self._solve(_rbf(x, x), y[train] - mean)[0]
                errors -= _rbf(self._gated(fit, gates[fit], tested), x) @ dual
            losses[fit] = np.vdot(errors, errors) / 2 / len(errors)
        return losses

    def _gated(self, fit: int, gates: Array, rows: Array) -> Array:
        """The open columns, in units of the kernel's width."""
        # The kernel narrows as gates close, or all its values would approach 1.
        gamma, opened = self.gamma / max(float(gates @ gates), 1), np.flatnonzero(gates)
        x = self.design.x[np.ix_(rows, opened)]
        x *= np.sqrt(gamma) * (gates * self.scales[fit])[opened]
        return x

    def _solve(self, kernel: Array, y: Array) -> tuple[Array, Array]:
        """The dual coefficients, and the Cholesky factor of A, which overwrites the kernel."""
        from scipy.linalg import cho_solve, cholesky

        diagonal_of(kernel)[...] += self.alpha
        factor = cholesky(kernel.T, overwrite_a=True, check_finite=False)
        return cho_solve((factor, False), y, check_finite=False), factor

    def _log_scale_gradient(self, x: Array, y: Array) -> Array:
        """The objective's gradient in the logarithm of each column's scale."""
        from scipy.linalg.blas import dsyrk
        from scipy.linalg.lapack import dpotri

        if not np.ptp(y, axis=0).any():
            return np.zeros(x.shape[1])
        kernel, y = _rbf(x, x), y - y.mean(axis=0)
        dual, factor = self._solve(kernel.copy(), y)
        inverse, _ = dpotri(factor, overwrite_c=True)
        # The gradient in each pair's squared distance. BLAS fills one triangle: each pair once.
        kernel *= dsyrk(len(y) / np.vdot(dual, y), dual, beta=-1, c=inverse, overwrite_c=True).T
        row_totals = kernel.sum(axis=0) + kernel.sum(axis=1)
        return 2 * (row_totals @ x**2 - 2 * np.einsum("ij,ij->j", x, kernel @ x))


def _rbf(rows: Array, others: Array) -> Array:
    return Kernel("rbf", 1.0).placed(others).against(others)(rows)
