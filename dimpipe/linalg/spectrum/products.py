"""Passes that form an eigenproblem's matrix, or multiply by it, reading each block once."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, DType, Total
from dimpipe.arrays.moments import Moments, add_outer
from dimpipe.data.block import Block
from dimpipe.engine.passes import reduce_blocks
from dimpipe.linalg.spectrum.planning import SolverPlan, axes_footprint
from dimpipe.linalg.spectrum.problem import Eigenproblem
from dimpipe.stats.moments import ColumnPieces, check_range, join_columns
from dimpipe.storage.source import Axis


def multiply(
    problem: Eigenproblem, factor: Array | None, plan: SolverPlan, label: str
) -> tuple[Array, Moments]:
    """The problem's matrix times `factor`, and the columns' moments.

    With no factor, the Gram matrix itself. Moments that are not yet known are found in the same
    read: each block is centred on its own mean, and merging accounts for the differences.
    """
    data, axis, precision = problem.data, problem.axis, plan.precision
    factor = None if factor is None else factor.astype(precision)
    run = partial(reduce_blocks, footprint=plan.footprint, label=label, axis=axis)
    if data.moments is not None:
        operand = problem.operand()
        if axis is Axis.COLUMNS or factor is None or (scale := operand.view.scale) is None:
            return run(operand, partial(_product, axis, factor, precision)).value, data.moments
        # It is cheaper to scale the factor and the total once than those of every block.
        operand = replace(operand, view=replace(operand.view, scale=None), moments=None)
        factor = (factor / scale[:, None]).astype(precision)
        total = run(operand, partial(_product, axis, factor, precision))
        return total.value / scale[:, None], data.moments
    if axis is Axis.COLUMNS:
        sums = run(data, partial(_ColumnSums.of, problem.center, factor, precision))
        return sums.product.value, join_columns(data, sums.pieces)
    assert factor is not None
    found = run(data, partial(_RowSums.of, factor, factor.astype(FLOAT64)))
    moments, product = check_range(data, found.moments), found.product
    if not problem.center:
        add_outer(product, moments.count * moments.mean, moments.mean @ factor)
    return product, moments


def _product(axis: Axis, factor: Array | None, precision: DType, block: Block) -> Total:
    if factor is None:
        values = block.root_weighted(precision)
        return Total(values @ values.T)
    return Total(block.scatter_times(factor) if axis is Axis.ROWS else block.gram_times(factor)[1])


@dataclass(eq=False)
class _RowSums:
    """The moments of some rows, and their centred scatter matrix times `factor`."""

    moments: Moments
    product: Array
    factor: Array

    @classmethod
    def of(cls, factor: Array, factor64: Array, block: Block) -> Self:
        moments = block.column_moments()
        product = block.shifted(moments.mean).scatter_times(factor)
        return cls(moments, product.astype(FLOAT64, copy=False), factor64)

    def __iadd__(self, other: Self) -> Self:
        gap = self.moments.merge(other.moments)
        self.product += other.product
        add_outer(self.product, gap, gap @ self.factor)
        return self


@dataclass(eq=False)
class _ColumnSums:
    """Some columns' share of the product with the Gram matrix, and their moments."""

    product: Total
    pieces: ColumnPieces

    @classmethod
    def of(cls, center: bool, factor: Array | None, precision: DType, block: Block) -> Self:
        moments = block.column_moments()
        operand = block.shifted(moments.mean) if center else block
        return cls(_product(Axis.COLUMNS, factor, precision, operand), [(block.columns, moments)])

    def __iadd__(self, other: Self) -> Self:
        self.product += other.product
        self.pieces += other.pieces
        return self


def unscaled_axes(problem: Eigenproblem, left: Array, plan: SolverPlan) -> tuple[Array, Array]:
    """x.T @ U and x @ x.T @ U for the left singular vectors U, in one pass by columns."""
    # The error estimates of the direct solvers hold only if blocks are centred before multiplying.
    densifies = plan.solver != "randomized"
    found = reduce_blocks(
        problem.operand(),
        partial(_AxisPieces.of, left, densifies),
        axes_footprint(problem, left.shape[1], densifies=densifies),
        label="components",
        axis=Axis.COLUMNS,
    )
    axes = np.empty((problem.data.shape[1], left.shape[1]))
    while found.pieces:  # each piece is freed once it is copied
        columns, piece = found.pieces.pop()
        axes[columns] = piece
    return axes, found.product


@dataclass(eq=False)
class _AxisPieces:
    """The rows of x.T @ U that belong to some columns, and their share of x @ x.T @ U."""

    pieces: list[tuple[Array | slice, Array]]
    product: Array

    @classmethod
    def of(cls, left: Array, densifies: bool, block: Block) -> Self:
        piece, product = (block.filled() if densifies else block).gram_times(left)
        return cls([(block.columns, piece)], product.astype(FLOAT64))

    def __iadd__(self, other: Self) -> Self:
        self.pieces += other.pieces
        self.product += other.product
        return self

    def __deepcopy__(self, memo: object) -> Self:
        # A merge only adds to the list, so its arrays need no copies.
        return type(self)(list(self.pieces), self.product.copy())
