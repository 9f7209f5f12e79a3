"""Nearest neighbours scored on the first column, the first two, and so on, all at once."""

from collections.abc import Sequence

import numpy as np

from dimpipe.algorithms.growing import GROUP, GrowingIndex, search_all_pairs, spatial_order
from dimpipe.algorithms.table import gather_columns, table_footprint
from dimpipe.core.budget import NUMBA_BYTES, fits
from dimpipe.core.engine import capacity
from dimpipe.core.passes import map_tasks
from dimpipe.core.session import reserving
from dimpipe.learners.neighbours import check_searchable
from dimpipe.learners.problem import FitError, Problem, Scores
from dimpipe.numerics.arrays import FLOAT64, Array

# NumPy measures this many differences in the time that loading the compiled search takes.
_FEW_DIFFERENCES = 20_000_000
# BLAS searches all the columns of this many sizes in the time that one growing search may take.
_BLAS_ADVANTAGE = 4
_QUERIES_PER_TASK = 4 * GROUP


def score_growing(
    problem: Problem, order: Array, sizes: Sequence[int], count: int
) -> Scores | None:
    """For one split, whose training rows come first. None if separate searches would be better."""
    distinct, places = np.unique(sizes, return_inverse=True)
    rows, width = problem.rows.select_columns(order[: distinct[-1]]), int(distinct[-1])
    trained, tested = (part.shape[0] for part in rows.parts)
    few = trained * tested * width <= _FEW_DIFFERENCES
    # Pairs, or the blocks and their order; then the predictions, and the tallies made from them.
    working = 48 * trained * tested if few else NUMBA_BYTES + 8 * trained * (width + 24)
    searched = tested if few else capacity().threads * GROUP
    working += 8 * len(distinct) * (4 * tested + searched * (4 * count + problem.n_classes))
    with reserving(rows.held_bytes - rows.parts[0].held_bytes):
        room = fits(rows.parts[0], table_footprint(*rows.shape, FLOAT64, working))
    if not room or not (few or distinct.sum() >= _BLAS_ADVANTAGE * width):
        return None
    train, test = np.split(gather_columns(rows), [trained], axis=1)
    try:
        check_searchable(train, count)
    except FitError as error:
        raise problem.failure(np.sort(order[:width]), error.reason) from None
    voting = problem.y[:trained], problem.n_classes
    if few:
        predicted = _votes(search_all_pairs(train, test, distinct, count), *voting)
    else:
        queue, predicted = spatial_order(test), np.empty((tested, len(distinct)))
        shared = GrowingIndex.of(train), test, distinct, count, voting
        parts = np.split(queue, range(_QUERIES_PER_TASK, tested, _QUERIES_PER_TASK))
        label = f"finding neighbours at {len(distinct):,} sizes"
        predicted[queue] = np.concatenate(map_tasks(_predict, shared, parts, label=label))
    scores = problem.of_predictions(predicted.T, problem.y[trained:])
    return Scores(scores.values[places, None], scores.correct[places, None])


def _predict(
    shared: tuple[GrowingIndex, Array, Array, int, tuple[Array, int]], queries: Array
) -> Array:
    index, test, sizes, count, voting = shared
    groups = (test.T[group] for group in np.split(queries, range(GROUP, len(queries), GROUP)))
    found = (index.search(np.ascontiguousarray(group), sizes, count) for group in groups)
    return np.concatenate([_votes(neighbours, *voting) for neighbours in found])


def _votes(neighbours: Array, y: Array, classes: int) -> Array:
    """Over the last axis: the mean, or the first of the commonest classes."""
    if not classes:
        return y[neighbours].mean(axis=-1)
    labels = y[neighbours].reshape(-1, neighbours.shape[-1])
    cells = labels + classes * np.arange(len(labels))[:, None]
    votes = np.bincount(cells.ravel(), minlength=classes * len(labels))
    return votes.reshape(*neighbours.shape[:-1], classes).argmax(axis=-1)
