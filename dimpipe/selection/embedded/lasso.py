"""The lasso's path, from the moments of each fold."""

from typing import Annotated

import numpy as np
from pydantic import Field

from dimpipe.declare import doc
from dimpipe.numerics.arrays import Array
from dimpipe.selection.embedded.learner import Design, EmbeddedLearner, Path

# From the least penalty that keeps nothing down to a ten-thousandth of it.
_GRID = np.geomspace(1, 1e-4, 101)[1:]
_BISECTIONS = 30
# The path ends once the held-out loss has not improved for this many steps.
_PATIENCE = 15
# Rows that stand for moments hold half the digits, so a smaller singular value is rounding.
_DEPENDENT = 1e-6


class _Fit:
    """The lasso on some of the rows, each solution starting from the last."""

    def __init__(self, design: Design, rows: Array, forced: Array) -> None:
        ones = design.ones[rows]
        self.count = ones @ ones
        self.x_mean, self.y_mean = (ones @ side[rows] / self.count for side in (design.x, design.y))
        self.x = np.asfortranarray(design.x[rows] - np.outer(ones, self.x_mean))
        self.y = design.y[rows] - np.outer(ones, self.y_mean)
        # Forced columns bear no penalty, so the lasso is fitted to what they leave unexplained.
        self.forced, given = forced, self.x[:, forced]
        lengths = np.linalg.norm(given, axis=0)
        lengths[lengths == 0] = 1
        inverse = np.linalg.pinv(given / lengths, rtol=_DEPENDENT) / lengths[:, None]
        self.x_on_forced, self.y_on_forced = inverse @ self.x, inverse @ self.y
        self.x -= given @ self.x_on_forced
        self.y -= given @ self.y_on_forced
        self.x[:, forced] = 0
        self.weights = np.zeros((design.y.shape[1], design.x.shape[1]))

    def at(self, alpha: float) -> Array:
        """Outputs x columns."""
        from sklearn.linear_model import lasso_path

        single = self.y.shape[1] == 1
        y, start = (self.y[:, 0], self.weights[0]) if single else (self.y, self.weights)
        # scikit-learn takes the mean over the rows that it is given, which stand for `count`.
        alphas = [alpha * self.count / len(y)]
        options = {"coef_init": start.copy(), "precompute": False, "tol": 1e-8, "max_iter": 100_000}
        found = lasso_path(self.x, y, alphas=alphas, copy_X=False, **options)[1]
        self.weights = found.reshape(self.weights.shape)
        weights = self.weights.copy()
        weights[:, self.forced] = (self.y_on_forced - self.x_on_forced @ self.weights.T).T
        return weights

    def loss(self, alpha: float, design: Design, rows: Array) -> float:
        weights = self.at(alpha).T
        residual = design.x @ weights - design.y
        residual += np.outer(design.ones, self.y_mean - self.x_mean @ weights)
        return float((residual[rows] ** 2).sum() / 2 / (design.ones[rows] ** 2).sum())


class Lasso(EmbeddedLearner, title="lasso"):
    """Least squares with a penalty on the weights' sizes, which sets some to zero. For classes, on
    an indicator of each. The penalty depends on the columns' units: standardize them first.
    """

    method = "the lasso, from the moments of each fold"

    alpha: Annotated[
        Annotated[float, Field(gt=0)] | None,
        doc("The penalty, as in scikit-learn. By default it is found from n_features."),
    ] = None

    def path(self, design: Design, sizes: tuple[int, int], forced: Array) -> Path:
        whole, spreads = _Fit(design, np.ones(len(design.x), bool), forced), design.spreads()
        folds = [_Fit(design, train, forced) for train in design.train]

        def weights_at(alpha: float) -> Array:
            return np.linalg.norm(whole.at(alpha), axis=0) * spreads

        def size_of(weights: Array) -> int:
            return int(np.count_nonzero((weights > 0) | forced))

        largest = np.linalg.norm(whole.x.T @ whole.y, axis=1).max() / whole.count or 1.0
        steps, above = [], largest
        for alpha in [self.alpha] if self.alpha else largest * _GRID:
            weights = weights_at(alpha)
            # Between two penalties of the grid lies one that keeps just the number wanted.
            for _ in range(0 if self.alpha else _BISECTIONS):
                if size_of(weights) <= sizes[1]:
                    break
                between = weights_at(middle := np.sqrt(alpha * above))
                if size_of(between) >= sizes[1]:
                    alpha, weights = middle, between
                else:
                    above = middle
            tests = zip(folds, design.test, strict=True)
            steps.append((weights, [fit.loss(alpha, design, test) for fit, test in tests], alpha))
            above, size = alpha, size_of(weights)
            stale = len(steps) - 1 - np.argmin([np.mean(losses) for _, losses, _ in steps])
            if size >= sizes[1] or (size >= sizes[0] and stale >= _PATIENCE):
                break
        return Path(*map(np.array, zip(*steps[::-1], strict=True)))
