"""Rows less the fitted values of a linear model: `x - design @ coefficients`.

These are a row map with dense blocks, which any step can read. A method that needs only a block's
products and moments asks for them `as_sparse`. Sparse rows then stay so, and the fitted values are
taken out of each product, as a shift is.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, Matrix, Workspace
from dimpipe.arrays.moments import Moments
from dimpipe.arrays.points import as_dense
from dimpipe.data.block import Block
from dimpipe.data.covariates import Design, transposed
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import RowMap, View

# The fitted values of this many cells stay in the processor's cache.
_SLAB_CELLS = 2**17
# With more terms than this, picking rows of the coefficients is quicker than BLAS on all of them.
_FEW_TERMS = 24


@dataclass(frozen=True, eq=False)
class Residuals:
    """The function of the row map. Its input has been shifted by the intercept."""

    design: Design
    coefficients: Array
    """Terms x columns, in the type of the rows that come out."""
    squares: Array | None = None
    """The mean square of each column's fitted values. Without it, the rows are never sparse."""
    noise: Array | None = None
    """For each column, a size up to which a residual is only rounding error, and becomes zero."""

    def of(self, data: Dataset, intercept: Array) -> Dataset:
        (_, width), dtype = self.coefficients.shape, self.coefficients.dtype
        held = self.coefficients.nbytes + self.design.nbytes
        row_bytes = 8 * width * data.sparse
        row_map = RowMap(self, width, dtype, None, row_bytes, held, by_column=True)
        return replace(data, moments=None).rescaled(intercept).mapped(row_map, data.columns)

    def __call__(self, block: Block) -> Array:
        values = block.dense(self.coefficients.dtype)  # shifted, and so a copy
        terms = self.design.of_rows(block.source_rows)
        _subtract(values, terms, self.coefficients[:, block.columns], block.workspace)
        if self.noise is not None:
            values[np.abs(values) <= self.noise[block.columns]] = 0
        return values


def _subtract(values: Array, terms: Matrix, coefficients: Array, workspace: Workspace) -> None:
    """`values -= terms @ coefficients`, a slab at a time."""
    terms, used = terms.astype(values.dtype), np.unique(terms.indices)
    if few := len(used) <= _FEW_TERMS:
        terms, coefficients = terms[:, used].toarray(), coefficients[used]
    # NumPy's `matmul` does not use BLAS for a single term.
    product = np.multiply if len(used) == 1 else np.matmul
    height = max(_SLAB_CELLS // values.shape[1], 2)
    for top in range(0, len(values), height):
        part, own = values[top : top + height], terms[top : top + height]
        if few:
            part -= product(own, coefficients, out=workspace.like("fitted", part, part.dtype))
        else:
            part -= own @ coefficients


def as_sparse(data: Dataset) -> Dataset:
    """The same values; as sparse blocks, if they are the residuals of sparse rows.

    The result may be shifted and scaled, but its columns may not be chosen, and the `raw` of its
    blocks lacks the fitted values.
    """
    model = data.stages[-1].row_map.function if data.stages else None
    if not isinstance(model, Residuals) or model.squares is None:
        return data
    rows = Dataset(data.source, stages=data.stages[:-1], view=data.stages[-1].view)
    scale, chosen = 1 if rows.view.scale is None else rows.view.scale, data.view.columns
    if not rows.sparse:
        return data
    coefficients, squares = model.coefficients * scale, model.squares * scale**2
    if chosen is not None:
        rows = rows.select_columns(chosen)
        coefficients, squares = coefficients[:, chosen], squares[chosen]
    rows = rows.rescaled(data.view.shift, data.view.scale)
    model = Residuals(model.design, coefficients.astype(rows.float_dtype), squares)
    return replace(data, stages=rows.stages, view=_ResidualView(**vars(rows.view), model=model))


@dataclass(frozen=True, eq=False)
class _ResidualView(View):
    """Subtracts fitted values, in the units of the stored ones, along with the shift."""

    model: Residuals = field(kw_only=True)

    def block(self, *place: Any, **options: Any) -> Block:
        block = super().block(*place, **options)
        terms = self.model.design.of_rows(block.source_rows)
        coefficients = self.model.coefficients[:, block.columns]
        return _ResidualBlock(**vars(block), terms=terms, coefficients=coefficients)

    def squared_shift(self) -> float:
        scale = 1 if self.scale is None else self.scale
        return super().squared_shift() + float(np.sum(self.model.squares / scale**2))  # type: ignore[operator]


@dataclass(frozen=True, eq=False, kw_only=True)
class _ResidualBlock(Block):
    """Stands for `(raw - terms @ coefficients - shift) / scale`."""

    terms: Matrix
    coefficients: Array

    def filled(self) -> Block:
        own = {name: getattr(self, name) for name in Block.__dataclass_fields__}
        block = Block(**own | {"raw": self.raw.astype(self.coefficients.dtype)}).filled()
        _subtract(block.raw, self.terms, self.coefficients, self.workspace)
        return block

    def moments(self, precision: Any = FLOAT64) -> Moments:
        return self.filled().moments(precision)

    def column_moments(self) -> Moments:
        return self._of_residuals(Moments.of_columns(self.raw, self.workspace, self.weights))

    def sparse_moments(self, strips: Any = None) -> Moments:
        strips = None if strips is None else FLOAT64  # the fitted values may cancel most of it
        return self._of_residuals(Moments.of_sparse(self.raw, self.workspace, self.weights, strips))

    def _of_residuals(self, raw: Moments) -> Moments:
        """With x and d centred, (x - dc)'(x - dc) = x'x - c'h - h'c, where h = d'(x - dc / 2)."""
        weighted, coefficients = transposed(self.terms, self.weights), self.coefficients
        sums = weighted.sum(axis=1)
        fitted_mean = sums @ coefficients / raw.count
        half = as_dense(weighted @ self.raw) - (weighted @ self.terms) @ coefficients / 2
        half -= np.outer(sums, raw.mean - fitted_mean / 2)
        if raw.has_matrix:
            raw.scatter -= np.vstack([coefficients, half]).T @ np.vstack([half, coefficients])
        else:
            raw.scatter -= 2 * np.einsum("ij,ij->j", coefficients, half)
        return replace(raw, offset=raw.offset - fitted_mean).rescaled(self.shift, self.scale)

    def _times(self, values: Matrix, remainder: Array | None, factor: Array) -> Array:
        product = super()._times(values, remainder, factor)
        if self.scale is not None:
            factor = factor / self.scale.astype(factor.dtype)[:, None]
        product -= self.terms @ (self.coefficients.astype(factor.dtype, copy=False) @ factor)
        return product

    def _transposed_times(self, values: Matrix, remainder: Array | None, factor: Array) -> Array:
        product = super()._transposed_times(values, remainder, factor)
        scaled = self.coefficients if self.scale is None else self.coefficients / self.scale
        product -= scaled.T.astype(factor.dtype) @ (self.terms.T @ factor).astype(factor.dtype)
        return product
