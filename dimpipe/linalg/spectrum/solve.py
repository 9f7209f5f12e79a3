"""Runs solvers until one meets the tolerance, and turns its answer into axes in column space."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, roundoff
from dimpipe.arrays.moments import Moments
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import rechunked_in_memory
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.persist import persist_source
from dimpipe.engine.session import reserving
from dimpipe.linalg.eigen import (
    NEGLIGIBLE,
    Eigenpairs,
    canonical_signs,
    graded_svd,
    thin_svd,
    without_rounding,
)
from dimpipe.linalg.projection import project
from dimpipe.linalg.spectrum.direct import solve_squared, solve_tsqr, triangular_factor
from dimpipe.linalg.spectrum.krylov import solve_krylov
from dimpipe.linalg.spectrum.planning import Attempt, Solver, attempts
from dimpipe.linalg.spectrum.problem import TOLERANCE, Problem, Solution
from dimpipe.stats.moments import column_moments
from dimpipe.storage.source import Axis

# Scores found along with the axes are good to a rounding of the first, times this spread.
_SCORES_SPREAD = 1e2


@dataclass(frozen=True, eq=False)
class Spectrum:
    singular_values: Array
    axes: Array
    """One unit vector to a row, with canonical signs."""
    variances: Array
    """Of the rows, along each axis."""
    moments: Moments
    solver: Solver
    error: float
    """The largest estimated relative error of a squared singular value."""
    scores: Array | None
    """The rows on the axes, if the solver came by them."""
    data: Dataset
    """The input, perhaps now quicker to read."""


def leading_spectrum(problem: Problem, solver: Solver) -> Spectrum:
    problem, attempt, solution = _best_solution(problem, solver)
    pairs, moments = solution.pairs, solution.moments
    variances = problem.variances(pairs, moments)
    if problem.axis is Axis.ROWS:
        singular, axes, scores = np.sqrt(pairs.values), pairs.vectors, None
    else:
        left = pairs.vectors.astype(solution.precision)
        singular, axes, scores = _from_row_space(*_images(problem, left, attempt.solver))
    if problem.centre:
        variances = singular**2 / (moments.count - 1)
    elif _cancelled(problem, pairs, variances * (moments.count - 1), _tolerance(problem, attempt)):
        centred = problem.data.rescaled(moments.mean)
        variances = column_moments(project(centred, axes, dtype=FLOAT64)).variance
    kept = slice(None)
    if isinstance(problem.n_components, float):
        kept = slice(problem.count_reaching(variances, moments))
    signs = canonical_signs(axes.T)
    axes *= signs
    return Spectrum(
        singular[kept],
        axes.T[kept],
        variances[kept],
        moments,
        attempt.solver,
        problem.worst_error(pairs),
        None if scores is None else (scores * signs)[:, kept],
        problem.data,
    )


def graded_spectrum(problem: Problem, noise: Array) -> Spectrum:
    """By TSQR, with each value as accurate as its own columns allow, however large the others.

    `noise` is the variance that rounding may have added to each column.
    """
    [attempt] = attempts(problem, "tsqr")
    problem = replace(problem, axis=attempt.access.axis)
    by_columns = problem.axis is Axis.COLUMNS
    factor, moments = triangular_factor(problem, pivoting=by_columns)
    problem = problem.knowing(moments)
    if not by_columns:
        factor = without_rounding(factor, moments.count * noise)
    _, singular, axes = graded_svd(factor)
    singular, axes = singular[: problem.most], axes[:, : problem.most].copy()
    if by_columns:
        axes, singular, _ = graded_svd(_images(problem, axes, "tsqr")[0])
    variances = singular**2 / (moments.count - 1)
    if not problem.centre:
        centred = problem.data.rescaled(moments.mean)
        variances = column_moments(project(centred, axes, dtype=FLOAT64)).variance
    axes *= canonical_signs(axes.T)
    # A component is good to a rounding of the columns that it is made of.
    shares = variances / np.maximum(moments.variance @ axes**2, np.finfo(float).tiny)
    error = 2 * roundoff(FLOAT64) / np.sqrt(shares[shares > NEGLIGIBLE].min(initial=1))
    return Spectrum(singular, axes.T, variances, moments, "tsqr", float(error), None, problem.data)


def _best_solution(problem: Problem, solver: Solver) -> tuple[Problem, Attempt, Solution]:
    tried = []
    for attempt in attempts(problem, solver):
        problem = replace(problem, axis=attempt.access.axis)
        if not attempt.access.scratch:  # kept for the passes that follow, too
            problem = replace(problem, data=rechunked_in_memory(problem.data, problem.axis))
        if attempt.solver == "randomized" and isinstance(problem.n_components, int):
            problem = replace(problem, data=persist_source(problem.data, attempt.access))
        solution = _solve(problem, attempt)
        if solution is None:
            continue
        solution = replace(solution, moments=solution.moments.diagonal())
        problem = problem.knowing(solution.moments)
        tried.append((problem, attempt, solution))
        if problem.worst_error(solution.pairs) <= _tolerance(problem, attempt):
            break
    return min(tried, key=lambda trial: problem.worst_error(trial[2].pairs))


def _cancelled(problem: Problem, pairs: Eigenpairs, squares: Array, tolerance: float) -> bool:
    """Whether taking the mean's share from an uncentred eigenvalue left too few digits."""
    real = pairs.values > problem.floor(pairs)
    return bool((real & (pairs.errors > tolerance * squares) & (squares < pairs.values / 2)).any())


