"""The `pca` and `svd` steps. Their solvers are in `linalg.spectrum`."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar

import numpy as np

from dimpipe.arrays.core import FLOAT32, FLOAT64, Array, roundoff
from dimpipe.arrays.ranges import squares_suit_float32
from dimpipe.base.inputs import as_dataset, like
from dimpipe.base.step import StepPlan, require_rows
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import RowMap
from dimpipe.decomposition.base import ComponentStep
from dimpipe.engine.persist import cache_bytes
from dimpipe.errors import DataError, JobError
from dimpipe.linalg.eigen import NEGLIGIBLE
from dimpipe.linalg.projection import project
from dimpipe.linalg.spectrum.planning import KRYLOV_PASSES, Solver, attempts, expected_components
from dimpipe.linalg.spectrum.problem import TOLERANCE, Problem
from dimpipe.linalg.spectrum.solve import leading_spectrum
from dimpipe.linalg.spectrum.whitening import whitening_spectrum
from dimpipe.params import Count, Fraction, Seed, doc, expecting
from dimpipe.storage.source import Axis
from dimpipe.units import counted, first_few

# A squared shift of up to this many total variances costs products one digit.
_SMALL_SHIFT = 100

Components = Annotated[
    Count | Fraction | None,
    expecting("a whole number from 1, or a fraction of the variance between 0 and 1"),
    doc("How many to keep, or the fraction of the variance to reach. Empty keeps all."),
]


class LinearProjection(ComponentStep):
    centres: ClassVar[bool]
    dimensions = {
        "components": ("component", "feature"),
        "explained_variance": ("component",),
        "explained_variance_ratio": ("component",),
        "singular_values": ("component",),
        "whitening_scale": ("component",),
        "mean": ("feature",),
    }

    n_components: Components = None
    whiten: Annotated[bool, doc("Scale each output column to a variance of 1.")] = False
    solver: Annotated[Solver, doc("auto chooses from shape, layout, budget and conditioning.")] = (
        "auto"
    )
    random_state: Seed = None

    def plan(self, data: Dataset) -> StepPlan:
        problem, solver = self._problem(data), self.checked().solver
        first, *fallbacks = attempts(problem, solver)
        by_columns = first.access.axis is Axis.COLUMNS
        passes = {"randomized": KRYLOV_PASSES, "tsqr": 2}.get(first.solver, 1) + by_columns
        more = "more if the data is ill-conditioned" if fallbacks or self.checked().whiten else ""
        peak = max(way.access.peak for way in (first, *fallbacks))
        if first.solver == "randomized":
            peak += cache_bytes(data, peak)
            more = "typically; it stops when the measured error is small enough"
        why = "as asked" if solver != "auto" else _REASONS[first.solver]
        return StepPlan(
            f"{first.describe()} ({why})",
            passes,
            replace(first.access, peak=peak),
            output=data.meta(expected_components(problem)),
            more_passes=more,
            model_bytes=8 * expected_components(problem) * data.shape[1],
            scatter=first.precision if first.solver == "covariance" else None,
        )

    def _problem(self, data: Dataset) -> Problem:
        require_rows(data, self.name)
        parameters, most = self.checked(), min(data.shape)
        wanted = parameters.n_components or most
        if wanted > most:
            raise DataError(
                f"{data.name}: {self.name} was asked for {wanted:,} components, but "
                f"{counted(data.shape[0], 'row')} x {data.shape[1]:,} feature(s) have at most "
                f"{most:,}. Lower n_components."
            )
        if parameters.solver == "gram" and Axis.COLUMNS not in data.axes:
            raise JobError(
                f'{self.name}: the "gram" solver reads by columns, which it cannot after a step '
                'that computes new rows. Use "solver: auto".'
            )
        return Problem(data, self.centres, wanted, parameters.random_state or 0)

    def _fit(self, data: Dataset, plan: StepPlan) -> Dataset | None:
        problem, parameters = self._problem(data), self.checked()
        if parameters.whiten:
            found, self.whitening_scale_ = whitening_spectrum(problem, parameters.solver)
        else:
            found = leading_spectrum(problem, parameters.solver)
        moments = found.moments
        self.components_, self.singular_values_ = found.axes, found.singular_values
        self.mean_, self.n_samples_, self.n_components_ = (
            moments.mean,
            moments.count,
            len(found.axes),
        )
        self.solver_, self.error_estimate_ = found.solver, found.error
        self.explained_variance_ = found.variances
        self.total_variance_ = float(moments.variance.sum())
        self.explained_variance_ratio_ = self.explained_variance_ / (self.total_variance_ or 1)
        squares = moments.squares.sum() + (
            0 if self.centres else moments.count * self.mean_ @ self.mean_
        )
        self.reconstruction_error_ = float(
            max(squares - np.sum(found.singular_values**2), 0) / moments.count
        )
        if found.scores is None:
            return None if found.data.source is data.source else self._transform(found.data)
        scores = (found.scores * self._output_scale()).astype(data.float_dtype)
        return data.with_values(scores, self._numbered(self.n_components_))

    def _transform(self, data: Dataset) -> Dataset:
        data = self._centred(data)
        size = self.total_variance_ + (0 if self.centres else self.mean_ @ self.mean_)
        unshifted = size + data.squared_shift()
        fits_float32 = self._suits_float32(unshifted if data.sparse else size)
        precision = FLOAT32 if data.float_dtype == FLOAT32 and fits_float32 else FLOAT64
        harmless = precision == FLOAT64 or self._suits_float32(unshifted)
        if harmless and unshifted <= _SMALL_SHIFT * size:
            data = data.shifting_products()
        factor = np.empty(self.components_.T.shape, precision)
        np.multiply(self.components_.T, self._output_scale(), out=factor)
        return project(data, factor, self._numbered(self.n_components_))

    def inverse_transform(self, X: Any) -> Any:
        """The points in the original columns that these scores stand for."""
        self.require_fitted()
        scores = as_dataset(X)
        if scores.shape[1] != self.n_components_:
            raise DataError(
                f"{scores.name}: expected {counted(self.n_components_, 'column')} of scores, "
                f"found {scores.shape[1]:,}."
            )
        scale = self._output_scale()
        factor = self.components_ / np.where(scale > 0, scale, np.inf)[:, None]
        rows = project(scores, factor, getattr(self, "feature_names_in_", None))
        return like(X, rows.rescaled(-self.mean_) if self.centres else rows)

    def reconstruction_error(self, X: Any) -> Any:
        """Each row's squared distance from its reconstruction."""
        data = self._centred(self._aligned(as_dataset(X)))
        function = partial(_squared_distance, self.components_)
        row_map = RowMap(function, 1, FLOAT64, row_bytes=24 * data.shape[1])
        distances = like(X, data.mapped(row_map))
        return distances if isinstance(distances, Dataset) else distances[:, 0]

    def _centred(self, data: Dataset) -> Dataset:
        return replace(data, moments=None).rescaled(self.mean_ if self.centres else None)

    def _output_scale(self) -> Array:
        """When whitening, a component with no variance gives zeros, not magnified rounding."""
        if not self.checked().whiten:
            return np.ones(self.n_components_)
        if hasattr(self, "whitening_scale_"):
            return self.whitening_scale_
        # A model that was stored without it keeps the rule that it was fitted under.
        variance = self.explained_variance_
        real = variance > NEGLIGIBLE * variance.max()
        return real / np.sqrt(np.where(real, variance, 1))

    def _suits_float32(self, size: float) -> bool:
        """Whether rounding rows of this squared length is far below the last component's spread."""
        spread = self.explained_variance_.min()
        exact_enough = size * roundoff(FLOAT32) ** 2 < spread * (TOLERANCE / 10) ** 2
        return exact_enough and squares_suit_float32(np.array([size, spread]))

    def nested_parameter(self) -> str | None:
        return "n_components" if isinstance(self.checked().n_components, int) else None

    def _names_out(self, names_in: Array) -> Array:
        return self._numbered(self.n_components_)

    def findings(self) -> list[str]:
        ratios = self.explained_variance_ratio_
        kept = counted(len(ratios), "component")
        leading = first_few(ratios, "{:.1%}", 5)
        zeros = np.count_nonzero(self._output_scale() == 0)
        remark = f"; {zeros:,} with none, written as zeros" if zeros else ""
        return [
            f"{kept} with {ratios.sum():.1%} of the variance ({leading}){remark}",
            f"{self.solver_} solver, estimated relative error {self.error_estimate_:.0e}",
        ]

    def notices(self) -> list[str]:
        if self.total_variance_ == 0:
            return ["every column is constant, so the components mean nothing."]
        if self.error_estimate_ <= TOLERANCE:
            return []
        remedy = "Give it more memory" if self.solver == "auto" else 'Use "solver: auto"'
        return [
            f"the smallest variances may be off by {self.error_estimate_:.0e}, relative, with the "
            f"{self.solver_} solver. {remedy}, or ask for fewer components."
        ]


