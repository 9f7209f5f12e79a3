"""The `pls` step, by the kernel algorithm of Dayal and MacGregor (1997).

It needs X'Y, and one product with X'X for each component: from a matrix, or else by a pass.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.moments import Moments
from dimpipe.arrays.weights import weighted
from dimpipe.base.outputs import StepFigure
from dimpipe.base.step import StepPlan
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.decomposition.supervised.base import FEW_COLUMNS, SupervisedProjection
from dimpipe.engine.access import access
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.persist import cache_bytes, persist_source
from dimpipe.engine.session import reserving
from dimpipe.errors import BudgetError
from dimpipe.learners.prescan import Prescan
from dimpipe.learners.target import Target, TaskParameter, class_codes, several_numbers
from dimpipe.linalg.eigen import canonical_signs, leading_eigenpairs
from dimpipe.params import Count, doc
from dimpipe.stats.columns import StackedRows
from dimpipe.stats.grouped import Grouping, as_column
from dimpipe.stats.moments import check_spreads, scatters_sparsely
from dimpipe.storage.labels import StoredLabels, mapped_labels
from dimpipe.units import counted, first_few

# Once X'Y has shrunk to this share of its first size, what is left of it is rounding.
_EXHAUSTED = 1e-11


class PLS(SupervisedProjection):
    """Partial least squares: the directions that covary most with the target.

    The target is a number, several numbers, or classes, which become indicators (PLS-DA). Scores
    are uncorrelated, and are those of NIPALS. `vip` is each column's importance in the projection.
    One pass for up to 2,000 columns; for more, two and one for each component.
    """

    name = "pls"
    dimensions = {
        "components": ("component", "feature"),
        "weights": ("component", "feature"),
        "patterns": ("component", "feature"),
        "explained_variance_ratio": ("component",),
        "target_variance_ratio": ("component",),
        "mean": ("feature",),
        "vip": ("feature",),
    }

    n_components: Annotated[Count, doc("How many to keep.")] = 2
    scale: Annotated[bool, doc("Give each column, and each target, a variance of 1 first.")] = True
    task: TaskParameter = "auto"

    def prescan(self) -> Prescan:
        return Prescan(frozenset([self.checked().task]))

    def fit_dataset(self, data: Dataset, plan: StepPlan | None = None) -> Dataset | None:
        return super().fit_dataset(self.prescan().run(data), plan)

    def settled_for(self, data: Dataset) -> Self:
        if data.targets is not None:
            return self
        target = Target.of(self.prescan().run(data), self.name, self.checked().task)
        return self.unfitted(task=target.task)

    def evaluation_defaults(self) -> dict[str, Any]:
        return {} if (task := self.checked().task) == "auto" else {"task": task}

    def _response(self, data: Dataset) -> tuple[Any, int]:
        """Y, as rows x targets and perhaps lazy; and the number of classes, or 0."""
        task = self.checked().task
        if data.targets is not None and task != "classification":
            return several_numbers(data), 0
        target = Target.of(data, self.name, task).varying(data)
        if not (classes := target.n_classes):
            return as_column(target.values), 0
        codes: Any = target.values
        lazy = codes if isinstance(codes, StoredLabels) else StoredLabels.of(codes)
        return mapped_labels(partial(_indicators, classes), lazy), classes

    def plan(self, data: Dataset) -> StepPlan:
        count, width = self._checked_count(data, min(data.shape)), data.shape[1]
        y, _ = self._response(data)
        outcome: dict[str, Any] = {"output": data.meta(count), "model_bytes": 24 * count * width}
        outcome["held_bytes"] = 8 * width * (5 * count + 3 * y.shape[1]) + y.nbytes
        if width + y.shape[1] <= FEW_COLUMNS + 1 and not scatters_sparsely(data):
            with suppress(BudgetError), reserving(outcome["held_bytes"]):
                reading = _together(data, y).plan_full_moments()
                method = "from the moments of the columns and the target"
                return StepPlan(method, 1, reading, choices="moments", **outcome)
        with reserving(outcome["held_bytes"]):
            reading = access(data, _footprint(data, y))
            reading = replace(reading, peak=reading.peak + cache_bytes(data, reading.peak))
        method = "a pass for each component (a full matrix would be slower or would not fit)"
        return StepPlan(method, 2 + count, reading, choices="passes", **outcome)

    def _fit(self, data: Dataset, plan: StepPlan) -> None:
        parameters, (y, self.n_classes_) = self.checked(), self._response(data)
        found = (_from_moments if plan.choices == "moments" else _by_passes)(data, y)
        x_scale, x_squares = _scale_and_squares(found.x, parameters.scale)
        y_scale, y_squares = _scale_and_squares(found.y, parameters.scale)
        cross = found.cross * x_scale[:, None] * y_scale
        count, first_size = parameters.n_components, np.linalg.norm(cross)
        weights, rotations, loadings = np.zeros((3, count, len(cross)))
        of_x, of_y = np.zeros((2, count))
        for at in range(count):
            if np.linalg.norm(cross) <= _EXHAUSTED * first_size:
                break
            weight = _leading_direction(cross)
            rotation = weight - (loadings @ weight) @ rotations
            image = x_scale * found.times(x_scale * rotation)
            if (squares := rotation @ image) <= 0:
                break
            loading, y_loading = image / squares, rotation @ cross / squares
            cross -= np.outer(image, y_loading)
            weights[at], rotations[at], loadings[at] = weight, rotation, loading
            of_x[at], of_y[at] = squares * (loading @ loading), squares * (y_loading @ y_loading)
        self.components_, self.weights_ = rotations * x_scale, weights
        self.patterns_ = loadings / np.where(x_scale > 0, x_scale, np.inf)
        self.explained_variance_ratio_ = of_x / (x_squares or 1)
        self.target_variance_ratio_ = of_y / (y_squares or 1)
        self.mean_, self.n_components_, self.solver_ = found.x.mean, count, plan.choices
        self.n_targets_, self.vip_ = y.shape[1], self._importances()

    def _importances(self) -> Array:
        """Wold's VIP: squared weights, averaged by the target's variance that each explains."""
        shares = self.target_variance_ratio_ / (self.target_variance_ratio_.sum() or 1)
        return np.sqrt(self.weights_.shape[1] * shares @ self.weights_**2)

    def truncated(self, size: int) -> Self:
        smaller = super().truncated(size)
        smaller.vip_ = smaller._importances()
        return smaller

    def figures(self) -> list[StepFigure]:
        totals, names = np.cumsum(self.target_variance_ratio_), ("Last component kept", "Share")
        return self._figures("The target's variance, in the fitted rows", names, totals)

    def quality(self) -> str:
        return f"{self.target_variance_ratio_.sum():.1%} of the target's variance"

    def findings(self) -> list[str]:
        kind = f"{self.n_classes_:,} classes"
        if not self.n_classes_:
            kind = counted(self.n_targets_, "numeric target")
        names, order = self.feature_labels()["feature"], np.argsort(-self.vip_, kind="stable")
        leading = [f"{names[at]} {self.vip_[at]:.2f}" for at in order[:5]]
        return [
            f"{counted(self.n_components_, 'component')} for {kind}, with {self.quality()} in the "
            f"fitted rows ({first_few(self.target_variance_ratio_, '{:.1%}', 5)})",
            f"highest VIP: {', '.join(leading)}",
        ]


@dataclass(frozen=True, eq=False)
class _Products:
    """What the algorithm needs of the centred X and Y."""

    x: Moments
    y: Moments
    cross: Array
    """X'Y."""
    times: Callable[[Array], Array]
    """X'X times a vector."""


