"""k-means as a learner, for data with no target."""

from dataclasses import replace
from functools import partial

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.points import squared_lengths
from dimpipe.engine.memory import NUMBA_BYTES
from dimpipe.learners.in_memory import InMemory, SplitValues
from dimpipe.learners.outputs import Observer
from dimpipe.learners.problem import FitError, LearningProblem, Scores, SubsetFamily
from dimpipe.stats.kmeans import kmeans_plusplus
from dimpipe.stats.sampling import draw_rows

# A silhouette takes every pair of rows, so it is measured on at most this many.
SILHOUETTE_ROWS = 2000
_BAND = 64


class ClusterScorer(InMemory):
    method = "by a fit for each subset and fold"
    tasks_per_thread = 25

    def __init__(self, problem: LearningProblem, n_clusters: int) -> None:
        super().__init__(problem, partial(_score_family, n_clusters))
        self.n_clusters = n_clusters

    def task_bytes(self, size: int) -> int:
        return 8 * self.problem.rows.shape[0] * (2 * size + 8 * self.n_clusters.bit_length() + 16)

    def shared_bytes(self, size: int) -> int:
        return NUMBA_BYTES


def _score_family(
    n_clusters: int, problem: LearningProblem, split: SplitValues, family: SubsetFamily
) -> Scores:
    from dimpipe.stats.lloyd import lloyd, nearest_centers

    if n_clusters > split.train.shape[1]:
        raise FitError(0, f"a fold has {split.train.shape[1]} sample(s). Lower n_clusters.")
    widths, origin = [], split.train.mean(axis=1, keepdims=True)
    drawn = draw_rows(split.test.shape[1], SILHOUETTE_ROWS, problem.seed)
    sample = split.test[:, drawn]
    for columns in family.members:
        train, test = (side[columns] - origin[columns] for side in (split.train, sample))
        start = kmeans_plusplus(train.T, n_clusters, problem.seed)
        centers = lloyd(train, train.T[start].copy())
        widths.append(silhouettes(test.T, nearest_centers(np.ascontiguousarray(test), centers)))
    return mean_silhouettes(widths, drawn, problem.observer)


def mean_silhouettes(widths: list[Array], drawn: Array, observer: Observer | None) -> Scores:
    """The scores of some subsets, from the silhouettes of the test rows that were drawn."""
    scores = Scores.uncounted(np.mean(widths, axis=1))
    if observer is None or (jackknife := observer.jackknife) is None:
        return scores
    return replace(scores, error=np.array([jackknife.error_of_mean(one, drawn) for one in widths]))


def silhouettes(rows: Array, labels: Array) -> Array:
    """Each row's silhouette. One with no other cluster, or alone in its own, has 0."""
    members = labels[:, None] == np.unique(labels)
    if members.shape[1] == 1:
        return np.zeros(len(rows))
    lengths, sums, weights = squared_lengths(rows), np.empty(members.shape), members.astype(float)
    left = np.column_stack([-2 * rows, lengths, np.ones(len(rows))])
    right = np.vstack([rows.T, np.ones(len(rows)), lengths])
    for top in range(0, len(rows), _BAND):
        squares = left[top : top + _BAND] @ right
        np.fill_diagonal(squares[:, top:], 0)
        sums[top : top + _BAND] = np.sqrt(np.abs(squares, out=squares), out=squares) @ weights
    sizes = weights.sum(axis=0)
    mates = weights @ sizes - 1
    within = sums[members] / np.maximum(mates, 1)
    between = np.where(members, np.inf, sums / sizes).min(axis=1)
    widths = (between - within) / np.maximum(np.maximum(between, within), 1e-300)
    return np.where(mates > 0, widths, 0)