_REASONS = {
    "covariance": "few enough columns for it",
    "gram": "far fewer rows than columns",
    "randomized": "a full matrix of either side would be slower or would not fit",
}


def _squared_distance(axes: Array, block: Block) -> Array:
    rows = block.dense()
    residual = rows - (rows @ axes.T) @ axes
    return np.einsum("ij,ij->i", residual, residual)[:, None]


class PCA(LinearProjection):
    """Principal component analysis: the directions of greatest variance.

    Rows become (x - mean) @ components.T, with the training mean. One pass for tall data, two for
    wide data, and about six when both sides are large. Sparse data is centred without filling it.
    """

    name = "pca"
    centres = True

    def _fit(self, data: Dataset, plan: StepPlan) -> Dataset | None:
        rows = super()._fit(data, plan)
        left_out = min(data.shape) - self.n_components_
        rest = max(self.total_variance_ - self.explained_variance_.sum(), 0)
        self.noise_variance_ = float(rest / left_out) if left_out else 0.0
        return rows


class SVD(LinearProjection):
    """Truncated singular value decomposition, without centring.

    Rows become x @ components.T. Components are in order of singular value; `explained_variance`
    is the variance of each output column, so it need not fall. Passes are as for `pca`.
    """

    name = "svd"
    centres = False

    n_components: Components = 2
