"""The test errors of least squares for every column that could join a subset, all at once.

With A the training scatter, a column j joins the subset S with the weight
w = (A_jy - A_jS b) / (A_jj - A_jS e), where b = A_SS^-1 A_Sy and e = A_SS^-1 A_Sj. The test
residual r = y - X_S b then becomes r - w z, where z = x_j - X_S e. So of the scatter matrices,
only the diagonal and the rows of S and y are needed, and a round adds just one row.
"""

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.moments import Moments
from dimpipe.learners.folds import Folds
from dimpipe.learners.linear.solving import JITTER
from dimpipe.stats.additions import Additions
from dimpipe.stats.grouped import GroupMoments

_BAND = 2048


def stepwise_bytes(splits: int, size: int, width: int) -> int:
    return 8 * splits * (2 * (size + 8) * width + 6 * size * _BAND)


class Stepwise:
    """From the moments of each part of the rows, whose last column is the target."""

    def __init__(self, parts: GroupMoments, folds: Folds, alpha: float, standardize: bool) -> None:
        self.parts, self.folds = parts, folds
        diagonal = Moments(parts.count, parts.mean, parts.squares)
        self.train, self.test = diagonal.pooled(folds.train), diagonal.pooled(folds.test)
        squares, counts = self.train.squares, self.train.count[:, None]
        penalized = squares + (alpha * squares / counts if standardize else alpha)
        usable = self.train.varies & (penalized > 0)
        # Columns are scaled to a training diagonal of 1, or to 0 if they are constant.
        self.scale = usable / np.sqrt(np.where(usable, penalized, 1))
        self.scale[:, -1] = 1
        gaps = self.test.mean - self.train.mean
        self.tested = (self.test.squares + self.test.count[:, None] * gaps**2) * self.scale**2
        self._rows: dict[int, Array] = {}

    def errors(self, batch: Additions) -> Array:
        """The sums of squared test errors, as subsets x splits."""
        anchors, size = [*batch.shared.tolist(), self.scale.shape[1] - 1], len(batch.shared)
        self._rows = {at: self._rows[at] if at in self._rows else self._row(at) for at in anchors}
        trained, tested = self._products(anchors)
        trained[:, range(size), range(size)] = 1 + JITTER
        own = trained[:, :size, :size]
        inverse = np.linalg.inv(own)
        # The residual r, as a combination of the anchors.
        residual = np.ones((len(trained), 1, size + 1))
        residual[..., :size] = -np.linalg.solve(own, trained[:, :size, size:]).mT
        tested_residual = residual @ tested
        before = (tested_residual @ residual.mT)[:, 0]
        errors = np.empty((len(trained), len(batch)))
        for start in range(0, len(batch), _BAND):
            added = batch.added[start : start + _BAND]
            links, tested_links = self._products(added)
            explained = inverse @ links[:, :size]
            pivots = 1 + JITTER - np.einsum("sij,sij->sj", links[:, :size], explained)
            weights = (residual @ links)[:, 0] / np.maximum(pivots, JITTER)
            cross = (residual @ tested_links - tested_residual[..., :size] @ explained)[:, 0]
            slopes = tested[:, :size, :size] @ explained - 2 * tested_links[:, :size]
            squares = self.tested[:, added] + np.einsum("sij,sij->sj", slopes, explained)
            errors[:, start : start + _BAND] = before - 2 * weights * cross + weights**2 * squares
        return errors.T

    def _products(self, columns: Array | list[int]) -> Array:
        """The anchors' products with these columns: sides x splits x anchors x columns."""
        return np.stack([row.take(columns, axis=2) for row in self._rows.values()], axis=2)

    def _row(self, column: int) -> Array:
        """A row of the scatter matrices about the training means: sides x splits x columns."""
        parts, of_parts = self.parts, self.parts.scatter_row(column)
        row = np.empty((2, *self.scale.shape))
        for split, mean in enumerate(self.train.mean):
            gaps = parts.mean - mean
            sides = np.array([self.folds.train[split], self.folds.test[split]], float)
            row[:, split] = sides @ of_parts + (sides * parts.count * gaps[:, column]) @ gaps
        return row * (self.scale * self.scale[:, column, None])
