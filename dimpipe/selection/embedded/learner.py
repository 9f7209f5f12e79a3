"""What every embedded learner offers: a path from many columns to few."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, Matrix
from dimpipe.arrays.points import about, central_point
from dimpipe.engine.access import Access
from dimpipe.engine.session import reserving
from dimpipe.learners.folds import Folds
from dimpipe.learners.linear.logistic_solver import indicators
from dimpipe.learners.uses_target import LabelledData, UsesTarget
from dimpipe.linalg.eigen import square_root_rows
from dimpipe.stats.columns import (
    gather_columns,
    gather_sparse,
    holding_footprint,
    table_footprint,
)
from dimpipe.stats.grouped import Grouping

MOST_STEPS = 150
# A column's squares about its mean, as a share of those about zero, that are only rounding.
_CONSTANT = 1e-13
_UNDERFLOWING = 1e-280


@dataclass(frozen=True, eq=False)
class Path:
    """Steps from the most columns to the fewest."""

    weights: Array
    """Steps x columns: not negative, and 0 for a column that is out."""
    losses: Array
    """Steps x folds, on rows that had no part in choosing or weighing that fold's columns."""
    penalties: Array
    baseline: Array
    """Each fold's loss with no column."""


@dataclass(frozen=True, eq=False)
class Design:
    """Nearly centred rows for a model with an intercept: the rows themselves, or a few that stand
    for them in least squares. Sums over either are the same.
    """

    x: Matrix
    """Stored column by column, dense or sparse."""
    ones: Array
    """The intercept's column."""
    y: Array
    """Rows x outputs."""
    train: Array
    """Folds x rows, true where the fold trains on the row."""
    test: Array

    def moments(self, rows: Array) -> tuple[Array, Array]:
        """On the rows in a mask: the columns' means, and their sums of squares about those."""
        ones, x = self.ones * rows, self.x
        dense, means = isinstance(x, np.ndarray), ones @ x / (ones @ ones)
        whole = np.einsum("ij,ij,i->j", x, x, rows * 1.0) if dense else (rows * 1.0) @ x.power(2)
        squares = whole - (ones @ ones) * means**2
        return means, squares * (squares > _CONSTANT * whole + _UNDERFLOWING)

    def scales(self, rows: Array) -> Array:
        """What standardizes each column on the rows in a mask, or 0 if it is constant there."""
        spreads = np.sqrt(self.moments(rows)[1] / (rows @ self.ones**2))
        return np.divide(1, spreads, out=spreads, where=spreads > 0)


@dataclass(frozen=True, eq=False)
class Study(LabelledData):
    """What an embedded learner is given."""

    folds: Folds

    def _outputs(self) -> Array:
        if not self.n_classes:
            return self.y[:, None]
        return indicators(self.y, self.n_classes, np.int8).T

    def _working(self, height: int, sparse: bool = False) -> int:
        """For a design of this height: copies of its columns, the path and the solvers."""
        width, outputs = self.rows.shape[1], max(self.n_classes, 1) * (len(self.folds) + 1)
        copies = holding_footprint(self.rows).held if sparse else 16 * height * width
        path = (3 * MOST_STEPS + 14 * (len(self.folds) + 1)) * width
        return copies + 8 * (path + 8 * outputs * (height + width))

    def _grouping(self) -> Grouping:
        (height, width), folds = self.rows.shape, self.folds
        outputs = self._outputs()
        stand_ins = min(height, folds.parts * (width + outputs.shape[1] + 1))
        working = 2 * self._working(stand_ins)
        return Grouping(self.rows, folds.part, folds.parts, response=outputs, working=working)

    def _moments_suit(self) -> bool:
        return not self._grouping().outweighs_rows

    def plan_least_squares(self) -> Access:
        return self._grouping().plan_full_moments() if self._moments_suit() else self.plan_rows()

    def for_least_squares(self) -> Design:
        """One pass, however many rows there are."""
        if not self._moments_suit():
            return self.from_rows()
        parts, width = self._grouping().full_moments(), self.rows.shape[1]
        overall = parts.mean[parts.count.argmax()]
        overall = overall + parts.count @ (parts.mean - overall) / parts.count.sum()
        roots = [square_root_rows(scatter) for scatter in parts.scatter]
        part = np.repeat(np.arange(len(roots)), [len(root) for root in roots])
        sizes = np.sqrt(parts.count)
        roots.append(sizes[:, None] * (parts.mean - overall))
        ones, part = np.append(np.zeros(len(part)), sizes), np.append(part, np.arange(len(sizes)))
        rows = np.concatenate(roots, out=np.empty((len(ones), len(overall)), order="F"))
        masks = self.folds.train[:, part], self.folds.test[:, part]
        return Design(rows[:, :width], ones, rows[:, width:].copy(), *masks)

    def plan_rows(self, working: int = 0, *, dense: bool = False) -> Access:
        height, sparse = self.rows.shape[0], self.rows.sparse and not dense
        working += self._working(height, sparse)
        footprint = table_footprint(*self.rows.shape, FLOAT64, working)
        if sparse:
            footprint = holding_footprint(self.rows, working)
        return self.rows.room_for(footprint, f"holding {height:,} rows in memory")

    def from_rows(self, *, dense: bool = False) -> Design:
        if self.rows.sparse and not dense:
            x, _ = gather_sparse(self.rows)
            x = about(x, central_point(x)).tocsc()
        else:
            x = gather_columns(self.rows).T
            x -= x[0].copy()
            x -= x.mean(axis=0)
        y, part = self._outputs().astype(float), self.folds.part
        y = y if self.n_classes else y - y.mean()
        return Design(x, np.ones(len(y)), y, self.folds.train[:, part], self.folds.test[:, part])


class EmbeddedLearner(UsesTarget):
    method: ClassVar[str]
    library_bytes: ClassVar[int] = 0

    def plan(self, study: Study) -> Access:
        with reserving(self.library_bytes):
            return study.plan_least_squares()

    def design(self, study: Study) -> Design:
        return study.for_least_squares()

    def path(self, design: Design, sizes: tuple[int, int], forced: Array) -> Path:
        """A path that passes through these sizes, if it can. It runs as one task.

        The columns in the mask `forced` are never penalized, and count towards the sizes.
        """
        raise NotImplementedError
