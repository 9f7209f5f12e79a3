"""Nearest neighbours as a learner. Tied neighbours go to the lower row, tied votes to the first
class.
"""

from functools import partial

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.points import TIE
from dimpipe.learners.in_memory import InMemory, SplitValues
from dimpipe.learners.problem import FitError, LearningProblem, Scores, SubsetGroup
from dimpipe.learners.scoring.metrics import BRIER, is_from_predictions
from dimpipe.neighbors.exact import ExactIndex, search_bytes

# With more columns of its own than this, a subset is searched more quickly by BLAS.
_MOST_OWN_COLUMNS = 24
# A tree's work grows by the root of 2 with each column. With none, it would take as long as this
# many distances for one subset, or as a shortlist from this many rows for a whole family.
_ROWS_FOR_A_TREE, _LISTED_ROWS_FOR_A_TREE = 3000, 1000
_MOST_TREE_COLUMNS = 8
# Shortlists pay when this many subsets share them, and the neighbours are few.
_FEWEST_SHARING, _MOST_LISTED_NEIGHBOURS = 8, 32
# A task's added columns should stay in the processor's cache.
_SPARE_CELLS = 2**18
_ROWS_FOR_REPEATS = 256


class KnnScorer(InMemory):
    method = "by distances that grow a column at a time"
    tasks_per_thread = 4

    def __init__(self, problem: LearningProblem, count: int) -> None:
        super().__init__(problem, partial(_score_family, count))
        self.count = count
        self.spare_columns = int(np.clip(_SPARE_CELLS // problem.rows.shape[0], 32, 128))

    def task_bytes(self, size: int) -> int:
        height, width = self.problem.rows.shape
        return 8 * height * (size + 4 * min(self.spare_columns, width) + 2 * self.count)

    def shared_bytes(self, size: int) -> int:
        return search_bytes(self.problem.rows.shape[0], size, self.count, 0)


def scored_from_votes(problem: LearningProblem) -> bool:
    """Whether the scoring needs only what `votes` gives for `voting_classes`."""
    return is_from_predictions(problem.scoring) or problem.scoring == "roc_auc"


def voting_classes(problem: LearningProblem) -> int:
    """0 if the neighbours' mean is wanted, which for two classes is the second's probability."""
    return 0 if problem.scoring == "roc_auc" else problem.n_classes


def score_votes(problem: LearningProblem, predicted: Array, true: Array) -> Scores:
    if problem.scoring == "roc_auc":
        return problem.of_logits(np.stack([np.zeros(predicted.shape), predicted], axis=1), true)
    return problem.of_predictions(predicted, true)


def check_searchable(train: Array, count: int) -> None:
    """`train` is columns x rows."""
    if count > train.shape[1]:
        raise FitError(0, f"a fold has {train.shape[1]} sample(s). Lower n_neighbors.")


def votes(neighbours: Array, y: Array, classes: int) -> Array:
    """Over the last axis: the mean, or the first of the commonest classes."""
    if not classes:
        return y[neighbours].mean(axis=-1)
    labels = np.sort(y[neighbours], axis=-1)
    places = np.arange(labels.shape[-1])
    starts = np.where(labels != np.roll(labels, 1, axis=-1), places, 0)
    longest = (places - np.maximum.accumulate(starts, axis=-1)).argmax(axis=-1)
    return np.take_along_axis(labels, longest[..., None], axis=-1)[..., 0]


def _score_family(
    count: int, problem: LearningProblem, split: SplitValues, family: SubsetGroup
) -> Scores:
    assert split.y_train is not None and split.y_test is not None
    check_searchable(split.train, count)
    y, brier = split.y_train, problem.scoring == BRIER
    priors = problem.priors(y) if voting_classes(problem) else np.empty(0)
    truth = split.y_test.astype(np.int64) if brier else np.full(len(split.y_test), -1)
    found = _predicted(split.train, split.test, y, truth, family, count, priors)
    if not brier and not problem.by_default:
        return score_votes(problem, found, split.y_test)
    if brier:
        whole, variance = np.rint(found), 1 - priors @ priors
        losses, spreads = whole / count**2, 8 * (found - whole) - variance
    else:
        losses, spreads, variance = (found - split.y_test) ** 2, (found - y.mean()) ** 2, y.var()
    losses = losses.mean(axis=1)
    if problem.by_default:
        # Equal rows all get the same few voters. If those happen to be average, noise beats any
        # weak signal; so they are charged the variance that so many voters have by chance.
        shortfall = np.maximum(variance / count - spreads.mean(axis=1), 0)
        losses += shortfall * _repeats(split.train)[family.members].all(axis=1)
    if brier:
        return Scores.uncounted(-losses / (2 if len(priors) == 2 else 1))
    rows = np.asarray(len(split.y_test))
    return problem.of_errors(losses * rows, rows * split.y_test.var(), rows)


def _repeats(columns: Array) -> Array:
    """Whether most of each column's values occur again, judged by some of its rows."""
    values = np.sort(columns[:, :: max(columns.shape[1] // _ROWS_FOR_REPEATS, 1)])
    return 2 * np.count_nonzero(values[:, 1:] == values[:, :-1], axis=1) >= values.shape[1]


def _predicted(
    train: Array,
    test: Array,
    y: Array,
    truth: Array,
    family: SubsetGroup,
    count: int,
    priors: Array,
) -> Array:
    """Subsets x queries of what `running_distances.vote` gives, by the quickest search for
    subsets that overlap as these do.
    """
    from dimpipe.neighbors import by_subset as running_distances
    from dimpipe.neighbors import shortlists

    (subsets, size), (width, height), numbers = family.members.shape, train.shape, y.astype(float)
    if size == 1:
        by_column = shortlists.predict_by_each(train, test, numbers, truth, count, priors)
        return by_column[family.members[:, 0]]
    shared, own = family.shared_and_own()
    if subsets == 1:
        shared, own = shared[:0], family.members
    # A search leaves NaN where it is in doubt, for every distance to settle.
    predicted = np.full((subsets, test.shape[1]), np.nan)
    listed = own.shape[1] == 1 and subsets >= _FEWEST_SHARING and count <= _MOST_LISTED_NEIGHBOURS
    rival = _LISTED_ROWS_FOR_A_TREE * subsets if listed else _ROWS_FOR_A_TREE
    if size <= _MOST_TREE_COLUMNS and height > max(rival * 2 ** (size / 2), count):
        for found, columns in zip(predicted, family.members, strict=True):
            rows, clear = _by_tree(train[columns].T, test[columns].T, count)
            found[clear] = running_distances.vote_each(numbers, rows[clear], truth[clear], priors)
    elif listed:
        sides = [(side[shared], side[own[:, 0]].T.copy()) for side in (train, test)]
        length = shortlists.shortlist_length(height, len(shared), count)
        predicted = shortlists.predict_from_shortlists(
            *sides[0], *sides[1], numbers, truth, count, priors, length
        )
    elif size == width - 1 and own.shape[1] > 1:
        dropped = width * (width - 1) // 2 - family.members.sum(axis=1)
        return running_distances.predict_with_less(
            train, test, numbers, truth, shared, dropped, count, priors
        )
    elif own.shape[1] > _MOST_OWN_COLUMNS:
        searches = (
            ExactIndex.of(train[one].T).search(test[one].T, count) for one in family.members
        )
        return np.array(
            [running_distances.vote_each(numbers, one.rows, truth, priors) for one in searches]
        )
    running_distances.predict_with_more(
        train, test, numbers, truth, shared, own, count, priors, predicted
    )
    return predicted


def _by_tree(train: Array, test: Array, count: int) -> tuple[Array, Array]:
    """The nearest rows, and for which queries no other row ties with the last of them."""
    from scipy.spatial import KDTree

    distances, rows = KDTree(train, balanced_tree=False, compact_nodes=False).query(test, count + 1)
    return rows[:, :-1], distances[:, -1] > distances[:, -2] * (1 + 2 * TIE)
