"""The neighbours' vote. A tied vote goes to the first class."""

import numpy as np

from dimpipe.arrays.core import Array


def neighbor_targets(y: Array, neighbors: Array) -> Array:
    """The neighbours' targets, with the last axis of `neighbors` first, where sums are quick."""
    return y.take(np.moveaxis(neighbors, -1, 0))


def compact_targets(y: Array, n_classes: int) -> Array:
    """Class codes in the smallest type that holds them; or, with no classes, floats."""
    return y.astype(np.min_scalar_type(n_classes) if n_classes else float)


def count_votes(labels: Array) -> Array:
    """For each neighbour, along the first axis, the number of votes that its class gets.

    Unlike a table of counts by class, this takes no longer when there are many classes.
    """
    votes = np.zeros(labels.shape, np.min_scalar_type(len(labels)))
    for label in labels:
        votes += labels == label
    return votes


def predict(y: Array, n_classes: int, neighbors: Array) -> Array:
    """The commonest class along the last axis of `neighbors`; or, with no classes, the mean."""
    targets = neighbor_targets(y, neighbors)
    if not n_classes:
        return targets.mean(axis=0)
    votes = count_votes(targets)
    return np.where(votes == votes.max(axis=0), targets, n_classes).min(axis=0)
