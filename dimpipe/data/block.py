"""What a pass hands to a method: some whole rows, or some whole columns, of a dataset."""

from dataclasses import dataclass, replace

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, DType, Matrix, Workspace, csr_view, subtract_row
from dimpipe.arrays.moments import Moments, add_outer
from dimpipe.arrays.weights import root_weighted
from dimpipe.data.annotations import Annotation


@dataclass(frozen=True, eq=False)
class Block:
    """Stands for `(raw - shift) / scale`, without forming it where a product will do.

    `raw` and whatever `dense` returns live in reused buffers: read them, never change or keep them.
    """

    raw: Matrix
    rows: slice
    """Which of the dataset's rows it holds."""
    columns: Array | slice
    """Which of the dataset's columns it holds."""
    source_rows: Array | range
    """Its rows' numbers in the source, which no row filter changes."""
    workspace: Workspace
    shift: Array | None = None
    scale: Array | None = None
    shifts_products: bool = False
    """See `View.shifts_products`."""
    weights: Array | None = None
    """Its rows' weights, as `Weighting` scales them. Moments use them; plain values do not."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.raw.shape[0], self.raw.shape[1]

    @property
    def sparse(self) -> bool:
        return not isinstance(self.raw, np.ndarray)

    def read(self, annotation: Annotation) -> Annotation:
        """Its rows' part of one of a dataset's `source_obs`, in memory."""
        rows = self.source_rows
        return annotation.select(slice(rows.start, rows.stop) if isinstance(rows, range) else rows)

    def dense(self, dtype: DType = FLOAT64, out: Array | None = None) -> Array:
        """The values as a dense array, shifted and scaled. They go to `out`, if it is given."""
        values, remainder = self._shifted(self.filled().raw, dtype, out)
        if remainder is None and self.scale is None:
            if out is None or out is values:
                return values
            out[...] = values
            return out
        if out is None:
            out = self.workspace.like("shifted", values, dtype)
        if remainder is not None:
            values = subtract_row(values, remainder.astype(dtype), out)
        if self.scale is not None:
            values = np.divide(values, self.scale.astype(dtype), out=out)
        return values

    def values(self, dtype: DType) -> Matrix:
        """As `dense`, but CSR if the block is sparse and has no shift."""
        if not self.sparse or self.shift is not None:
            return self.dense(dtype)
        raw = self.raw  # SciPy's `astype` would search it for duplicates
        values = csr_view(
            raw.data.astype(dtype), raw.indices.copy(), raw.indptr.copy(), self.shape[1]
        )
        if self.scale is not None:
            values.data /= self.scale[values.indices]
        return values

    def without_gaps(self, dtype: DType) -> tuple[Matrix, Matrix | None]:
        """`values` with zeros for NaN; and a mask of where those were, if there were any."""
        values = self.values(dtype)
        dense = isinstance(values, np.ndarray)
        if (
            self.raw.dtype.kind != "f"
            or not (gaps := np.isnan(values if dense else values.data)).any()
        ):
            return values, None
        if dense:
            return np.where(gaps, 0, values), gaps
        values.data[gaps] = 0
        return values, csr_view(gaps, values.indices, values.indptr, self.shape[1])

    def column_sums(self, cells: Matrix) -> Array:
        """Of numbers or a mask in the block's shape, with each row counted by its weight."""
        if self.weights is None and isinstance(cells, np.ndarray):
            return cells.sum(axis=0, dtype=FLOAT64)
        return (np.ones(self.shape[0]) if self.weights is None else self.weights) @ cells

    def times(self, factor: Array) -> Array:
        """`block @ factor`, in the precision of `factor`."""
        return self._times(*self._shifted(self.raw, factor.dtype), factor)

    def transposed_times(self, factor: Array) -> Array:
        """`block.T @ factor`, in the precision of `factor`."""
        return self._transposed_times(*self._shifted(self.raw, factor.dtype), factor)

    def root_weighted(self, dtype: DType = FLOAT64) -> Array:
        """x: the dense values, each row times the root of its weight if it has one."""
        values = self.dense(dtype)
        if self.weights is None:
            return values
        roots = np.sqrt(self.weights).astype(dtype)[:, None]
        return np.multiply(values, roots, out=self.workspace.like("shifted", values, dtype))

    def scatter_times(self, factor: Array) -> Array:
        """`x.T @ x @ factor`, shifting the block once for both products."""
        shifted = self._shifted(self.raw, factor.dtype)
        image = self._times(*shifted, factor)
        if self.weights is not None:
            image *= self.weights[:, None]
        return self._transposed_times(*shifted, image)

    def gram_times(self, factor: Array) -> tuple[Array, Array]:
        """`x.T @ factor`, and `x` times that."""
        shifted = self._shifted(self.raw, factor.dtype)
        if self.weights is not None:
            factor = root_weighted(factor.copy(), self.weights)
        image = self._transposed_times(*shifted, factor)
        return image, root_weighted(self._times(*shifted, image), self.weights)

    def column_moments(self) -> Moments:
        moments = Moments.of_columns(self.raw, self.workspace, self.weights)
        return moments.rescaled(self.shift, self.scale)

    def moments(self, precision: DType = FLOAT64) -> Moments:
        moments = Moments.of(self.raw, precision, self.workspace, self.weights)
        return moments.rescaled(self.shift, self.scale)

    def sparse_moments(self, strips: DType | None = None) -> Moments:
        moments = Moments.of_sparse(self.raw, self.workspace, self.weights, strips)
        return moments.rescaled(self.shift, self.scale)

    def shifted(self, by: Array) -> "Block":
        """This block with the vector `by` subtracted from each row."""
        by = by if self.scale is None else by * self.scale
        return replace(
            self, shift=by if self.shift is None else self.shift + by, shifts_products=False
        )

    def filled(self) -> "Block":
        """This block with its zeros written out, so that it is shifted before it is multiplied."""
        if not self.sparse:
            return self
        cells = self.workspace.array("filled", self.shape, self.raw.dtype)
        return replace(self, raw=self.raw.toarray(out=cells))

    def _shifted(
        self, raw: Matrix, dtype: DType, out: Array | None = None
    ) -> tuple[Matrix, Array | None]:
        """The values, shifted as far as possible, and the part of the shift that remains.

        All of it remains for sparse values. For float32, the digits that float32 cannot hold do.
        """
        untouched = self.shift is None or self.shifts_products
        if not isinstance(raw, np.ndarray) or (untouched and raw.dtype == dtype):
            return raw, self.shift
        if out is None:
            out = self.workspace.like("shifted", raw, dtype)
        if self.shift is None:
            out[...] = raw
            return out, None
        leading = self.shift.astype(np.result_type(raw.dtype, dtype))
        subtract_row(raw, leading, out)
        remainder = self.shift - leading
        return out, remainder if remainder.any() else None

    def _times(self, values: Matrix, remainder: Array | None, factor: Array) -> Array:
        if self.scale is not None:
            factor = factor / self.scale.astype(factor.dtype)[:, None]
        if self.sparse:
            from dimpipe.arrays import sparse

            product = sparse.times(values, factor)
        else:
            product = values @ factor
        if remainder is not None:
            subtract_row(product, remainder.astype(factor.dtype) @ factor, product)
        return product

    def _transposed_times(self, values: Matrix, remainder: Array | None, factor: Array) -> Array:
        if self.sparse:
            from dimpipe.arrays import sparse

            product = sparse.transposed_times(values, factor)
        else:
            product = values.T @ factor
        if remainder is not None:
            add_outer(product, -remainder, factor.sum(axis=0, dtype=FLOAT64))
        if self.scale is not None:
            product /= self.scale.astype(factor.dtype)[:, None]
        return product
