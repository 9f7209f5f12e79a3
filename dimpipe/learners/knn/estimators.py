"""Nearest neighbours as scikit-learn estimators. Importing this module loads scikit-learn."""

from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from dimpipe.arrays.core import Array
from dimpipe.learners.knn.scorer import count_votes, neighbor_targets, predict
from dimpipe.neighbors import build_index


class _Knn(BaseEstimator):
    """A model that is fitted for each subset, for scorings that `KnnScorer` does not serve."""

    def __init__(self, n_neighbors: int) -> None:
        self.n_neighbors = n_neighbors

    def fit(self, X: Array, y: Array) -> Self:
        if self.n_neighbors > len(X):
            raise ValueError(f"a fold has {len(X)} sample(s). Lower n_neighbors")
        self.index_, self.y_ = build_index(X), y
        return self

    def _neighbors(self, X: Array) -> Array:
        return self.index_.search(X, self.n_neighbors).rows


class KnnRegressor(RegressorMixin, _Knn):
    def predict(self, X: Array) -> Array:
        return predict(self.y_, 0, self._neighbors(X))


class KnnClassifier(ClassifierMixin, _Knn):
    def fit(self, X: Array, y: Array) -> Self:
        self.classes_, codes = np.unique(y, return_inverse=True)
        return super().fit(X, codes)

    def predict_proba(self, X: Array) -> Array:
        labels = neighbor_targets(self.y_, self._neighbors(X))
        proba = np.zeros((len(X), len(self.classes_)))
        proba[np.arange(len(X)), labels] = count_votes(labels) / self.n_neighbors
        return proba

    def predict(self, X: Array) -> Array:
        return self.classes_[predict(self.y_, len(self.classes_), self._neighbors(X))]