def _from_moments(data: Dataset, y: Any) -> _Products:
    found, width = _together(data, y).full_moments(), data.shape[1]
    scatter = found.scatter[0]
    columns = Moments(found.count[0], found.mean[0], scatter.diagonal())
    of_x, of_y = map(columns.select, np.split(np.arange(len(scatter)), [width]))
    return _Products(
        of_x, of_y, scatter[:width, width:], partial(np.matmul, scatter[:width, :width])
    )


def _by_passes(data: Dataset, y: Any) -> _Products:
    footprint = _footprint(data, y)
    data = persist_source(data, access(data, footprint))
    means = reduce_blocks(data, partial(_Means.of, y), footprint, label="means and variances")
    centered = replace(data, moments=None).rescaled(check_spreads(data, means.x).mean)
    summarize = partial(_cross_product, y, means.y.mean)
    cross = reduce_blocks(centered, summarize, footprint, label="covariances with the target")

    def times(vector: Array) -> Array:
        product = partial(Block.scatter_times, factor=vector[:, None])
        return reduce_blocks(centered, product, footprint, label="a component")[:, 0]

    return _Products(means.x, means.y, cross, times)


@dataclass(eq=False)
class _Means:
    x: Moments
    y: Moments

    @classmethod
    def of(cls, y: Any, block: Block) -> Self:
        of_y = Moments.of_columns(y[block.rows], block.workspace, block.weights)
        return cls(block.column_moments(), of_y)

    def __iadd__(self, other: Self) -> Self:
        self.x += other.x
        self.y += other.y
        return self


def _cross_product(y: Any, mean: Array, block: Block) -> Array:
    return block.transposed_times(weighted((y[block.rows] - mean).T, block.weights).T)


def _indicators(classes: int, codes: Array) -> Array:
    return (codes[:, None] == np.arange(classes)).astype(float)


def _scale_and_squares(moments: Moments, standardize: bool) -> tuple[Array, float]:
    """Each column's factor, which is 0 for a constant; and the sum of squares that results."""
    variance = moments.variance
    scale = np.where(variance > 0, variance if standardize else 1, np.inf) ** -0.5
    return scale, float(moments.squares @ scale**2)


def _leading_direction(cross: Array) -> Array:
    """The first left singular vector."""
    cross = cross / np.abs(cross).max()
    direction = cross @ leading_eigenpairs(cross.T @ cross, 1).vectors[:, 0]
    return direction * canonical_signs(direction[None]) / np.linalg.norm(direction)


def _together(data: Dataset, y: Any) -> Grouping:
    """All the rows as one group, with Y after their columns."""
    return Grouping(StackedRows((data,)), class_codes(data.shape[0], None), 1, response=y)


def _footprint(data: Dataset, y: Any) -> Footprint:
    width, targets = data.shape[1], y.shape[1]
    summary, finish = 8 * width * max(targets, 4), 32 * targets**2
    return Footprint(line=32 * targets, summary=summary, finish=finish, sums_in_float32=False)
