"""Least squares, fitted and scored from the moments of each fold without reading rows again."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from dimpipe.algorithms.grouped import Grouping, GroupMoments
from dimpipe.algorithms.table import Subset
from dimpipe.core.layout import Access
from dimpipe.learners.problem import Family, Problem, Scores, families
from dimpipe.learners.solving import solve_family
from dimpipe.numerics.arrays import Array
from dimpipe.numerics.stack import Stack

FAMILY_SIZE = 256
SPARE_COLUMNS = 128


def algebra_bytes(sets: int, size: int, width: int) -> int:
    """For the moments of one family's columns in this many sets of rows, and their solutions."""
    columns = min(size + SPARE_COLUMNS, width) + 1
    return 8 * sets * columns * (5 * columns + FAMILY_SIZE) + 2**24


class LeastSquares:
    """w = (X'X + alpha I)^-1 X'y about the training means, and the test error a form in w."""

    method = "from the moments of each fold"
    more_passes = ""

    def __init__(self, problem: Problem, alpha: float) -> None:
        self.problem, self.alpha = problem, alpha
        self._last: dict[bytes, tuple[Stack, Stack]] = {}

    def plan(self, size: int) -> Access:
        return self._grouping(size).plan()

    def _grouping(self, size: int) -> Grouping:
        rows, folds = self.problem.rows, self.problem.folds
        working = algebra_bytes(max(folds.parts, len(folds)), size, rows.shape[1])
        return Grouping(
            rows, folds.part, folds.parts, response=self.problem.y[:, None], working=working
        )

    @cached_property
    def _moments(self) -> GroupMoments:
        return self._grouping(1).moments()

    def score(self, subsets: Sequence[Subset]) -> Scores:
        scores = Scores.unknown(len(subsets), len(self.problem.folds))
        for family in families(subsets, FAMILY_SIZE, SPARE_COLUMNS):
            scores.put(family.places, self._score_family(family))
        return scores

    def _sides(self, columns: Array) -> tuple[Stack, Stack]:
        """The training and test moments. Each round of a search often wants the same ones."""
        if (key := columns.tobytes()) not in self._last:
            self._last.clear()
            parts = self._moments.of_columns(np.append(columns, self.problem.rows.shape[1]))
            folds = self.problem.folds
            self._last[key] = parts.pooled(folds.train), parts.pooled(folds.test)
        return self._last[key]

    def _score_family(self, family: Family) -> Scores:
        folds, width = self.problem.folds, len(family.columns)
        train, test = self._sides(family.columns)
        matrices = train.scatter[:, :-1, :-1] + self.alpha * np.eye(width)
        weights = solve_family(matrices, train.scatter[:, :-1, -1:], train.varies[:, :-1], family)
        # A residual is this combination of the columns and the target.
        residual = np.zeros((len(folds), len(family.members), width + 1))
        np.put_along_axis(residual, family.members[None], -weights[..., 0], axis=2)
        residual[..., -1] = 1
        bias = (residual @ (test.means - train.means)[..., None])[..., 0]
        errors = ((residual @ test.scatter) * residual).sum(axis=2) + test.counts[:, None] * bias**2
        squares = test.squares[:, -1] * test.varies[:, -1]
        return self.problem.of_errors(errors.T, squares, test.counts)
