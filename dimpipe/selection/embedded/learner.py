"""What every embedded learner offers: a path from many columns to few."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dimpipe.algorithms.grouped import Grouping
from dimpipe.algorithms.table import Rows, gather_columns, table_footprint
from dimpipe.core.layout import Access
from dimpipe.declare import Choice
from dimpipe.learners.folds import Folds
from dimpipe.learners.logistic import indicators
from dimpipe.learners.target import Target, Task
from dimpipe.numerics.arrays import FLOAT64, Array

MOST_STEPS = 150


@dataclass(frozen=True, eq=False)
class Path:
    """Steps from the most columns to the fewest."""

    weights: Array
    """Steps x columns: not negative, and 0 for a column that is out."""
    losses: Array
    """Steps x folds, on held-out rows."""
    penalties: Array


@dataclass(frozen=True, eq=False)
class Design:
    """Centred rows for a model with an intercept: the rows themselves, or a few that stand for
    them in least squares. Sums over either are the same.
    """

    x: Array
    ones: Array
    """The intercept's column."""
    y: Array
    """Rows x outputs."""
    train: Array
    """Folds x rows, true where the fold trains on the row."""
    test: Array

    @property
    def count(self) -> float:
        return float(self.ones @ self.ones)

    def spreads(self) -> Array:
        return np.sqrt(np.einsum("ij,ij->j", self.x, self.x) / self.count)


@dataclass(frozen=True, eq=False)
class Study:
    """What an embedded learner is given."""

    rows: Rows
    target: Target
    folds: Folds

    def _outputs(self) -> Array:
        target = self.target
        if not target.n_classes:
            return target.values[:, None]
        return indicators(target.values, target.n_classes, np.int8).T

    def _working(self, height: int) -> int:
        """For a design of this height: a copy of its open columns, the path and the solvers."""
        width, outputs = self.rows.shape[1], max(self.target.n_classes, 1) * len(self.folds)
        return 8 * (2 * height * width + 2 * MOST_STEPS * width + 8 * outputs * (height + width))

    def _grouping(self) -> Grouping:
        (height, width), folds = self.rows.shape, self.folds
        outputs = self._outputs()
        stand_ins = min(height, folds.parts * (width + outputs.shape[1])) + folds.parts
        working = 2 * self._working(stand_ins)
        return Grouping(self.rows, folds.part, folds.parts, response=outputs, working=working)

    def plan_moments(self) -> Access:
        return self._grouping().plan()[0]

    def from_moments(self) -> Design:
        """One pass, however many rows there are."""
        moments, width = self._grouping().moments(), self.rows.shape[1]
        overall = moments.means[moments.counts.argmax()]
        overall = overall + moments.counts @ (moments.means - overall) / moments.counts.sum()
        roots = [moments.root(part) for part in range(self.folds.parts)]
        part = np.repeat(np.arange(len(roots)), [len(root) for root in roots])
        sizes = np.sqrt(moments.counts)
        rows = np.vstack([*roots, sizes[:, None] * (moments.means - overall)])
        ones, part = np.append(np.zeros(len(part)), sizes), np.append(part, np.arange(len(roots)))
        masks = self.folds.train[:, part], self.folds.test[:, part]
        return Design(rows[:, :width], ones, rows[:, width:], *masks)

    def plan_rows(self, working: int = 0) -> Access:
        height, width = self.rows.shape
        footprint = table_footprint(height, width, FLOAT64, working + self._working(height))
        return self.rows.room_for(footprint, f"holding {height:,} rows in memory")

    def from_rows(self) -> Design:
        x, part = gather_columns(self.rows).T, self.folds.part
        x -= x[0].copy()
        x -= x.mean(axis=0)
        masks = self.folds.train[:, part], self.folds.test[:, part]
        return Design(x, np.ones(len(x)), self._outputs().astype(float), *masks)


class EmbeddedLearner(Choice):
    only: ClassVar[Task] = "auto"
    """The one kind of target that it takes, if there is only one."""
    usual_rows: ClassVar[int | None] = None
    """The size of its sample, if it has to draw one."""
    method: ClassVar[str]

    def plan(self, study: Study) -> Access:
        return study.plan_moments()

    def design(self, study: Study) -> Design:
        return study.from_moments()

    def path(self, design: Design, sizes: tuple[int, int], forced: Array) -> Path:
        """A path that passes through these sizes, if it can. It runs as one task.

        The columns in the mask `forced` are never penalized, and count towards the sizes.
        """
        raise NotImplementedError
