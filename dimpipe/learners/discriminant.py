"""Classifiers fitted from the moments of each class in each fold, and tested a batch in a pass."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

import numpy as np

from dimpipe.algorithms.grouped import Grouping, GroupMoments
from dimpipe.algorithms.table import Rows, Subset
from dimpipe.core.block import Block
from dimpipe.core.budget import NUMBA_BYTES, Footprint
from dimpipe.core.layout import Access
from dimpipe.core.session import reserving
from dimpipe.learners.folds import Folds
from dimpipe.learners.least_squares import FAMILY_SIZE, SPARE_COLUMNS, algebra_bytes
from dimpipe.learners.problem import Family, FitError, Problem, Scores, families
from dimpipe.numerics.arrays import Array
from dimpipe.numerics.points import squared_lengths
from dimpipe.numerics.stack import Stack

# The models that one pass tests.
_MODEL_BYTES = 2**24


@dataclass(frozen=True, eq=False)
class Models:
    """A family's classifiers, as `numerics.discriminants.tally` takes them, for each split."""

    origin: Array
    constant: Array
    linear: Array | None = None
    centres: Array | None = None
    whitening: Array | None = None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in vars(self).values() if part is not None)

    @property
    def diagonal(self) -> bool:
        return self.whitening is not None and self.whitening.shape[-1] == 1

    def predicted(self, split: int, rows: Array, columns: Array) -> Array:
        """By the only model. It may be a large one, for which BLAS is the quicker."""
        origin, constant, linear, centres, whitening = self.of_split(split)
        rows = (rows if len(columns) == rows.shape[1] else rows[:, columns]) - origin
        if linear.size:
            return (rows @ linear[0].T + constant).argmax(axis=1)
        whitened = (
            (rows - centre) @ own.T for centre, own in zip(centres, whitening[0], strict=True)
        )
        return (constant.T - [squared_lengths(one) for one in whitened]).argmax(axis=0)

    def of_split(self, split: int) -> list[Array]:
        parts = self.origin, self.constant, self.linear, self.centres, self.whitening
        return [
            np.empty((0,) * axes) if part is None else np.ascontiguousarray(part[split])
            for part, axes in zip(parts, (1, 2, 3, 2, 4), strict=True)
        ]


Fit = Callable[[Stack, Stack, Family], Models]
"""From the training moments of splits x classes, and of each split's classes together."""


