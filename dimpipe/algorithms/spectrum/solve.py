"""Runs solvers until one meets the tolerance, and turns its answer into axes in column space."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from dimpipe.algorithms.moments import column_moments
from dimpipe.algorithms.projection import project
from dimpipe.algorithms.spectrum.choice import Attempt, Solver, attempts
from dimpipe.algorithms.spectrum.direct import solve_squared, solve_tsqr
from dimpipe.algorithms.spectrum.krylov import first_width, krylov_footprint, solve_krylov
from dimpipe.algorithms.spectrum.problem import TOLERANCE, Problem, Solution
from dimpipe.core.block import Block
from dimpipe.core.budget import Footprint
from dimpipe.core.dataset import Dataset
from dimpipe.core.layout import cached, pooled
from dimpipe.core.passes import reduce_blocks
from dimpipe.core.session import reserving
from dimpipe.numerics.arrays import FLOAT64, Array
from dimpipe.numerics.eigen import Eigenpairs, canonical_signs, thin_svd
from dimpipe.numerics.moments import Moments
from dimpipe.store.source import Axis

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
        singular, axes, scores = _from_row_space(problem, solution, attempt.solver)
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


def _best_solution(problem: Problem, solver: Solver) -> tuple[Problem, Attempt, Solution]:
    tried = []
    for attempt in attempts(problem, solver):
        problem = replace(problem, axis=attempt.access.axis)
        if not attempt.access.scratch:  # kept for the passes that follow, too
            problem = replace(problem, data=pooled(problem.data, problem.axis))
        if attempt.solver == "randomized" and isinstance(problem.n_components, int):
            footprint = krylov_footprint(problem, first_width(problem))
            problem = replace(problem, data=cached(problem.data, footprint, problem.axis))
        solution = _solve(problem, attempt)
        if solution is None:
            continue
        solution = replace(solution, moments=replace(solution.moments, scatter=None))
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


def _from_row_space(
    problem: Problem, solution: Solution, solver: Solver
) -> tuple[Array, Array, Array | None]:
    """Singular values, axes and scores from the left singular vectors U, in one pass.

    The SVD of x.T @ U gives the first two; x @ x.T @ U, from the same read, gives the third.
    """
    # The error estimates of the direct solvers hold only if blocks are shifted first.
    left, fills = solution.pairs.vectors, solver != "randomized"
    (rows, width), count = problem.data.shape, left.shape[1]
    images = 8 * width * count
    footprint = Footprint(
        line=8 * count, summary=8 * rows * count, held=images, finish=3 * images, densifies=fills
    )
    summarize = partial(_Images.of, left.astype(solution.precision), fills)
    with reserving(left.nbytes):
        found = reduce_blocks(
            problem.operand(), summarize, footprint, label="components", axis=Axis.COLUMNS
        )
    image = np.empty((width, count))
    while found.pieces:
        columns, piece = found.pieces.pop()
        image[columns] = piece
    axes, singular, rotation = thin_svd(image)
    if singular[-1] * _SCORES_SPREAD <= singular[0]:
        return singular, axes, None
    return singular, axes, found.product @ (rotation / singular)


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
