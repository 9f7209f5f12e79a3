"""The lasso's path, by coordinate descent (Friedman, Hastie and Tibshirani, 2010)."""

from typing import Annotated

import numpy as np
from pydantic import Field

from dimpipe.arrays.core import Array
from dimpipe.engine.memory import NUMBA_BYTES
from dimpipe.params import doc
from dimpipe.selection.embedded.learner import Design, EmbeddedLearner, Path

# From the least penalty that keeps nothing down to a ten-thousandth of it.
_GRID = np.geomspace(1, 1e-4, 101)[1:]
_BISECTIONS = 30
# The path ends once the held-out loss has not improved for this many steps.
_PATIENCE = 15
# A fit ends when no weight moves it by this share of the target. A fold's gives only a loss.
_SOLVED, _FOLD_SOLVED = 1e-9, 1e-5
_MOST_SWEEPS = 100_000
# After this many sweeps the weights leap to where they are heading (Bertrand and Massias, 2021).
_LEAP_SWEEPS = 10
# A longer one would lose too many of the residuals' digits.
_LONGEST_LEAP = 1e4


class _Fit:
    """The lasso on some of the rows, each solution starting from the last."""

    def __init__(
        self, design: Design, rows: Array, forced: Array, standardize: bool, tolerance: float
    ) -> None:
        self.design, self.forced, self.used = design, forced, rows.astype(float)
        self.ones, x = design.ones * rows, design.x
        self.count = self.ones @ self.ones
        self.means, self.squares = design.moments(rows)
        # To standardize a column is to multiply its penalty by its spread, so the rows stay as is.
        self.units = np.ones(x.shape[1])
        if standardize:
            np.sqrt(self.squares / self.count, out=self.units, where=self.squares > 0)
        self.weights, self.slopes = np.zeros((x.shape[1], design.y.shape[1])), np.zeros(x.shape[1])
        self.residuals = design.y.T.copy()
        self.sums = self.residuals @ self.ones
        self.tolerance = tolerance * np.linalg.norm(self._centred(self.residuals) * rows)
        if isinstance(x, np.ndarray):
            starts = np.arange(x.shape[1] + 1, dtype=np.uint64) * len(x)
            self.columns = x.T.ravel(), np.empty(0, np.uint32), starts
        else:
            self.columns = x.data, x.indices.astype(np.uint32), x.indptr.astype(np.uint64)
        self.alpha = np.inf
        self.at(np.inf)
        self.alpha = self.slopes[~forced].max(initial=0) / self.count

    def at(self, alpha: float) -> Array:
        """Columns x outputs. Those likely to have weight are worked on, and the rest checked."""
        penalties = np.where(self.forced, 0, alpha * self.count * self.units)
        # The strong rule of Tibshirani et al. (2012).
        least = alpha if alpha >= self.alpha else max(2 * alpha - self.alpha, alpha / 2)
        worked = self.forced | self.weights.any(axis=1) | (self.slopes >= least * self.count)
        while True:
            self._descend(np.flatnonzero(worked), penalties)
            errors = self._centred(self.residuals) * self.used
            slopes = errors @ self.design.x / self.units
            self.slopes = np.linalg.norm(slopes, axis=0) * (self.squares > 0)
            if not (missed := (self.slopes > alpha * self.count) & ~worked).any():
                break
            worked |= missed
        self.alpha = alpha
        return self.weights

    def loss(self, alpha: float, rows: Array) -> float:
        self.at(alpha)
        return self._loss(self.residuals, rows)

    def baseline(self, rows: Array) -> float:
        return self._loss(self.design.y.T, rows)

    def _loss(self, residuals: Array, rows: Array) -> float:
        errors = self._centred(residuals)[:, rows]
        return float(np.vdot(errors, errors) / 2 / (self.design.ones[rows] ** 2).sum())

    def _centred(self, residuals: Array) -> Array:
        return residuals - np.outer(residuals @ self.ones / self.count, self.design.ones)

    def _sweep(self, columns: Array, penalties: Array) -> float:
        from dimpipe.selection.embedded.lasso_loops import sweep

        moments = self.means, self.squares, self.count
        state = self.weights, self.residuals, self.sums
        return sweep(self.columns, columns, self.used, moments, penalties, state)

    def _descend(self, columns: Array, penalties: Array) -> None:
        for _ in range(_MOST_SWEEPS // _LEAP_SWEEPS):
            if self._sweep(columns, penalties) <= self.tolerance:
                return
            active = columns[self.weights[columns].any(axis=1)]
            trail = [(self.weights[active], self.residuals.copy())]
            for _ in range(_LEAP_SWEEPS):
                self._sweep(active, penalties)
                trail.append((self.weights[active], self.residuals.copy()))
            self._leap(active, penalties[active], *map(np.array, zip(*trail, strict=True)))

    def _leap(self, active: Array, penalties: Array, weights: Array, residuals: Array) -> None:
        """To the mixture of the last few weights whose step would be shortest, if it is better."""

        def cost(weights: Array, residuals: Array) -> float:
            errors = self._centred(residuals) * self.used
            return np.vdot(errors, errors) / 2 + penalties @ np.linalg.norm(weights, axis=1)

        steps = (np.diff(weights, axis=0) * self.units[active, None]).reshape(_LEAP_SWEEPS, -1)
        shares = np.linalg.lstsq((steps[-1] - steps[:-1]).T, steps[-1])[0]
        shares = np.concatenate([[0], shares, [1 - shares.sum()]])
        leap = [np.einsum("i,i...->...", shares, trail) for trail in (weights, residuals)]
        if np.abs(shares).max() < _LONGEST_LEAP and cost(*leap) < cost(weights[-1], residuals[-1]):
            self.weights[active], self.residuals = leap
            self.sums = self.residuals @ self.ones


class Lasso(EmbeddedLearner, title="lasso"):
    """Least squares with a penalty on the weights' sizes, which sets some to zero. For classes, on
    an indicator of each.
    """

    method = "the lasso"
    library_bytes = NUMBA_BYTES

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

    def path(self, design: Design, sizes: tuple[int, int], forced: Array) -> Path:
        whole = _Fit(design, np.ones(len(design.y), bool), forced, self.standardize, _SOLVED)
        folds = [
            _Fit(design, rows, forced, self.standardize, _FOLD_SOLVED) for rows in design.train
        ]
        spreads = np.sqrt(whole.squares / whole.count)

        def weights_at(alpha: float) -> Array:
            return np.linalg.norm(whole.at(alpha), axis=1) * spreads

        def size_of(weights: Array) -> int:
            return int(np.count_nonzero((weights > 0) | forced))

        largest = whole.alpha or 1.0
        # Forced columns are also tried alone, just above the penalty that admits another.
        grid = np.append(1.001, _GRID) if forced.any() else _GRID
        steps, above = [], largest
        for alpha in [self.alpha] if self.alpha else largest * grid:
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
            steps.append((weights, [fit.loss(alpha, test) for fit, test in tests], alpha))
            above, size = alpha, size_of(weights)
            stale = len(steps) - 1 - np.argmin([np.mean(losses) for _, losses, _ in steps])
            if size >= sizes[1] or (size >= sizes[0] and stale >= _PATIENCE):
                break
        path, losses, penalties = map(np.array, zip(*steps[::-1], strict=True))
        baseline = [fit.baseline(test) for fit, test in zip(folds, design.test, strict=True)]
        return Path(path, losses, penalties, np.array(baseline))
