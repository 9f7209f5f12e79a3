"""`EmbeddedLearner`, which finds a path from many columns to few, and the rows that it is given."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import ClassVar

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, Matrix
from dimpipe.arrays.moments import Moments
from dimpipe.arrays.points import about, central_point
from dimpipe.arrays.ranges import LARGEST_VALUE, SMALLEST_VALUE
from dimpipe.arrays.weights import root_weighted, weights_at
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access
from dimpipe.learners.folds import Folds
from dimpipe.learners.linear.logistic_solver import indicators
from dimpipe.learners.uses_target import LabelledData, UsesTarget
from dimpipe.linalg.eigen import square_root_rows
from dimpipe.selection.embedded.design import Design
from dimpipe.selection.variables import Variables
from dimpipe.stats.columns import gather_columns, gather_sparse, holding_footprint, table_footprint
from dimpipe.stats.grouped import Grouping, as_column
from dimpipe.storage.labels import mapped_labels
from dimpipe.storage.source import MemorySource

MAX_PATH_STEPS = 150
# Columns whose means are within this many standard deviations of zero need no centring.
_NEAR_CENTRED = 100


@dataclass(frozen=True, eq=False)
class RegularizationPath:
    """A learner's fits under a growing penalty, from the most columns to the fewest."""

    weights: Array
    """Steps x variables: each one's importance, which is 0 if it is out."""
    losses: Array
    """Steps x folds, on rows that had no part in choosing or fitting that fold's columns."""
    penalties: Array
    baseline: Array
    """Each fold's loss with no column."""


def equivalent_gradient(norms: Array, degrees: Array, noise: Array | float) -> Array:
    """The size of a numeric column's gradient that is as telling as a category's with this norm.

    Noise of this size in each degree of freedom gives a norm of about sqrt(degrees) x noise, and
    the excess over one column's is taken off. The group lasso divides by sqrt(degrees) instead,
    which ranks a strong category of many levels below weak columns; it serves for small norms.
    """
    roots = np.sqrt(degrees)
    return np.maximum(norms - (roots - 1) * noise, norms / roots)


class DesignKind(Enum):
    """What a `Design` is made from. Each takes one pass."""

    MOMENTS = auto()
    SPARSE_ROWS = auto()
    DENSE_ROWS = auto()
    ROWS_IN_PLACE = auto()


class EmbeddedLearner(UsesTarget):
    weighted_kinds = "ridge, logistic or lasso"
    method: ClassVar[str]
    """How plans and summaries describe it."""
    least_squares: ClassVar[bool] = False
    """Whether it can work from moments, without the real rows."""
    takes_sparse: ClassVar[bool] = True
    reads_in_place: ClassVar[bool] = False
    """Whether it works on so few columns at a time that a copy of them all is not worth making."""
    numba: ClassVar[bool] = False

    def path(self, design: Design, sizes: tuple[int, int], forced: Array) -> RegularizationPath:
        """A path that passes through this range of sizes, if it can. It runs as one task.

        The variables in the mask `forced` are never penalized, and count towards the sizes.
        """
        raise NotImplementedError

    def extra_bytes(self, n_rows: int) -> int:
        """The memory that `path` needs beyond a linear model's."""
        return 0


def load_design(labelled: LabelledData, folds: Folds, kind: DesignKind) -> Design:
    if kind is DesignKind.MOMENTS:
        parts = _by_part(labelled, folds).full_moments()
        return design_from_moments(parts, folds, Variables.of(labelled.dataset))
    if kind is DesignKind.ROWS_IN_PLACE:
        design = design_in_place(labelled, folds)
        if is_near_centred(design):
            return design
    weights = labelled.weights
    if kind is DesignKind.SPARSE_ROWS:
        x, _ = gather_sparse(labelled.rows)
        x = root_weighted(about(x, central_point(x)), weights).tocsc()
    else:
        x = gather_columns(labelled.rows).T
        x -= x[0].copy()  # makes a constant column exactly zero
        x -= x.mean(axis=0) if weights is None else weights @ x / weights.sum()
        x = root_weighted(x, weights)
    return _design_of(x, labelled, folds)


def design_in_place(labelled: LabelledData, folds: Folds) -> Design:
    """Of a dataset that `is_plain_array`. Use it only if it `is_near_centred`."""
    source = labelled.dataset.source
    assert isinstance(source, MemorySource)
    return _design_of(source.values, labelled, folds)


