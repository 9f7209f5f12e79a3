"""The `knn` learner."""
