"""k-means as a learner, for data with no target."""

from typing import Self

from sklearn.base import BaseEstimator

from dimpipe.algorithms.kmeans import kmeans, nearest_centres
from dimpipe.numerics.arrays import Array


class Clusterer(BaseEstimator):
    def __init__(self, n_clusters: int, seed: int) -> None:
        self.n_clusters, self.seed = n_clusters, seed

    def fit(self, X: Array) -> Self:
        from sklearn.cluster import kmeans_plusplus

        # Centres that start far apart make a subset's score depend far less on the draw.
        self.origin_ = X.mean(axis=0)
        rows = X - self.origin_
        _, start = kmeans_plusplus(rows, self.n_clusters, random_state=self.seed)
        self.centres_ = kmeans(rows, self.n_clusters, self.seed, start=start).centres
        return self

    def predict(self, X: Array) -> Array:
        return nearest_centres(X - self.origin_, self.centres_)
