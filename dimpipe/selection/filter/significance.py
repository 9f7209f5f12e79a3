"""Whether a column's mean depends on the target, by a test that holds whatever its shape.

The F distribution is for Gaussian columns. A few large values that fall by chance in a rare class,
or on a target's own large values, give an F far out in its tail. So a column is credited only with
as much explained variance as its deviance bears out, which approximates a permutation test.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.selection.filter.criterion import Evidence, Ranking
from dimpipe.selection.filter.higher_moments import Shapes, column_shapes, shape_of
from dimpipe.selection.search.trials import best_first

USUAL_FDR = 0.05
# Keeps the F of a column that predicts the target perfectly finite.
_LEAST_UNEXPLAINED = 1e-15
# A column loses its place only if the F distribution understates its p-value by more than this
# factor, so that Gaussian columns stay in the order of their scores.
_LEEWAY = 5


@dataclass(frozen=True, eq=False)
class Association:
    """Of each column with the target, from one pass."""

    shapes: Shapes
    rows: int
    counts: Array | None
    """Of the classes."""
    target: Shapes | None
    """If it is numeric."""
    explained: Array
    """The share of the column's variance that the classes, or a line in the target, explain."""

    @classmethod
    def of(cls, evidence: Evidence) -> Self:
        y, rows = evidence.y, len(evidence.y)
        if evidence.n_classes:
            shapes = column_shapes(evidence.data, y, evidence.n_classes)
            counts = np.bincount(y, minlength=evidence.n_classes).astype(float)
            between = np.einsum("k,kj,kj->j", 1 / counts, shapes.products, shapes.products)
            return cls(shapes, rows, counts, None, np.minimum(between / rows, 1))
        y = (y - y.mean()) / np.ptp(y)
        y /= y.std()
        shapes = column_shapes(evidence.data, y, 0)
        return cls(shapes, rows, None, shape_of(y), np.minimum((shapes.products[0] / rows) ** 2, 1))

    def f_statistics(self, explained: Array) -> Array:
        model, residual = self._freedom
        return explained / np.maximum(1 - explained, _LEAST_UNEXPLAINED) * residual / model

    def pvalues(self, fdr: float = USUAL_FDR) -> Array:
        """Never below the F distribution's."""
        pvalues = self._tail(self.explained)
        # The others cannot pass, and their p-values are too large for the tails to matter.
        doubted = np.flatnonzero(pvalues <= max(fdr, USUAL_FDR))
        pvalues[doubted] = np.maximum(self._tail(self._borne_out(doubted)), pvalues[doubted])
        return pvalues

    def ranking(self, scores: Array, fdr: float = USUAL_FDR) -> Ranking:
        """The columns that pass, by their scores, and then the rest by their evidence."""
        pvalues = self.pvalues(fdr)
        doubt = np.maximum(self._tail(self.explained), pvalues / _LEEWAY)
        order = best_first(np.where(adjusted(pvalues) <= fdr, scores, -doubt))
        return Ranking(scores, pvalues, order)

    @property
    def _freedom(self) -> tuple[int, int]:
        model = 1 if self.counts is None else len(self.counts) - 1
        return model, max(self.rows - model - 1, 1)

    def _tail(self, explained: Array) -> Array:
        from scipy.special import fdtrc

        return fdtrc(*self._freedom, self.f_statistics(explained))

    def _borne_out(self, columns: Array) -> Array:
        """The share that a Gaussian column explains as rarely as these explain theirs."""
        from dimpipe.selection.filter import deviance

        outlines, grains = self.shapes.outline.T[columns], _steps(self.shapes)[columns]
        products = self.shapes.products.T[columns]
        if self.target is None:
            deviances = deviance.of_classes(outlines, grains, products, self.counts)
        else:
            sizes = np.maximum(np.abs(products[:, 0]) - grains * _steps(self.target) / 2, 0)
            correlations = np.sign(products[:, 0]) * sizes / self.rows
            target = self.target.outline[:, 0].copy()
            deviances = deviance.of_correlations(outlines, target, correlations, self.rows)
        # The deviance is for draws with replacement, whose variance can stray where a shuffle's
        # cannot. This much of it can: all for a Gaussian column, and none for a binary one.
        free = np.clip((outlines[:, 3] - outlines[:, 2] ** 2 - 1) / 2, 1e-6, 1)
        share = np.minimum(free * deviances / self.rows, 1 - _LEAST_UNEXPLAINED)
        return -np.expm1(np.log1p(-share) / free)


def _steps(shapes: Shapes) -> Array:
    """For continuity corrections. A gap under one deviation is no more than a smooth tail has."""
    return np.clip(2 * (shapes.chunk_shape - 1), 0, shapes.chunk_shape)


def adjusted(pvalues: Array) -> Array:
    """Benjamini and Hochberg (1995): the least false discovery rate at which each would pass."""
    order = np.argsort(pvalues)[::-1]
    qvalues = np.empty(len(pvalues))
    qvalues[order] = np.minimum.accumulate(
        pvalues[order] * len(order) / np.arange(len(order), 0, -1)
    )
    return qvalues