def is_near_centred(design: Design) -> bool:
    """False too if a value is not finite, or is too large or small, which loading then reports."""
    with np.errstate(over="ignore", invalid="ignore"):
        means, squares = (moment[0] for moment in design.moments)
        sizes = np.sqrt(squares / len(design.y))
        moderate = (sizes > SMALLEST_VALUE) & (sizes < LARGEST_VALUE / len(design.y))
        near = moderate & (np.abs(means) <= _NEAR_CENTRED * sizes)
    others = design.x[:, ~near]
    return bool(np.isfinite(means).all() and (others == others[0]).all())


def _design_of(x: Matrix, labelled: LabelledData, folds: Folds) -> Design:
    y, weights = _outputs(labelled).astype(float), weights_at(labelled.weights, slice(None))
    if not labelled.n_classes:
        y -= np.average(y, 0, weights)
    ones, y = np.ones(len(y)) if weights is None else np.sqrt(weights), root_weighted(y, weights)
    train, test = (side.take(folds.part[:], axis=1) for side in (folds.train, folds.test))
    return Design(x, ones, y, train, test, Variables.of(labelled.dataset))


def design_from_moments(parts: Moments, folds: Folds, variables: Variables) -> Design:
    """Each part of the rows becomes a square root of its scatter matrix, and a row for its mean.

    The moments are of the features, followed by the target's outputs.
    """
    width = variables.starts[-1]
    origin = parts.mean[parts.count.argmax()]  # keeps a constant column's mean exact
    mean = origin + parts.count @ (parts.mean - origin) / parts.count.sum()
    roots = [square_root_rows(scatter) for scatter in parts.scatter]
    numbers, root_counts = np.arange(len(roots)), np.sqrt(parts.count)
    part_of_roots = np.repeat(numbers, [len(root) for root in roots])
    part = np.append(part_of_roots, numbers)
    ones = np.append(np.zeros(len(part_of_roots)), root_counts)
    rows = np.empty((len(ones), len(mean)), order="F")
    np.concatenate([*roots, root_counts[:, None] * (parts.mean - mean)], out=rows)
    x, y = rows[:, :width], rows[:, width:].copy()
    return Design(x, ones, y, folds.train[:, part], folds.test[:, part], variables)


def _outputs(labelled: LabelledData) -> Array:
    """The target as rows x outputs: a column of numbers, or indicators of the classes."""
    if not labelled.n_classes:
        return as_column(labelled.y)
    return mapped_labels(partial(_indicator_rows, labelled.n_classes), labelled.y)


def _indicator_rows(n_classes: int, codes: Array) -> Array:
    return indicators(codes, n_classes, np.int8).T


def _by_part(labelled: LabelledData, folds: Folds) -> Grouping:
    """The moments of the columns and the target, in each part of which the folds are made."""
    (height, width), outputs = labelled.rows.shape, _outputs(labelled)
    height = min(height, folds.parts * (width + outputs.shape[1] + 1))
    working = 2 * (16 * height * width + _solver_bytes(labelled, folds, height))
    return Grouping(labelled.rows, folds.part, folds.parts, response=outputs, working=working)


def plan_design(
    learner: EmbeddedLearner, labelled: LabelledData, folds: Folds
) -> tuple[DesignKind, Access]:
    """Choose moments if the learner can use them, and they are smaller than the rows."""
    if learner.least_squares and not (by_part := _by_part(labelled, folds)).outweighs_rows:
        return DesignKind.MOMENTS, by_part.plan_full_moments()
    rows, (height, width) = labelled.rows, labelled.rows.shape
    working = _solver_bytes(labelled, folds, height) + learner.extra_bytes(height)
    # The solvers copy the columns that are still in use.
    if rows.sparse and learner.takes_sparse:
        kind = DesignKind.SPARSE_ROWS
        footprint = holding_footprint(rows, working + holding_footprint(rows).held)
    else:
        in_place = learner.reads_in_place and is_plain_array(labelled.dataset)
        kind = DesignKind.ROWS_IN_PLACE if in_place else DesignKind.DENSE_ROWS
        footprint = table_footprint(height, width, FLOAT64, working + 16 * height * width)
    return kind, rows.room_for(footprint, f"holding {height:,} rows in memory")


def is_plain_array(data: Dataset) -> bool:
    whole = data.keep is None and data.view.columns is None and data.weights is None
    held = isinstance(data.source, MemorySource) and data.dtype == FLOAT64 and not data.sparse
    return whole and held and data.has_stored_values


def _solver_bytes(labelled: LabelledData, folds: Folds, height: int) -> int:
    """For the path, and the vectors of a fit on all the rows and one on each fold."""
    width, n_fits = labelled.rows.shape[1], len(folds) + 1
    path = (3 * MAX_PATH_STEPS + 14 * n_fits) * width
    vectors = 8 * max(labelled.n_classes, 1) * n_fits * (height + width)
    return 8 * (path + vectors)
