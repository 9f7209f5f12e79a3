"""Each column's in-or-out choice, relaxed to a gate in [0, 1] that multiplies it.

Each step fits the learner on the gated columns of every fold, then takes a projected gradient step
on the gates against held-out loss + penalty x sum of gates. The gradient goes through the fit, by
the implicit function theorem. The penalty grows from step to step, so the gates close in turn.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import scipy.sparse
from pydantic import Field

from dimpipe.core.layout import Access
from dimpipe.declare import doc
from dimpipe.numerics.arrays import Array, Matrix
from dimpipe.numerics.kernels import Kernel
from dimpipe.numerics.logistic import log_losses, probabilities
from dimpipe.selection.embedded.learner import MOST_STEPS, Design, EmbeddedLearner, Path, Study

Slope = Callable[[Array, Array], tuple[Array, Array]]
"""From the open columns and their gates: each fold's held-out loss, and the mean's gradient."""

# A gate that makes no difference closes in ten steps, and none moves by more than twice this.
_STEP = 0.1
_PENALTY_GROWTH = 1.2
# Gates only matter to a learner whose weights are held back: this much for each row, by default.
_USUAL_SHRINKAGE = 0.1
# The classes' intercepts are free to shift together, unless something holds them.
_INTERCEPT_SHRINKAGE = 1e-6
_SOLVED = 1e-4
_MOST_NEWTON_STEPS = 20

Strength = Annotated[float, Field(gt=0)] | None


class _Gated(EmbeddedLearner):
    def slope(self, design: Design) -> Slope:
        raise NotImplementedError

    def path(self, design: Design, sizes: tuple[int, int], forced: Array) -> Path:
        spreads = design.spreads()
        design = replace(design, x=_scaled(design.x, 1 / np.where(spreads > 0, spreads, 1)))
        slope, hardened = self.slope(design), self.slope(design)
        gates, penalty = (spreads > 0).astype(float), 0.0
        steps: list[tuple[Array, Array, float]] = []
        while len(steps) < MOST_STEPS:
            opened = np.flatnonzero(gates)
            if steps and np.count_nonzero((gates > 0) | forced) < sizes[0]:
                break
            losses, gradient = slope(opened, gates[opened])
            typical = np.abs(gradient).mean() if len(opened) else 0.0
            penalty = penalty * _PENALTY_GROWTH or float(typical) or 1.0
            # Sizes are compared with the open gates at 1, as their columns would be used.
            if steps and sizes[0] < sizes[1]:
                unchanged = len(opened) == np.count_nonzero(steps[-1][0])
                losses = steps[-1][1] if unchanged else hardened(opened, np.ones(len(opened)))[0]
            steps.append((gates.copy(), losses, penalty))
            if forced[opened].all():
                break
            gates[opened] -= _STEP * np.clip(gradient / penalty + 1, -2, 2) * ~forced[opened]
            # Rounding keeps what is left of ten steps of a tenth from counting as open.
            gates = np.clip(gates.round(9), 0, 1)
        return Path(*map(np.array, zip(*steps, strict=True)))


@dataclass(eq=False)
class _LinearSlope:
    """Least squares or logistic regression, for every fold at once, by Newton-CG."""

    design: Design
    shrinkage: float
    logistic: bool

    def __post_init__(self) -> None:
        design = self.design
        self.weights = np.zeros((design.y.shape[1], len(design.train), 1 + design.x.shape[1]))
        self.adjoint, self.truth = self.weights.copy(), design.y.T[:, None]

    def __call__(self, opened: Array, gates: Array) -> tuple[Array, Array]:
        design, used = self.design, np.append(0, 1 + opened)
        x = _with_intercept(design, opened, gates)
        shrinkage = self.shrinkage * np.append(_INTERCEPT_SHRINKAGE, np.ones(len(opened)))
        weights, first = self.weights[..., used], None
        for _ in range(_MOST_NEWTON_STEPS):
            fitted = self._fitted(x, weights)
            gradient = _product((fitted - self.truth) * design.train, x) + shrinkage * weights
            first = first or np.linalg.norm(gradient)
            if np.linalg.norm(gradient) <= np.sqrt(_SOLVED) * first:
                break
            step = self._solve(x, fitted, shrinkage, gradient)
            # A Newton step is only trusted while it changes no logit by much.
            reach = np.abs(_product(step, x.T)).mean() if self.logistic else 0.0
            weights = weights - step / max(reach, 1)
        self.weights[..., used] = weights

        fitted, held = self._fitted(x, weights), design.test @ design.ones**2
        residual = (fitted - self.truth) * design.test
        side, start = _product(residual / held[:, None], x), self.adjoint[..., used]
        self.adjoint[..., used] = adjoint = self._solve(x, fitted, shrinkage, side, start)
        gradient = 2 * self.shrinkage * (weights * adjoint).sum(axis=0).mean(axis=0)[1:] / gates
        return (self._losses(fitted) * design.test).sum(axis=1) / held, gradient

    def _fitted(self, x: Matrix, weights: Array) -> Array:
        """Outputs x folds x rows."""
        linear = _product(weights, x.T)
        return probabilities(linear) if self.logistic else linear

    def _losses(self, fitted: Array) -> Array:
        if not self.logistic:
            return ((fitted - self.truth) ** 2).sum(axis=0) / 2
        return log_losses(fitted, self.truth)

    def _solve(
        self, x: Matrix, fitted: Array, shrinkage: Array, side: Array, start: Array | None = None
    ) -> Array:
        """The inverse of the training objective's curvature, times `side`."""
        from scipy.sparse.linalg import LinearOperator, cg

        def curvature_times(flat: Array) -> Array:
            direction = flat.reshape(side.shape)
            change = _product(direction, x.T)
            if self.logistic:
                change = fitted * (change - (fitted * change).sum(axis=0))
            return (_product(change * self.design.train, x) + shrinkage * direction).ravel()

        operator = LinearOperator((side.size,) * 2, curvature_times, dtype=float)
        return cg(operator, side.ravel(), None if start is None else start.ravel(), rtol=_SOLVED)[
            0
        ].reshape(side.shape)


