"""Nearest neighbours as scikit-learn estimators. Importing this module loads scikit-learn."""

from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from dimpipe.arrays.core import Array
from dimpipe.neighbors.exact import ExactIndex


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


class KnnRegressor(RegressorMixin, _Neighbours):
    def predict(self, X: Array) -> Array:
        return self._neighbours(X).mean(axis=1)


class KnnClassifier(ClassifierMixin, _Neighbours):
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
