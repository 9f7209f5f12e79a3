"""Nearest neighbours as a learner. Tied neighbours go to the lower row, tied votes to the first
class.
"""

from functools import partial
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from dimpipe.algorithms.neighbours import ExactIndex, search_bytes
from dimpipe.learners.in_memory import InMemory, Split
from dimpipe.learners.problem import Family, FitError, Problem, Scores
from dimpipe.numerics.arrays import Array

# With more columns of its own than this, a subset is searched more quickly by BLAS.
_MOST_OWN_COLUMNS = 24


class NeighbourScorer(InMemory):
    method = "by distances that grow a column at a time"

    def __init__(self, problem: Problem, count: int) -> None:
        super().__init__(problem, partial(_score_family, count))
        self.count = count

    def task_bytes(self, size: int) -> int:
        height = self.problem.rows.shape[0]
        return 8 * height * (size + 4 * self.spare_columns) + 16 * height * self.count

    def shared_bytes(self, size: int) -> int:
        return search_bytes(self.problem.rows.shape[0], size, self.count, 0)


def check_searchable(train: Array, count: int) -> None:
    """`train` is columns x rows."""
    if count > train.shape[1]:
        raise FitError(0, f"a fold has {train.shape[1]} sample(s). Lower n_neighbors.")


def _score_family(count: int, problem: Problem, split: Split, family: Family) -> Scores:
    from dimpipe.numerics.running_distances import predict_with_less, predict_with_more

    assert split.y_train is not None and split.y_test is not None
    check_searchable(split.train, count)
    members, width = family.members, len(family.columns)
    shared, own = family.shared_and_own()
    if len(members) == 1:
        shared, own = shared[:0], members
    common, voting = (split.train, split.test, split.y_train.astype(float)), problem.n_classes
    if members.shape[1] == width - 1 and own.shape[1] > 1:
        dropped = width * (width - 1) // 2 - members.sum(axis=1)
        predicted = predict_with_less(*common, shared, dropped, count, voting)
    elif own.shape[1] <= _MOST_OWN_COLUMNS:
        predicted = predict_with_more(*common, shared, own, count, voting)
    else:
        model = (NeighbourClassifier if voting else NeighbourRegressor)(count)
        predicted = np.array(
            [
                model.fit(split.train.T[:, one], split.y_train).predict(split.test.T[:, one])
                for one in members
            ]
        )
    return problem.of_predictions(predicted, split.y_test)


class _Neighbours(BaseEstimator):
    """The plain refit, for scores that need more than predictions."""

    def __init__(self, n_neighbors: int) -> None:
        self.n_neighbors = n_neighbors

    def fit(self, X: Array, y: Array) -> Self:
        if self.n_neighbors > len(X):
            raise ValueError(f"a fold has {len(X)} sample(s). Lower n_neighbors")
        self.index_, self.y_ = ExactIndex.of(X), y
        return self

    def _neighbours(self, X: Array) -> Array:
        return self.y_[self.index_.search(X, self.n_neighbors).rows]


class NeighbourRegressor(RegressorMixin, _Neighbours):
    def predict(self, X: Array) -> Array:
        return self._neighbours(X).mean(axis=1)


class NeighbourClassifier(ClassifierMixin, _Neighbours):
    def fit(self, X: Array, y: Array) -> Self:
        self.classes_, codes = np.unique(y, return_inverse=True)
        return super().fit(X, codes)

    def predict_proba(self, X: Array) -> Array:
        votes = np.zeros((len(X), len(self.classes_)))
        for labels in self._neighbours(X).T:
            votes[np.arange(len(X)), labels] += 1
        return votes / self.n_neighbors

    def predict(self, X: Array) -> Array:
        return self.classes_[self.predict_proba(X).argmax(axis=1)]