def _scaled(x: Matrix, scales: Array) -> Matrix:
    return (
        x * scales if isinstance(x, np.ndarray) else (x @ scipy.sparse.diags_array(scales)).tocsc()
    )


def _with_intercept(design: Design, opened: Array, gates: Array) -> Matrix:
    if not isinstance(design.x, np.ndarray):
        ones = scipy.sparse.csc_array(design.ones[:, None])
        return scipy.sparse.hstack([ones, _scaled(design.x[:, opened], gates)], "csc")
    columns = np.empty((1 + len(opened), len(design.ones)))
    columns[0] = design.ones
    design.x.T.take(opened, axis=0, out=columns[1:], mode="clip")
    columns[1:] *= gates[:, None]
    return columns.T


def _product(stack: Array, matrix: Matrix) -> Array:
    """`stack @ matrix` as one product, which reads the matrix once."""
    flat = stack.reshape(-1, stack.shape[-1]) @ matrix
    return flat.reshape(*stack.shape[:-1], -1)


class GatedRidge(_Gated, title="ridge"):
    """Gates on least squares."""

    method = "gates on ridge regression"

    alpha: Annotated[
        Strength, doc("The penalty on squared weights. By default a tenth of the rows.")
    ] = None

    def slope(self, design: Design) -> Slope:
        return _LinearSlope(design, self.alpha or _USUAL_SHRINKAGE * design.count, logistic=False)


class GatedLogistic(_Gated, title="logistic"):
    """Gates on logistic regression. It samples 20,000 rows unless `max_rows` is set."""

    only = "classification"
    usual_rows = 20_000
    method = "gates on logistic regression"

    C: Annotated[
        Strength, doc("The inverse of the penalty on squared weights. By default 50 over the rows.")
    ] = None

    def plan(self, study: Study) -> Access:
        return study.plan_rows()

    def design(self, study: Study) -> Design:
        return study.from_rows()

    def slope(self, design: Design) -> Slope:
        # The log loss has at most a quarter of the squared error's curvature.
        usual = _USUAL_SHRINKAGE / 5 * design.count
        return _LinearSlope(design, 1 / self.C if self.C else usual, logistic=True)


class GatedKernelRidge(_Gated, title="kernel_ridge"):
    """Gates on ridge regression with a Gaussian kernel, which finds columns that matter only
    together. It samples 3,000 rows unless `max_rows` is set.
    """

    usual_rows = 3000
    method = "gates on kernel ridge regression"

    alpha: Annotated[float, Field(gt=0), doc("The penalty on the fitted function's size.")] = 1.0
    gamma: Annotated[
        float, Field(gt=0), doc("The kernel is exp(-gamma x the gated mean squared difference).")
    ] = 1.0

    def plan(self, study: Study) -> Access:
        return study.plan_rows(working=4 * 8 * study.rows.shape[0] ** 2, dense=True)

    def design(self, study: Study) -> Design:
        return study.from_rows(dense=True)

    def slope(self, design: Design) -> Slope:
        return lambda opened, gates: self._slope(design, opened, gates)

    def _slope(self, design: Design, opened: Array, gates: Array) -> tuple[Array, Array]:
        from scipy.linalg import cho_factor, cho_solve

        # The width follows the gates down, so that the kernel does not flatten as they close.
        gamma, x = self.gamma / max(float(gates @ gates), 1), design.x[:, opened]
        gated = x * gates if len(opened) else np.zeros((len(x), 1))
        kernel = Kernel("rbf", gamma).placed(gated).against(gated)(gated)
        losses, lefts, rights = [], [], []
        for train, test in zip(design.train, design.test, strict=True):
            y = design.y - design.y[train].mean(axis=0)
            system = kernel[np.ix_(train, train)]
            np.einsum("ii->i", system)[...] += self.alpha
            factor = cho_factor(system.T, overwrite_a=True, check_finite=False)
            dual = np.zeros(y.shape)
            dual[train] = cho_solve(factor, y[train], check_finite=False)
            residual = (kernel @ dual - y) * test[:, None]
            losses.append((residual**2).sum() / 2 / test.sum())
            residual[train] = -cho_solve(factor, (kernel @ residual)[train], check_finite=False)
            lefts.append(residual / test.sum() / len(design.train))
            rights.append(dual)
        # The loss's slope in each pair's exponent, and so in each column's squared differences.
        kernel *= np.hstack(lefts) @ np.hstack(rights).T
        ends = kernel.sum(axis=0) + kernel.sum(axis=1)
        slopes = 2 * np.einsum("ij,ij->j", x, kernel @ x) - ends @ x**2
        if gates @ gates > 1:
            slopes -= slopes @ gates**2 / (gates @ gates)
        return np.array(losses), 2 * gamma * gates * slopes
