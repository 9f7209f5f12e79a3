"""Passes that form a problem's matrix, or multiply by it, reading each block once."""

from dataclasses import dataclass
from functools import partial
from typing import Self

from dimpipe.arrays.core import FLOAT64, Array, DType, Total
from dimpipe.arrays.moments import Moments, add_outer
from dimpipe.data.block import Block
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.linalg.spectrum.problem import Problem
from dimpipe.stats.moments import ColumnPieces, check_range, join_columns
from dimpipe.storage.source import Axis


def multiply(
    problem: Problem, factor: Array | None, precision: DType, footprint: Footprint, label: str
) -> tuple[Array, Moments]:
    """The problem's matrix times `factor`, and the columns' moments.

    With no factor, the Gram matrix itself. Moments that are not yet known are found in the same
    read: each block is centred on its own mean, and merging accounts for the differences.
    """
    data, axis = problem.data, problem.axis
    factor = None if factor is None else factor.astype(precision)
    run = partial(reduce_blocks, footprint=footprint, label=label, axis=axis)
    if data.moments is not None:
        return run(
            problem.operand(), partial(_product, axis, factor, precision)
        ).value, data.moments
    if axis is Axis.COLUMNS:
        sums = run(data, partial(_ColumnSums.of, problem.centre, factor, precision))
        return sums.product.value, join_columns(data, sums.pieces)
    assert factor is not None
    found = run(data, partial(_RowSums.of, factor, factor.astype(FLOAT64)))
    moments, product = check_range(data, found.moments), found.product
    if not problem.centre:
        add_outer(product, moments.count * moments.mean, moments.mean @ factor)
    return product, moments


def _product(axis: Axis, factor: Array | None, precision: DType, block: Block) -> Total:
    if factor is None:
        values = block.dense(precision)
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
    product: Total
    pieces: ColumnPieces

    @classmethod
    def of(cls, centre: bool, factor: Array | None, precision: DType, block: Block) -> Self:
        moments = block.column_moments()
        operand = block.shifted(moments.mean) if centre else block
        return cls(_product(Axis.COLUMNS, factor, precision, operand), [(block.columns, moments)])

    def __iadd__(self, other: Self) -> Self:
        self.product += other.product
        self.pieces += other.pieces
        return self
