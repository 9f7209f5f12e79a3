"""Ridge regression on many sparse columns, whose moments would be far larger than their rows."""

from functools import partial

import numpy as np

from dimpipe.learners.in_memory import InMemory, Split
from dimpipe.learners.problem import Family, FitError, Problem, Scores
from dimpipe.numerics.arrays import Array, Matrix
from dimpipe.numerics.points import about, central_point

# The share of the first residual at which a fit ends. Choosing a class needs fewer digits.
_SOLVED, _CLASSES_SOLVED = 1e-10, 1e-7
_MOST_STEPS = 20_000


class SparseRidge(InMemory):
    method = "by conjugate gradients on the sparse rows"

    def __init__(self, problem: Problem, alpha: float) -> None:
        super().__init__(problem, partial(_score_family, alpha), sparse=True)

    def task_bytes(self, size: int) -> int:
        return 8 * max(self.problem.n_classes, 1) * (3 * self.problem.rows.shape[0] + 7 * size)


def _score_family(alpha: float, problem: Problem, split: Split, family: Family) -> Scores:
    assert split.y_train is not None and split.y_test is not None
    y, classes = split.y_train[:, None], np.unique(split.y_train) if problem.n_classes else None
    y = y if classes is None else (y == classes).astype(float)
    predicted, solved = [], _SOLVED if classes is None else _CLASSES_SOLVED
    for member, columns in enumerate(family.members):
        train, test = (side[columns].T.tocsr() for side in (split.train, split.test))
        origin = central_point(train)
        train, test = about(train, origin), about(test, origin)
        mean = train.mean(axis=0)
        if (weights := _weights(train, mean, y - y.mean(axis=0), alpha, solved)) is None:
            raise FitError(member, 'it did not converge. Raise "alpha", or normalize the rows.')
        fitted = test @ weights + (y.mean(axis=0) - mean @ weights)
        predicted.append(fitted[:, 0] if classes is None else classes[fitted.argmax(axis=1)])
    return problem.of_predictions(np.array(predicted), split.y_test)


def _weights(x: Matrix, mean: Array, y: Array, alpha: float, solved: float) -> Array | None:
    """For every output at once, with the diagonal as the preconditioner."""
    from dimpipe.numerics.sparse import times

    turned = x.T.tocsr()
    diagonal = (turned.power(2).sum(axis=1) - len(y) * mean**2 + alpha)[:, None]
    weights, residual = np.zeros((len(mean), y.shape[1])), times(turned, y)
    direction = residual / diagonal
    size = first = _dots(residual, direction)
    for _ in range(_MOST_STEPS):
        if (size <= solved**2 * first).all():
            return weights
        change = times(turned, times(x, direction) - mean @ direction) + alpha * direction
        length = size / np.maximum(_dots(direction, change), 1e-300)
        weights += length * direction
        residual -= length * change
        scaled = residual / diagonal
        size, before = _dots(residual, scaled), size
        direction *= size / np.maximum(before, 1e-300)
        direction += scaled
    return None


def _dots(left: Array, right: Array) -> Array:
    return np.einsum("ij,ij->j", left, right)
