"""Linear discriminant analysis from the rows themselves, for wide or sparse data."""

from functools import partial

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.points import about, central_point, transposed
from dimpipe.learners.gaussian.models import (
    LEAST_WITHIN_SHARE,
    Shrinkage,
    correlation_stride,
    oas_shrinkage,
)
from dimpipe.learners.in_memory import InMemory, SplitValues
from dimpipe.learners.linear.sparse_ridge import CLASSES_SOLVED, CentredRows
from dimpipe.learners.outputs import observed
from dimpipe.learners.problem import FitError, LearningProblem, Scores, SubsetFamily

# With no shrinkage, directions of less variance than this are left out, as in scikit-learn.
_LEAST_EIGENVALUE = 1e-8


class LdaFromRows(InMemory):
    method = "by a fit for each subset and fold"

    def __init__(
        self, problem: LearningProblem, shrinkage: Shrinkage, *, sparse: bool = False
    ) -> None:
        super().__init__(problem, partial(_score_family, shrinkage), sparse=sparse)

    def task_bytes(self, size: int) -> int:
        height, classes = self.problem.rows.shape[0], self.problem.n_classes
        dense = 0 if self.sparse else 4 * height * (size + height)
        return 8 * (dense + classes * (8 * height + 10 * size)) + 2**23


def _score_family(
    shrinkage: Shrinkage, problem: LearningProblem, split: SplitValues, family: SubsetFamily
) -> Scores:
    assert split.y_train is not None and split.y_test is not None
    present, codes = np.unique(split.y_train, return_inverse=True)
    priors, scores = problem.priors(split.y_train, split.train_weights), []
    for member, columns in enumerate(family.members):
        train, test = (transposed(side[columns]) for side in (split.train, split.test))
        origin = central_point(train)
        rows = CentredRows.of(about(train, origin), codes, split.train_weights)
        test, mean = about(test, origin), rows.counts @ rows.means / rows.counts.sum()
        centres = rows.means - mean
        if (weights := _weights(rows, centres, shrinkage, problem.efficiency)) is None:
            raise FitError(member, 'it did not converge. Raise "shrinkage".')
        constant = np.log(priors[present]) - np.einsum("kj,jk->k", centres / 2 + mean, weights)
        logits = np.full((1, problem.n_classes, test.shape[0]), -np.inf)
        logits[0, present] = (test @ weights + constant).T
        found = problem.of_logits(logits, split.y_test, priors, split.test_weights)
        scores.append(observed(problem, found, logits))
    return Scores.joined(scores)


def _weights(
    rows: CentredRows, centres: Array, shrinkage: Shrinkage, efficiency: float
) -> Array | None:
    """Columns x classes: the inverse of the shrunk covariance, times the classes' centres."""
    height = rows.counts.sum()
    total = rows.squares + rows.counts @ centres**2
    varies = total > 0
    squares = np.where(varies, np.maximum(rows.squares, LEAST_WITHIN_SHARE * total), 1)
    sides = height * centres.T
    if shrinkage == "auto":
        shrinkage = _estimated_shrinkage(rows, squares, varies, efficiency * height)
    if not shrinkage:
        return _shortest_solution(rows, squares, sides)
    if shrinkage == 1:
        return sides / squares[:, None]
    # The shrunk scatter is kept * (scatter + a diagonal), so this is a ridge problem.
    kept = 1 - shrinkage
    return rows.solve(squares / kept - rows.squares, sides / kept, CLASSES_SOLVED)


def _estimated_shrinkage(rows: CentredRows, squares: Array, varies: Array, size: float) -> float:
    sampled = np.arange(0, len(squares), correlation_stride(len(squares)))
    scale = squares[sampled] ** -0.5
    correlations = rows.scatter(sampled) * scale * scale[:, None]
    np.fill_diagonal(correlations, 0)
    found = (correlations**2).sum(), varies[sampled].sum(), varies.sum(), size
    return float(oas_shrinkage(*found))


def _shortest_solution(rows: CentredRows, squares: Array, sides: Array) -> Array:
    """The weights by a pseudo-inverse. A column constant in each class is solved by itself."""
    scale = squares**-0.5
    centred = rows.dense() * scale
    values, vectors = np.linalg.eigh(centred @ centred.T)
    real = values > _LEAST_EIGENVALUE
    axes = centred.T @ (vectors[:, real] / values[real])
    weights = axes @ (axes.T @ (sides * scale[:, None])) * scale[:, None]
    return np.where((rows.squares < squares)[:, None], sides / squares[:, None], weights)
