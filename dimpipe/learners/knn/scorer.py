"""Scores subsets of columns, and prefixes of them, by their nearest neighbours' predictions."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array
from dimpipe.engine.memory import fits
from dimpipe.engine.session import reserving
from dimpipe.learners.in_memory import InMemory, SplitValues
from dimpipe.learners.outputs import observed
from dimpipe.learners.problem import FitError, LearningProblem, Scores, SubsetFamily
from dimpipe.learners.scoring.metrics import BRIER, is_from_predictions
from dimpipe.neighbors import PrefixSearch, kneighbors_by_subset, search_bytes
from dimpipe.stats.columns import StackedRows, gather_columns, table_footprint

# A task's added columns should stay in the processor's cache, and so should a batch of votes.
_SPARE_CELLS, _VOTE_CELLS = 2**18, 2**17
# Whether a column's values repeat is judged from about this many rows.
_ROWS_FOR_REPEATS = 256


class KnnScorer(InMemory):
    method = "by distances that grow a column at a time"
    tasks_per_thread = 4

    def __init__(self, problem: LearningProblem, n_neighbors: int) -> None:
        height, width = problem.rows.shape
        self.n_neighbors = n_neighbors
        self.spare_columns = int(np.clip(_SPARE_CELLS // height, 32, 128))
        # How many neighbours' row numbers a task holds at once.
        self.max_found = 4 * height * min(self.spare_columns, width)
        super().__init__(problem, partial(_score_family, n_neighbors, self.max_found))

    def task_bytes(self, size: int) -> int:
        # The row numbers are int32, and the search's copies of the added columns take as much.
        return 8 * self.problem.rows.shape[0] * (size + 2 * self.n_neighbors) + 8 * self.max_found

    def shared_bytes(self, size: int) -> int:
        return search_bytes(self.problem.rows.shape[0], size, self.n_neighbors, 0)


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
    """The commonest class along the last axis of `neighbors`; or, with no classes, the mean.

    A tied vote goes to the first class.
    """
    targets = neighbor_targets(y, neighbors)
    if not n_classes:
        return targets.mean(axis=0)
    votes = count_votes(targets)
    return np.where(votes == votes.max(axis=0), targets, n_classes).min(axis=0)


def scored_from_votes(problem: LearningProblem) -> bool:
    """Whether the scoring needs only one prediction for each row."""
    return is_from_predictions(problem.scoring) or problem.ranks_two_classes


def score_prefixes(
    problem: LearningProblem, order: Array, sizes: Sequence[int], n_neighbors: int
) -> Scores | None:
    """The scores of the first so many columns of `order`; None if they do not fit in memory.

    The problem has one split, whose training rows come first.
    """
    distinct, positions = np.unique(sizes, return_inverse=True)
    columns = order[: distinct[-1]]
    rows = problem.rows.select_columns(columns)
    n_train, n_test = (part.shape[0] for part in rows.parts)
    search = PrefixSearch(n_train, n_test, distinct, n_neighbors)
    if not _fits_in_memory(rows, search):
        return None
    train, test = np.split(gather_columns(rows), [n_train], axis=1)
    if n_neighbors > n_train:
        raise problem.failure(np.sort(columns), _too_few_rows(n_train))
    y_train, y_test = problem.y[:n_train], problem.y[n_train:]
    predictor = _predictor(problem, y_train)
    if problem.observer and problem.observer.write:  # at one size, so the neighbours can be held
        neighbors = search.run(train, test, np.asarray).reshape(1, n_test, n_neighbors)
        scores = _score_predictions(problem, predictor(neighbors), y_test)
        scores = _observed_votes(problem, scores, y_train, [neighbors])
    else:
        predicted = search.run(train, test, predictor).T
        scores = _score_predictions(problem, predicted, y_test)
        if problem.observer:
            scores = observed(problem, scores, _as_scored(problem, predicted))
    error = None if scores.error is None else scores.error[positions, None]
    return Scores(scores.values[positions, None], scores.correct[positions, None], error)


def _fits_in_memory(rows: StackedRows, search: PrefixSearch) -> bool:
    predictions = 4 * 8 * len(search.sizes) * search.n_test  # with their copies in scoring
    footprint = table_footprint(*rows.shape, FLOAT64, search.working_bytes() + predictions)
    with reserving(rows.held_bytes - rows.parts[0].held_bytes):
        return fits(rows.parts[0], footprint)


def _too_few_rows(n_train: int) -> str:
    return f"a fold has {n_train} sample(s). Lower n_neighbors."


def _predictor(problem: LearningProblem, y_train: Array) -> partial[Array]:
    # Ranking needs the second class's probability, which is the mean of the codes 0 and 1.
    n_classes = 0 if problem.ranks_two_classes else problem.n_classes
    return partial(predict, compact_targets(y_train, n_classes), n_classes)


def _as_scored(problem: LearningProblem, predicted: Array) -> Array:
    """The predictions; or for an area, decision values."""
    if problem.ranks_two_classes:
        return np.stack([np.zeros(predicted.shape), predicted], axis=1)
    return predicted


def _score_predictions(problem: LearningProblem, predicted: Array, y_test: Array) -> Scores:
    values = _as_scored(problem, predicted)
    return (problem.of_logits if values.ndim == 3 else problem.of_predictions)(values, y_test)


def _observed_votes(
    problem: LearningProblem, scores: Scores, y_train: Array, batches: list[Array]
) -> Scores:
    """Show the observer the neighbours' mean, or the logarithms of their votes' shares."""
    labels = neighbor_targets(y_train, np.concatenate(batches))
    if not problem.n_classes:
        return observed(problem, scores, labels.mean(axis=0))
    shares = np.stack([(labels == label).mean(axis=0) for label in range(problem.n_classes)], 1)
    with np.errstate(divide="ignore"):
        return observed(problem, scores, np.log(shares, out=shares))


def _score_family(
    n_neighbors: int,
    max_found: int,
    problem: LearningProblem,
    split: SplitValues,
    family: SubsetFamily,
) -> Scores:
    y_train, y_test = split.y_train, split.y_test
    assert y_train is not None and y_test is not None
    if n_neighbors > len(y_train):
        raise FitError(0, _too_few_rows(len(y_train)))
    batches = _neighbor_batches(split, family, n_neighbors, max_found)
    if problem.observer is None:
        return _score_neighbors(n_neighbors, problem, split, family, batches)
    found = list(batches)
    scores = _score_neighbors(n_neighbors, problem, split, family, found)
    return _observed_votes(problem, scores, y_train, found)


def _score_neighbors(
    n_neighbors: int,
    problem: LearningProblem,
    split: SplitValues,
    family: SubsetFamily,
    batches: Iterable[Array],
) -> Scores:
    y_train, y_test = split.y_train, split.y_test
    assert y_train is not None and y_test is not None
    if problem.scoring == BRIER:
        priors = problem.priors(y_train)
        labels = compact_targets(y_train, problem.n_classes)
        true = compact_targets(y_test, problem.n_classes)
        terms = [_brier(neighbor_targets(labels, batch), true, priors) for batch in batches]
        losses, spreads = np.hstack(terms)
        variance = 1 - priors @ priors
    else:
        predicted = np.concatenate(list(map(_predictor(problem, y_train), batches)))
        if not problem.by_default:
            return _score_predictions(problem, predicted, y_test)
        losses = np.square(predicted - y_test).mean(axis=1)
        spreads = np.square(predicted - y_train.mean()).mean(axis=1)
        variance = y_train.var()
    if problem.by_default:
        # Equal rows all get the same neighbours. If their vote happens to be near the mean, a noise
        # column beats a weak signal. So add what the predictions lack of their variance by chance.
        shortfall = np.maximum(variance / n_neighbors - spreads, 0)
        discrete = _values_repeat(split.train)[family.members].all(axis=1)
        losses[discrete] += shortfall[discrete]
    if problem.scoring == BRIER:
        return Scores.uncounted(-losses / (2 if problem.n_classes == 2 else 1))
    n_test = np.asarray(len(y_test))
    return problem.of_errors(losses * n_test, n_test * y_test.var(), n_test)


def _neighbor_batches(
    split: SplitValues, family: SubsetFamily, n_neighbors: int, max_found: int
) -> Iterator[Array]:
    """Subsets x queries x neighbours, for a few of the family's subsets at a time."""
    shared, own = family.shared_and_own()
    cells = split.test.shape[1] * n_neighbors
    per_search, per_vote = max(max_found // cells, 1), max(_VOTE_CELLS // cells, 1)
    for start in range(0, len(own), per_search):
        some = own[start : start + per_search]
        found = kneighbors_by_subset(split.train, split.test, shared, some, n_neighbors)
        yield from np.split(found, range(per_vote, len(found), per_vote))


def _brier(labels: Array, true: Array, priors: Array) -> Array:
    """For each subset, the mean squared distance of the predicted probabilities from the true
    class (first row) and from the priors (second). `labels` is neighbours x subsets x queries.
    """
    k, _, n_queries = labels.shape
    # A class with v votes has v neighbours, so this sums each class's v².
    squares = count_votes(labels).sum(axis=(0, 2), dtype=np.int64)
    correct = np.count_nonzero(labels == true, axis=(0, 2))
    by_chance = priors.take(labels).sum(axis=(0, 2))
    scale = k**2 * n_queries
    losses = (squares - 2 * k * correct + scale) / scale
    spreads = (squares - 2 * k * by_chance) / scale + priors @ priors
    return np.array([losses, spreads])


def _values_repeat(columns: Array) -> Array:
    """For each column, whether most of its values occur more than once."""
    values = np.sort(columns[:, :: max(columns.shape[1] // _ROWS_FOR_REPEATS, 1)])
    return 2 * np.count_nonzero(values[:, 1:] == values[:, :-1], axis=1) >= values.shape[1]