@dataclass(eq=False)
class Discriminant:
    problem: Problem
    fit: Fit
    covariance: Literal["shared", "diagonal", "own"] = "shared"
    """What the fit needs of each class."""
    method = "from the moments of each class in each fold"
    more_passes = "and one for each batch of subsets, over a copy in memory if it fits"

    def plan(self, size: int) -> Access:
        with reserving(NUMBA_BYTES):
            grouping = self._grouping(size)
            fitting = grouping.plan()
            rows, held = self.problem.rows, grouping.kept_bytes + grouping.working
            with reserving(held), reserving(rows.kept_bytes):
                testing = rows.access(self._footprint())
        return max(fitting, testing, key=lambda way: way.peak)

    def score(self, subsets: Sequence[Subset]) -> Scores:
        problem = self.problem
        scores = Scores.unknown(len(subsets), len(problem.folds))
        cells = self._moments.counts.reshape(-1, problem.n_classes)
        grouping = self._grouping(max(map(len, subsets)))
        held = NUMBA_BYTES + self._kept_bytes + grouping.working
        for fitted in self._batches(subsets):
            with reserving(held):
                counts = self._test(fitted, reused=len(subsets) > 1)
            places = [place for family, _ in fitted for place in family.places]
            hits, said = counts.transpose(2, 1, 0, 3)
            scores.put(places, problem.of_classes(hits, said, problem.folds.test @ cells))
        return scores

    def _grouping(self, size: int) -> Grouping:
        rows, folds, classes = self.problem.rows, self.problem.folds, self.problem.n_classes
        parts, width = max(folds.parts, len(folds)), rows.shape[1]
        working = algebra_bytes(parts * (classes if self.covariance == "own" else 1), size, width)
        # The gaps between each class's means, in every part of every split.
        working += 24 * len(folds) * folds.parts * classes * min(size + SPARE_COLUMNS, width)
        return Grouping(
            rows,
            self._cell,
            folds.parts * classes,
            diagonal=self.covariance == "diagonal",
            working=working + 4 * _MODEL_BYTES,
            pool=classes if self.covariance == "shared" else 1,
        )

    @cached_property
    def _kept_bytes(self) -> int:
        with reserving(NUMBA_BYTES):
            return self._grouping(1).kept_bytes

    @cached_property
    def _cell(self) -> Array:
        folds, classes = self.problem.folds, self.problem.n_classes
        dtype = np.min_scalar_type(-folds.parts * classes - 1)
        return folds.part.astype(dtype) * dtype.type(classes) + self.problem.y

    @cached_property
    def _moments(self) -> GroupMoments:
        with reserving(NUMBA_BYTES):
            return self._grouping(1).moments()

    @cached_property
    def _kept_rows(self) -> Rows:
        return self.problem.rows.for_many_passes()

    def _footprint(self) -> Footprint:
        counts = _MODEL_BYTES // 8
        line = 24 + 24 * self.problem.n_classes
        return Footprint(32, line, summary=counts, held=2 * self._cell.nbytes, densifies=True)

    def _batches(self, subsets: Sequence[Subset]) -> Iterator[list[tuple[Family, Models]]]:
        folds, classes = self.problem.folds, self.problem.n_classes
        numbers = len(folds) * classes * max(map(len, subsets)) ** (1 + (self.covariance == "own"))
        most = int(np.clip(_MODEL_BYTES // (8 * numbers), 1, FAMILY_SIZE))
        fitted: list[tuple[Family, Models]] = []
        held = 0
        for family in families(subsets, most, SPARE_COLUMNS):
            if held > _MODEL_BYTES:
                yield fitted
                fitted, held = [], 0
            fitted.append((family, self._fit_family(family)))
            held += fitted[-1][1].nbytes + 16 * fitted[-1][1].constant.nbytes
        yield fitted

    def _fit_family(self, family: Family) -> Models:
        folds, classes = self.problem.folds, self.problem.n_classes
        cells = self._moments.of_columns(family.columns)
        by_class = cells.pooled_by_class(folds.train)
        together = cells.pooled(folds.train.repeat(classes, axis=1))
        try:
            return self.fit(by_class, together, family)
        except FitError as error:
            raise self.problem.failure(family.subset(error.member), error.reason) from None

    def _test(self, fitted: list[tuple[Family, Models]], *, reused: bool) -> Array:
        """Splits x models x (right answers, predictions) x classes."""
        columns = np.unique(np.concatenate([family.columns for family, _ in fitted]))
        rows = (self._kept_rows if reused else self.problem.rows).select_columns(columns)
        placed = [
            (replace(family, columns=np.searchsorted(columns, family.columns)), models)
            for family, models in fitted
        ]
        summarize = partial(_tally_block, self.problem.folds, self.problem.y, placed)
        return rows.reduce(summarize, self._footprint(), "testing subsets")


def _tally_block(
    folds: Folds, truth: Array, fitted: list[tuple[Family, Models]], block: Block
) -> Array:
    values = np.ascontiguousarray(block.dense())
    total, classes = sum(len(family.places) for family, _ in fitted), fitted[0][1].constant.shape[2]
    counts = np.zeros((len(folds), total, 2, classes), np.int64)
    for split, tested in enumerate(folds.test):
        rows, first = np.flatnonzero(tested[folds.part[block.rows]]), 0
        true = truth[block.rows][rows].astype(np.int64)
        for family, models in fitted:
            own = counts[split, first : first + len(family.places)]
            if len(family.members) == 1 and not models.diagonal:
                said = models.predicted(split, values.take(rows, axis=0), family.columns)
                own[0] = [np.bincount(one, minlength=classes) for one in (said[said == true], said)]
            else:
                from dimpipe.numerics.discriminants import tally

                tally(
                    values, rows, true, family.columns, family.members, *models.of_split(split), own
                )
            first += len(family.places)
    return counts
