"""Solvers that reduce the data to one square matrix in a single pass: covariance, Gram, TSQR."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import scipy.linalg

from dimpipe.arrays.core import FLOAT64, Array, DType, roundoff
from dimpipe.arrays.moments import Moments
from dimpipe.data.block import Block
from dimpipe.engine.passes import reduce_blocks
from dimpipe.linalg.eigen import (
    Eigenpairs,
    eigenpairs_of_factor,
    graded_eigenpairs,
    leading_eigenpairs,
)
from dimpipe.linalg.spectrum.planning import SolverPlan
from dimpipe.linalg.spectrum.problem import Eigenproblem, Eigensolution
from dimpipe.linalg.spectrum.products import multiply
from dimpipe.stats.moments import column_moments, scatter_moments
from dimpipe.storage.source import Axis

# BLAS sums a few hundred products in a row. With repeated values their roundings share a sign.
_BIASED_ROUNDINGS = 64


def solve_covariance(problem: Eigenproblem, plan: SolverPlan) -> Eigensolution:
    """Eigenpairs of the scatter matrix. Without centring, the mean counts as one more row."""
    moments = scatter_moments(problem.data, plan.precision)
    mean_row = None if problem.center else np.sqrt(moments.count) * moments.mean
    return decompose(problem, moments.scatter, mean_row, moments, moments.precision)


def solve_gram(problem: Eigenproblem, plan: SolverPlan) -> Eigensolution | None:
    """Eigenpairs of the Gram matrix; None if the plan's precision cannot hold the products."""
    gram, moments = multiply(problem, None, plan, "Gram matrix")
    if problem.out_of_range(moments, plan.precision):
        return None
    return decompose(problem, gram, None, moments, plan.precision)


def decompose(
    problem: Eigenproblem, matrix: Array, row: Array | None, moments: Moments, precision: DType
) -> Eigensolution:
    """The eigenpairs of `matrix + outer(row, row)`, refined if the small ones need it."""
    problem = problem.with_moments(moments)
    whole = matrix if row is None else matrix + np.outer(row, row)
    pairs = problem.needed_pairs(leading_eigenpairs(whole, problem.max_components), moments)
    del whole
    if problem.worst_error(pairs) > problem.direct_tolerance / 2:
        pairs = problem.needed_pairs(graded_eigenpairs(matrix, row), moments)
    return Eigensolution(pairs.with_errors(_rounding(matrix, pairs, precision)), moments, precision)


def _rounding(matrix: Array, pairs: Eigenpairs, precision: DType) -> Array:
    """How far rounding in the matrix can move each eigenvalue.

    Entry (i, j) is off by a few roundings of sqrt(m_ii m_jj). Scaled by those, the errors form a
    random matrix whose norm grows as the root of its size.
    """
    norm = roundoff(precision) * (_BIASED_ROUNDINGS + 4 * np.sqrt(len(matrix)))
    return norm * (matrix.diagonal() @ pairs.vectors**2)


def solve_tsqr(problem: Eigenproblem, plan: SolverPlan) -> Eigensolution:
    """Eigenpairs from the SVD of R, where x = QR, so that the condition number is never squared.

    The R of stacked blocks is the R of their stacked Rs (Demmel et al., 2012).
    """
    factor, moments = triangular_factor(problem, plan)
    pairs = problem.needed_pairs(eigenpairs_of_factor(factor), moments)
    return Eigensolution(pairs, moments, FLOAT64)


def triangular_factor(
    problem: Eigenproblem, plan: SolverPlan, *, pivoting: bool = False
) -> tuple[Array, Moments]:
    """R of the QR factorization of x (of x.T, by columns), and the moments of the columns.

    With `pivoting`, short rows of the factorized matrix keep their digits beside long ones.
    """
    moments = problem.data.moments
    if moments is None or moments.precision != FLOAT64:
        moments = column_moments(replace(problem.data, moments=None))
    data = problem.with_moments(moments.diagonal()).operand()
    summarize = partial(_Triangle.of, problem.axis, pivoting)
    triangle = reduce_blocks(data, summarize, plan.footprint, label="TSQR", axis=problem.axis)
    return triangle.factor, moments


@dataclass(eq=False)
class _Triangle:
    """The R factor of some blocks."""

    factor: Array
    pivoting: bool

    @classmethod
    def of(cls, axis: Axis, pivoting: bool, block: Block) -> Self:
        values = block.root_weighted()
        return cls(_r_factor(values if axis is Axis.ROWS else values.T, pivoting), pivoting)

    def __iadd__(self, other: Self) -> Self:
        self.factor = _r_factor(np.vstack([self.factor, other.factor]), self.pivoting)
        return self


def _r_factor(tall: Array, pivoting: bool) -> Array:
    if not pivoting:
        return np.asarray(np.linalg.qr(tall, mode="r"))
    # Sort the rows from the longest, and pivot the columns (Cox and Higham, 1998).
    ordered = tall[np.argsort(-np.einsum("ij,ij->i", tall, tall), kind="stable")]
    _, factor, pivots = scipy.linalg.qr(ordered, mode="raw", pivoting=True, check_finite=False)
    return factor[:, np.argsort(pivots)]
