"""Solvers that reduce the data to one square matrix in a single pass: covariance, Gram, TSQR."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import scipy.linalg

from dimpipe.arrays.core import FLOAT64, Array, DType, roundoff
from dimpipe.arrays.moments import Moments
from dimpipe.arrays.ranges import squares_suit_float32
from dimpipe.data.block import Block
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.linalg.eigen import (
    Eigenpairs,
    eigenpairs_of_factor,
    graded_eigenpairs,
    leading_eigenpairs,
)
from dimpipe.linalg.spectrum.problem import Problem, Solution, lines
from dimpipe.linalg.spectrum.products import multiply
from dimpipe.stats.moments import column_moments, scatter_footprint, scatter_moments
from dimpipe.storage.source import Axis

# The matrix, and LAPACK's copies and workspace for a full SVD of it.
_SQUARES_TO_FINISH = 9
# BLAS sums a few hundred products in a row. With repeated values their roundings share a sign.
_BIASED_ROUNDINGS = 64


def squared_footprint(problem: Problem, precision: DType) -> Footprint:
    squared = scatter_footprint(problem.data, precision)
    if problem.axis is Axis.COLUMNS:
        squared = Footprint(cell=precision.itemsize, summary=8 * problem.size**2, densifies=True)
    return replace(squared, finish=_SQUARES_TO_FINISH * squared.summary)


def solve_squared(problem: Problem, precision: DType) -> Solution | None:
    """Eigenpairs of the scatter matrix (by rows) or of the Gram matrix (by columns).

    None if the values are out of this precision's range.
    """
    mean_row = None
    if problem.axis is Axis.ROWS:
        moments = scatter_moments(problem.data, precision)
        matrix, precision = moments.scatter, moments.precision
        if not problem.centre:
            mean_row = np.sqrt(moments.count) * moments.mean
    else:
        footprint = squared_footprint(problem, precision)
        matrix, moments = multiply(problem, None, precision, footprint, "Gram matrix")
        if out_of_range(problem, moments, precision):
            return None

    problem = problem.knowing(moments)
    whole = matrix if mean_row is None else matrix + np.outer(mean_row, mean_row)
    pairs = _answer(problem, leading_eigenpairs(whole, problem.most), moments)
    del whole
    if problem.worst_error(pairs) > problem.direct_tolerance / 2:
        pairs = _answer(problem, graded_eigenpairs(matrix, mean_row), moments)
    return Solution(pairs.with_errors(_rounding(matrix, pairs, precision)), moments, precision)


def out_of_range(problem: Problem, moments: Moments, precision: DType) -> bool:
    """Whether products in this precision may have overflowed or underflowed."""
    squares = moments.squares + (0 if problem.centre else moments.count * moments.mean**2)
    return precision != FLOAT64 and not squares_suit_float32(squares)


def _answer(problem: Problem, pairs: Eigenpairs, moments: Moments) -> Eigenpairs:
    return pairs.leading(problem.count(pairs, moments))


def _rounding(matrix: Array, pairs: Eigenpairs, precision: DType) -> Array:
    """How far rounding in the matrix can move each eigenvalue.

    Entry (i, j) is off by a few roundings of sqrt(m_ii m_jj). Scaled by those, the errors form a
    random matrix whose norm grows as the root of its size.
    """
    norm = roundoff(precision) * (_BIASED_ROUNDINGS + 4 * np.sqrt(len(matrix)))
    return norm * (matrix.diagonal() @ pairs.vectors**2)


def tsqr_footprint(size: int) -> Footprint:
    # NumPy's QR copies its input twice; a merge stacks two triangles.
    square = 8 * size**2
    return Footprint(
        cell=24,
        summary=square,
        thread=5 * square,
        finish=_SQUARES_TO_FINISH * square,
        densifies=True,
    )


def solve_tsqr(problem: Problem) -> Solution:
    """The SVD of R, where x = QR; the condition number is never squared.

    R of stacked blocks is R of their stacked Rs (Demmel, Grigori, Hoemmen and Langou, 2012).
    """
    factor, known = triangular_factor(problem)
    return Solution(_answer(problem, eigenpairs_of_factor(factor), known), known, FLOAT64)


def triangular_factor(problem: Problem, *, pivoting: bool = False) -> tuple[Array, Moments]:
    """R, and the moments. With `pivoting`, small lines keep their digits beside large ones."""
    known = problem.data.moments
    if known is None or known.precision != FLOAT64:
        known = column_moments(replace(problem.data, moments=None))
    data, axis = problem.knowing(known.diagonal()).operand(), problem.axis
    summarize, footprint = partial(_Triangle.of, axis, pivoting), tsqr_footprint(problem.size)
    triangle = reduce_blocks(data, summarize, footprint, label="TSQR", axis=axis)
    return triangle.factor, known


@dataclass(eq=False)
class _Triangle:
    factor: Array
    pivoting: bool

    @classmethod
    def of(cls, axis: Axis, pivoting: bool, block: Block) -> Self:
        return cls(_triangle(lines(block, axis, FLOAT64), pivoting), pivoting)

    def __iadd__(self, other: Self) -> Self:
        self.factor = _triangle(np.vstack([self.factor, other.factor]), self.pivoting)
        return self


def _triangle(tall: Array, pivoting: bool) -> Array:
    if not pivoting:
        return np.asarray(np.linalg.qr(tall, mode="r"))
    # Long rows first, and pivoted columns (Cox and Higham, 1998).
    ordered = tall[np.argsort(-np.einsum("ij,ij->i", tall, tall), kind="stable")]
    _, factor, pivots = scipy.linalg.qr(ordered, mode="raw", pivoting=True, check_finite=False)
    return factor[:, np.argsort(pivots)]
