"""Nearest neighbours scored on the first column, the first two, and so on, all at once."""

from collections.abc import Sequence

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array
from dimpipe.engine.executor import capacity
from dimpipe.engine.memory import NUMBA_BYTES, fits
from dimpipe.engine.passes import map_tasks
from dimpipe.engine.session import reserving
from dimpipe.learners.knn.scorer import check_searchable, score_votes, votes, voting_classes
from dimpipe.learners.problem import FitError, LearningProblem, Scores
from dimpipe.neighbors.by_prefix import GROUP, GrowingIndex, search_all_pairs, spatial_order
from dimpipe.neighbors.exact import search_bytes
from dimpipe.neighbors.search import build_index, kneighbors
from dimpipe.stats.columns import gather_columns, table_footprint

# NumPy measures this many differences in the time that loading the compiled search takes.
_FEW_DIFFERENCES = 20_000_000
# BLAS searches all the columns of this many sizes in the time that one growing search may take.
_BLAS_ADVANTAGE = 4
_QUERIES_PER_TASK = 4 * GROUP


def score_prefixes(
    problem: LearningProblem, order: Array, sizes: Sequence[int], count: int
) -> Scores | None:
    """For one split, whose training rows come first. None if they do not fit in memory."""
    distinct, places = np.unique(sizes, return_inverse=True)
    rows, width = problem.rows.select_columns(order[: distinct[-1]]), int(distinct[-1])
    trained, tested = (part.shape[0] for part in rows.parts)
    few = trained * tested * width <= _FEW_DIFFERENCES
    grows = distinct.sum() >= _BLAS_ADVANTAGE * width
    # Pairs, or an index; then the neighbours, the predictions, and the tallies made from them.
    working = 48 * trained * tested if few else NUMBA_BYTES + 8 * trained * (width + 24)
    searched = tested if few or not grows else capacity().threads * GROUP
    working += 8 * len(distinct) * (4 * tested + 4 * searched * count)
    if not few and not grows:
        working += search_bytes(trained, width, count, tested) - NUMBA_BYTES
    with reserving(rows.held_bytes - rows.parts[0].held_bytes):
        room = fits(rows.parts[0], table_footprint(*rows.shape, FLOAT64, working))
    if not room:
        return None
    train, test = np.split(gather_columns(rows), [trained], axis=1)
    try:
        check_searchable(train, count)
    except FitError as error:
        raise problem.failure(np.sort(order[:width]), error.reason) from None
    voting = problem.y[:trained], voting_classes(problem)
    if few:
        predicted = votes(search_all_pairs(train, test, distinct, count), *voting)
    elif not grows:
        found = (kneighbors(build_index(train[:size].T), count, test[:size].T) for size in distinct)
        predicted = np.column_stack([votes(one.rows, *voting) for one in found])
    else:
        queue, predicted = spatial_order(test), np.empty((tested, len(distinct)))
        shared = GrowingIndex.of(train), test, distinct, count, voting
        parts = np.split(queue, range(_QUERIES_PER_TASK, tested, _QUERIES_PER_TASK))
        label = f"finding neighbours at {len(distinct):,} sizes"
        predicted[queue] = np.concatenate(map_tasks(_predict, shared, parts, label=label))
    scores = score_votes(problem, predicted.T, problem.y[trained:])
    return Scores(scores.values[places, None], scores.correct[places, None])


def _predict(
    shared: tuple[GrowingIndex, Array, Array, int, tuple[Array, int]], queries: Array
) -> Array:
    index, test, sizes, count, voting = shared
    groups = (test.T[group] for group in np.split(queries, range(GROUP, len(queries), GROUP)))
    found = (index.search(np.ascontiguousarray(group), sizes, count) for group in groups)
    return np.concatenate([votes(neighbours, *voting) for neighbours in found])
