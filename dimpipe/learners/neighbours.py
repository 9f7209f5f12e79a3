"""Nearest neighbours as a learner. Tied neighbours go to the lower row, tied votes to the first
class.
"""

from functools import partial

import numpy as np

from dimpipe.algorithms.neighbours import search_bytes
from dimpipe.learners.in_memory import InMemory, Split
from dimpipe.learners.problem import Family, FitError, Problem, Scores
from dimpipe.numerics.arrays import Array

# With more columns of its own than this, a subset is searched more quickly by BLAS.
_MOST_OWN_COLUMNS = 24


class NeighbourScorer(InMemory):
    method = "by distances that grow a column at a time"

    def __init__(self, problem: Problem, count: int) -> None:
        super().__init__(problem, partial(_score_family, count))
        self.count = count

    def task_bytes(self, size: int) -> int:
        height = self.problem.rows.shape[0]
        return 8 * height * (size + 4 * self.spare_columns) + 16 * height * self.count

    def shared_bytes(self, size: int) -> int:
        return search_bytes(self.problem.rows.shape[0], size, self.count, 0)


def check_searchable(train: Array, count: int) -> None:
    """`train` is columns x rows."""
    if count > train.shape[1]:
        raise FitError(0, f"a fold has {train.shape[1]} sample(s). Lower n_neighbors.")


def _score_family(count: int, problem: Problem, split: Split, family: Family) -> Scores:
    from dimpipe.numerics.running_distances import predict_with_less, predict_with_more

    assert split.y_train is not None and split.y_test is not None
    check_searchable(split.train, count)
    members, width = family.members, len(family.columns)
    shared, own = family.shared_and_own()
    if len(members) == 1:
        shared, own = shared[:0], members
    common, voting = (split.train, split.test, split.y_train.astype(float)), problem.n_classes
    if members.shape[1] == width - 1 and own.shape[1] > 1:
        dropped = width * (width - 1) // 2 - members.sum(axis=1)
        predicted = predict_with_less(*common, shared, dropped, count, voting)
    elif own.shape[1] <= _MOST_OWN_COLUMNS:
        predicted = predict_with_more(*common, shared, own, count, voting)
    else:
        from dimpipe.learners.neighbour_estimators import NeighbourClassifier, NeighbourRegressor

        model = (NeighbourClassifier if voting else NeighbourRegressor)(count)
        predicted = np.array(
            [
                model.fit(split.train.T[:, one], split.y_train).predict(split.test.T[:, one])
                for one in members
            ]
        )
    return problem.of_predictions(predicted, split.y_test)
