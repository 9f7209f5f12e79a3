"""The `regress_out` step."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator

from dimpipe.arrays.core import FLOAT64, Array, roundoff
from dimpipe.arrays.moments import Moments
from dimpipe.arrays.points import as_dense
from dimpipe.base.inputs import as_dataset, like
from dimpipe.base.outputs import ModelTable
from dimpipe.base.step import Role, Step, StepPlan, require_rows
from dimpipe.data.annotations import Annotations
from dimpipe.data.block import Block
from dimpipe.data.covariates import Covariate, Design, transposed
from dimpipe.data.dataset import Dataset
from dimpipe.data.lookup import row_annotations
from dimpipe.data.residuals import Residuals
from dimpipe.engine.access import Access
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.rows import cheapest_access
from dimpipe.errors import BudgetError, DataError, listing
from dimpipe.params import doc, mistake_at
from dimpipe.stats.moments import ColumnPieces, join_columns
from dimpipe.storage.source import Axis
from dimpipe.units import counted

# Terms of unit length depend on each other if a combination of them has a smaller square.
_COLLINEAR = 1e-10
# Where a smaller share of the variance is left, finding it by subtraction loses too many digits.
_LITTLE_LEFT = 1e-5
# In such a column, a residual within so many roundings of the values is none.
_ROUNDINGS, _SUMMING_ERROR = 8, 1e-12
# The terms' products, and LAPACK's copies and workspace for their eigenvectors.
_SQUARES_TO_SOLVE = 5
# If the sums of all the columns do not fit in memory, each of these passes takes a share of them.
_PASSES = (1, 2, 4, 8, 16)


def _listed(names: Any) -> Any:
    return [names] if isinstance(names, str) else names


_Names = Annotated[
    tuple[str, ...], BeforeValidator(_listed, json_schema_input_type=list[str] | str)
]


class RegressOut(Step):
    """Subtract from each column what the rows' covariates explain of it.

    Least squares fits a mean for each level of a category and a line in each number or date, all
    together. `regress_out: [time.month, time]` removes the seasons and a trend. New rows lose the
    training fit. One pass; sparse data stays sparse for `standardize`, `pca` and `svd`.
    """

    name = "regress_out"
    role = Role.PREPARES
    invertible = True
    shorthand = "covariates"
    dimensions = {
        "coefficients": ("term", "feature"),
        "levels": ("term",),
        **dict.fromkeys(["intercept", "var", "r2"], ("feature",)),
        **dict.fromkeys(["kinds", "n_terms", "centers"], ("covariate",)),
    }

    covariates: Annotated[
        _Names, doc("Annotations of the rows, columns of a table, or parts of a date.")
    ] = ()
    categorical: Annotated[
        _Names, doc("Those among them whose numbers are only labels, as a batch's may be.")
    ] = ()

    @classmethod
    def check_rules(cls, parameters: Any) -> Any:
        if stray := sorted(set(parameters.categorical) - set(parameters.covariates)):
            raise mistake_at(("categorical",), f'List {listing(stray)} under "covariates" too.')
        return parameters

    def annotations_used(self) -> list[str]:
        return list(dict.fromkeys(self.checked().covariates))

    def honours_weights(self) -> bool:
        return True

    def plan(self, data: Dataset) -> StepPlan:
        require_rows(data, self.name)
        data, width = self._with_covariates(data), data.shape[1]
        terms = sum(len(covariate.levels) for covariate in self._covariates_of(data))
        coefficients = np.broadcast_to(data.float_dtype.type(0), (terms, width))
        passes, footprint, reading = _plan_sums(data, terms)
        return StepPlan(
            f"least squares on {counted(terms, 'term')}",
            passes,
            reading,
            Residuals(Design((), ()), coefficients, np.zeros(width)).of(data, np.zeros(width)),
            model_bytes=coefficients.nbytes + 3 * 8 * width,
            choices=footprint,
        )

    def _fit(self, data: Dataset, plan: StepPlan) -> Dataset:
        data, (rows, width) = self._with_covariates(data), data.shape
        covariates = self._covariates_of(data)
        self.kinds_ = np.array([one.kind for one in covariates], object)
        self.n_terms_ = np.array([len(one.levels) for one in covariates], int)
        self.centers_ = np.array([one.center for one in covariates], float)
        self.levels_ = np.array([level for one in covariates for level in one.levels], object)
        design = self._design(data)
        sums, products = design.products(data)
        means, basis = sums / data.total_weight, _orthonormal(sums, products, data.total_weight)
        if basis.shape[1] + 1 >= max(rows, data.total_weight):
            raise DataError(
                f"{data.name}: {listing(self.annotations_used())} would fit all {rows:,} rows "
                "exactly, and leave only zeros. Regress out fewer covariates, or fewer levels."
            )

        self.coefficients_ = np.empty((len(sums), width), data.float_dtype)
        explained, pieces = np.empty(width), ColumnPieces()
        for share in np.array_split(np.arange(width), plan.passes):
            for part in _sums(data.select_columns(share), design, means, plan):
                columns, along = share[part.columns], basis.T @ part.products
                along[:, ~part.moments.varies] = 0
                self.coefficients_[:, columns] = basis @ along
                explained[columns] = np.einsum("ij,ij->j", along, along)
                pieces.append((columns, part.moments))
        moments = join_columns(data, pieces)
        self.intercept_, self.var_ = moments.mean - means @ self.coefficients_, moments.variance
        self.r2_ = np.minimum(explained / np.where(moments.varies, moments.squares, 1), 1)

        residuals = self._residuals(data, design)
        if self.r2_.max() > 1 - _LITTLE_LEFT or not moments.varies.any():
            return residuals
        squares = np.where(moments.varies, moments.squares - explained, 0)
        left = Moments(moments.count, np.zeros(width), squares, magnitude=moments.magnitude)
        return replace(residuals, moments=left)

    def _transform(self, data: Dataset) -> Dataset:
        data = self._with_covariates(data)
        return self._residuals(data, self._design(data))

    def _residuals(self, data: Dataset, design: Design) -> Dataset:
        coefficients = self.coefficients_.astype(data.float_dtype, copy=False)
        if not (determined := self.r2_ > 1 - _LITTLE_LEFT).any():
            return Residuals(design, coefficients, self.r2_ * self.var_).of(data, self.intercept_)
        # A later `standardize` would give rounding errors the variance of any other column.
        sizes = np.abs(self.intercept_) + np.sqrt(self.var_ * len(self.levels_))
        noise = determined * sizes * max(_ROUNDINGS * roundoff(data.float_dtype), _SUMMING_ERROR)
        return Residuals(design, coefficients, noise=noise).of(data, self.intercept_)

    def inverse_transform(self, X: Any) -> Any:
        """Add the fit back. `X` is a Dataset, as `transform` gives for one, with its covariates."""
        data = self._aligned(as_dataset(X))
        if absent := [name for name in self.annotations_used() if name not in data.source_obs]:
            raise DataError(
                f"{data.name} has no {listing(absent)}, which undoing regress_out needs. Transform "
                "the Dataset that dimpipe.read gives, and pass what comes of that."
            )
        added = Residuals(self._design(data), -self.coefficients_.astype(data.float_dtype))
        return like(X, added.of(data, -self.intercept_))

    def _with_covariates(self, data: Dataset) -> Dataset:
        """The same rows, with the covariates among the annotations that are stored with them."""
        names = self.annotations_used()
        # A column of computed values is no longer the covariate that it is named after.
        given = (
            data if data.input_rows is None else replace(data, source_columns=np.empty(0, object))
        )
        found = row_annotations(given, names, self.name)
        added = Annotations({name: found[name] for name in names if name not in data.source_obs})
        obs = data.source_obs | added
        own = (name if name in obs.kinds else name.rpartition(".")[0] for name in names)
        return replace(data, source_obs=obs, own_obs=tuple(dict.fromkeys([*data.own_obs, *own])))

    def _covariates_of(self, data: Dataset) -> list[Covariate]:
        found, categorical = data.obs.opened(self.annotations_used()), self.checked().categorical
        return [Covariate.of(name, found[name], categorical=name in categorical) for name in found]

    def _fitted_covariates(self) -> list[Covariate]:
        levels = np.split(self.levels_, np.cumsum(self.n_terms_))
        return list(map(Covariate, self.annotations_used(), self.kinds_, levels, self.centers_))

    def _design(self, data: Dataset) -> Design:
        found = data.source_obs.opened(self.annotations_used())
        values = [one.encoded(data, found[one.name]) for one in self._fitted_covariates()]
        return Design(values, self.n_terms_.tolist())

    def inputs_used(self, outputs: Array) -> Array:
        return outputs

    def tables(self) -> dict[str, ModelTable]:
        terms = [
            f"{one.name}={level}" if one.kind == "category" else one.name
            for one in self._fitted_covariates()
            for level in one.levels
        ]
        table = super().tables()["features"]
        values = dict(zip(terms, self.coefficients_, strict=True))
        return {"features": replace(table, values=table.values | values)}

    def findings(self) -> list[str]:
        parts = [
            f"{counted(len(one.levels), 'mean')} by {one.name}"
            if one.kind == "category"
            else f"a line in {one.name}"
            for one in self._fitted_covariates()
        ]
        if not parts:
            return ["no covariates, so only each column's mean is removed"]
        share = self.r2_ @ self.var_ / (self.var_.sum() or 1)
        return [f"{share:.1%} of the variance removed: {', '.join(parts)}"]

    def notices(self) -> list[str]:
        if not (count := int(np.count_nonzero(self.r2_ > 1 - _LITTLE_LEFT))):
            return []
        return [f"the covariates leave next to nothing of {counted(count, 'column')}."]


def _orthonormal(sums: Array, products: Array, count: float) -> Array:
    """Combinations of the centred terms that are orthonormal over the rows, and span them all."""
    lengths = np.sqrt(np.where(products.diagonal() > 0, products.diagonal(), 1))
    centered = (products - np.outer(sums, sums / count)) / np.outer(lengths, lengths)
    squares, vectors = np.linalg.eigh(centered)
    kept = squares > _COLLINEAR
    return vectors[:, kept] / np.sqrt(squares[kept]) / lengths[:, None]


def _plan_sums(data: Dataset, terms: int) -> tuple[int, Footprint, Access]:
    """The fewest passes that fit in the budget, and how each will run."""
    width = data.shape[1]
    for passes in (count for count in _PASSES if count <= width):
        summary = 8 * (terms + 4) * -(-width // passes)
        footprint = Footprint(
            summary=summary,
            held=data.float_dtype.itemsize * terms * width + _SQUARES_TO_SOLVE * 8 * terms**2,
            finish=3 * summary,
            sums_in_float32=False,
        )
        try:
            return passes, footprint, cheapest_access(data, footprint)
        except BudgetError as error:
            refusal = error
    raise refusal


@dataclass(eq=False)
class _Sums:
    """The moments of some columns, and their products with the terms."""

    columns: Array | slice
    moments: Moments
    products: Array

    @classmethod
    def of(cls, design: Design, means: Array, block: Block) -> Self:
        terms = transposed(design.of_rows(block.source_rows), block.weights)
        values = (
            block.raw if block.sparse else replace(block, shift=None, scale=None).dense(FLOAT64)
        )
        moments = Moments.of_columns(values, block.workspace, block.weights)
        # Centred terms sum to zero over all the rows, so no shift of the values changes the total.
        products = as_dense(terms @ values) - np.outer(means, moments.count * moments.mean)
        if block.scale is not None:
            products /= block.scale
        return cls(block.columns, moments.rescaled(block.shift, block.scale), products)

    def __iadd__(self, other: Self) -> Self:
        self.moments += other.moments
        self.products += other.products
        return self


def _sums(data: Dataset, design: Design, means: Array, plan: StepPlan) -> list[_Sums]:
    run = partial(reduce_blocks, footprint=plan.choices, label="regression", axis=plan.access.axis)
    if plan.access.axis is Axis.ROWS:
        return [run(data, partial(_Sums.of, design, means))]
    return run(data, partial(_sums_as_list, design, means))


def _sums_as_list(design: Design, means: Array, block: Block) -> list[_Sums]:
    """Blocks of whole columns have no column in common, so their sums are listed, not added."""
    return [_Sums.of(design, means, block)]
