"""Least squares, fitted and scored from the moments of each fold without reading rows again."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, diagonal_of
from dimpipe.arrays.moments import Moments
from dimpipe.engine.access import Access
from dimpipe.learners.linear.solving import solve_family
from dimpipe.learners.linear.stepwise import Stepwise, stepwise_bytes
from dimpipe.learners.outputs import observed_by_blocks
from dimpipe.learners.problem import LearningProblem, Scores, SubsetFamily, subset_families
from dimpipe.stats.additions import Additions
from dimpipe.stats.columns import Subset
from dimpipe.stats.grouped import Grouping, GroupMoments, as_column
from dimpipe.storage.labels import mapped_labels

FAMILY_SIZE = 256
SPARE_COLUMNS = 128


def algebra_bytes(sets: int, size: int, width: int) -> int:
    """The memory to hold and solve one family's moments, in `sets` sets of rows."""
    columns = min(size + SPARE_COLUMNS, width) + 1
    return 8 * sets * columns * (5 * columns + FAMILY_SIZE) + 2**24


def penalized(scatter: Array, counts: Array, alpha: float, standardize: bool) -> Array:
    """The scatter matrices plus ridge's penalty: alpha, or alpha x each column's variance."""
    matrices = scatter.copy()
    diagonal = diagonal_of(matrices)
    diagonal += alpha * diagonal / counts[:, None] if standardize else alpha
    return matrices


def class_cells(problem: LearningProblem) -> Array:
    """Each row's number among parts x classes."""
    folds, classes = problem.folds, problem.n_classes
    scale = np.min_scalar_type(-folds.parts * classes - 1).type(classes)
    return mapped_labels(partial(_cells, scale), folds.part, problem.y)


def _cells(scale: Any, part: Array, codes: Array) -> Array:
    return part.astype(scale.dtype) * scale + codes