def _tolerance(problem: Problem, attempt: Attempt) -> float:
    return TOLERANCE if attempt.solver == "randomized" else problem.direct_tolerance


def _solve(problem: Problem, attempt: Attempt) -> Solution | None:
    if attempt.solver == "tsqr":
        return solve_tsqr(problem)
    if attempt.solver == "randomized":
        return solve_krylov(problem, attempt.precision)
    return solve_squared(problem, attempt.precision)


def _from_row_space(image: Array, product: Array) -> tuple[Array, Array, Array | None]:
    """Singular values and axes from the SVD of x.T @ U, and scores from x @ x.T @ U."""
    axes, singular, rotation = thin_svd(image)
    if singular[-1] * _SCORES_SPREAD <= singular[0]:
        return singular, axes, None
    return singular, axes, product @ (rotation / singular)


def _images(problem: Problem, left: Array, solver: Solver) -> tuple[Array, Array]:
    """x.T @ U and x @ x.T @ U for the left singular vectors U, in one pass."""
    # The error estimates of the direct solvers hold only if blocks are shifted first.
    fills = solver != "randomized"
    (rows, width), count = problem.data.shape, left.shape[1]
    images = 8 * width * count
    footprint = Footprint(
        line=8 * count, summary=8 * rows * count, held=images, finish=3 * images, densifies=fills
    )
    summarize = partial(_Images.of, left, fills)
    with reserving(8 * left.size):
        found = reduce_blocks(
            problem.operand(), summarize, footprint, label="components", axis=Axis.COLUMNS
        )
    image = np.empty((width, count))
    while found.pieces:
        columns, piece = found.pieces.pop()
        image[columns] = piece
    return image, found.product


@dataclass(eq=False)
class _Images:
    pieces: list[tuple[Array | slice, Array]]
    product: Array

    @classmethod
    def of(cls, left: Array, fills: bool, block: Block) -> Self:
        image, product = (block.filled() if fills else block).gram_times(left)
        return cls([(block.columns, image)], product.astype(FLOAT64))

    def __iadd__(self, other: Self) -> Self:
        self.pieces += other.pieces
        self.product += other.product
        return self

    def __deepcopy__(self, memo: object) -> Self:
        # A merge only adds to the list, so its arrays need no copies.
        return type(self)(list(self.pieces), self.product.copy())