class LeastSquares:
    """w = (X'X + penalty)^-1 X'y about the training means, and the test error a form in w.

    For classes, y is an indicator of each, whose moments follow from the classes' own.
    """

    method = "from the moments of each fold"
    more_passes = ""

    def __init__(self, problem: LearningProblem, alpha: float, standardize: bool) -> None:
        self.problem, self.alpha, self.standardize = problem, alpha, standardize
        self._last: dict[bytes, tuple[Moments, Moments]] = {}

    def plan(self, size: int) -> Access:
        return self._grouping(size).plan()

    def plan_once(self, sizes: Sequence[int]) -> tuple[Access, int]:
        observing = self.problem.observer is not None
        return self.plan(max(sizes)), len(self.problem.rows.parts) + observing

    def _grouping(self, size: int) -> Grouping:
        rows, folds = self.problem.rows, self.problem.folds
        classes, sets = self.problem.n_classes, max(folds.parts, len(folds))
        working = algebra_bytes(sets, size + classes, rows.shape[1] + classes)
        if classes:
            columns = min(size + SPARE_COLUMNS, rows.shape[1])
            working += 24 * len(folds) * classes * columns * (folds.parts + self._family_size)
            return Grouping(rows, self._cells, folds.parts * classes, working=working, pool=classes)
        response = as_column(self.problem.y)
        if self._steps_at_once(size):
            working += stepwise_bytes(len(folds), size, rows.shape[1])
        return Grouping(rows, folds.part, folds.parts, response=response, working=working)

    @property
    def _family_size(self) -> int:
        return max(FAMILY_SIZE // max(self.problem.n_classes, 1), 8)

    @cached_property
    def _cells(self) -> Array:
        return class_cells(self.problem)

    @cached_property
    def _moments(self) -> GroupMoments:
        return self._grouping(1).moments()

    def _steps_at_once(self, size: int) -> bool:
        """Whether a forward round has many subsets, and fewer products than there are rows."""
        height, width = self.problem.rows.shape
        return (
            not self.problem.n_classes
            and width > SPARE_COLUMNS
            and 4 * len(self.problem.folds) * size <= height
        )

    @cached_property
    def _stepwise(self) -> Stepwise:
        return Stepwise(self._moments, self.problem.folds, self.alpha, self.standardize)

    def score(self, subsets: Sequence[Subset]) -> Scores:
        if isinstance(subsets, Additions) and self._steps_at_once(len(subsets.shared) + 1):
            errors, test = self._stepwise.errors(subsets), self._stepwise.test
            return self.problem.of_errors(errors, (test.squares * test.varies)[:, -1], test.count)
        problem, fits = self.problem, []
        scores = problem.blank_scores(len(subsets))
        for family in subset_families(subsets, self._family_size, SPARE_COLUMNS):
            found, weights = self._score_family(family)
            scores.put(family.places, found)
            if problem.observer is not None:
                fits.append((family, weights[0]))
        return self._observed(scores, fits) if fits else scores

    def _observed(self, scores: Scores, fits: list[tuple[SubsetFamily, Array]]) -> Scores:
        """One pass over the test rows, for the weights of all these families."""
        columns = np.unique(np.concatenate([family.columns for family, _ in fits]))
        weights = np.zeros((len(scores.values), max(self.problem.n_classes, 1), len(columns)))
        for family, own in fits:
            places = np.searchsorted(columns, family.columns)
            weights[np.ix_(np.array(family.places), np.arange(own.shape[1]), places)] = own
        origin, intercepts = np.split(self._sides(columns)[0].mean[0], [len(columns)])
        rows, held = self.problem.rows.select_columns(columns), self._grouping(1).kept_bytes
        fitted = partial(_fitted, weights, origin, intercepts)
        return observed_by_blocks(self.problem, scores, rows, fitted, held + 2 * weights.nbytes)

    def _sides(self, columns: Array) -> tuple[Moments, Moments]:
        """The training and test moments. Each round of a search often wants the same ones."""
        if (key := columns.tobytes()) not in self._last:
            self._last.clear()
            problem, folds = self.problem, self.problem.folds
            if problem.n_classes:
                parts = self._moments.select(columns)
            else:
                parts = self._moments.select(np.append(columns, problem.rows.shape[1]))
            pool: Any = _with_indicators if problem.n_classes else Moments.pooled
            self._last[key] = pool(parts, folds.train), pool(parts, folds.test)
        return self._last[key]

    def _score_family(self, family: SubsetFamily) -> tuple[Scores, Array]:
        """Its scores and weights."""
        train, test = self._sides(family.columns)
        x, y = slice(len(family.columns)), slice(len(family.columns), None)
        matrices = penalized(train.scatter[:, x, x], train.count, self.alpha, self.standardize)
        solved = solve_family(matrices, train.scatter[:, x, y], train.varies[:, x], family)
        # Splits x subsets x outputs x columns, with zeros for the columns that a subset lacks.
        splits, subsets, _, outputs = solved.shape
        weights = np.zeros((splits, subsets, outputs, len(family.columns)))
        np.put_along_axis(weights, family.members[None, :, None], solved.mT, axis=3)
        flat, gaps = weights.reshape(splits, subsets * outputs, -1), test.mean - train.mean
        bias = gaps[:, None, y] - (flat @ gaps[:, x, None]).reshape(splits, subsets, outputs)
        slopes = (flat @ test.scatter[:, x, x]).reshape(weights.shape)
        slopes -= 2 * test.scatter[:, None, y, x]
        errors = test.squares[:, None, y] + (slopes * weights).sum(axis=3)
        errors += test.count[:, None, None] * bias**2
        squares = (test.squares * test.varies)[:, y].mean(axis=1)
        return self.problem.of_errors(errors.mean(axis=2).T, squares, test.count), weights


def _fitted(weights: Array, origin: Array, intercepts: Array, rows: Array) -> Array:
    """Subsets x rows; or for indicators, subsets x classes x rows."""
    fitted = np.tensordot(weights, rows - origin, (2, 1)) + intercepts[:, None]
    return fitted[:, 0] if len(intercepts) == 1 else fitted


def _with_indicators(cells: Moments, members: Array) -> Moments:
    """The moments of unions of parts, with an indicator of each class after the columns."""
    by_class = cells.pooled_by_class(members)
    counts = by_class.count
    together = cells.pooled(members.repeat(counts.shape[1], axis=1))
    shares = counts / together.count[:, None]
    cross = counts[..., None] * (by_class.mean - together.mean[:, None])
    own = counts[..., None] * (np.eye(counts.shape[1]) - shares[:, None])
    scatter = np.block([[together.scatter, cross.mT], [cross, own]])
    return Moments(together.count, np.hstack([together.mean, shares]), scatter)
