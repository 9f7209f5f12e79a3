"""Runs the planned solvers until one meets the tolerance, and turns its answer into axes."""

from dataclasses import dataclass, replace

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array
from dimpipe.arrays.moments import Moments
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import rechunked
from dimpipe.engine.persist import persist_source
from dimpipe.linalg.eigen import Eigenpairs, canonical_signs, thin_svd
from dimpipe.linalg.projection import project
from dimpipe.linalg.spectrum.direct import decompose, solve_covariance, solve_gram, solve_tsqr
from dimpipe.linalg.spectrum.krylov import solve_krylov
from dimpipe.linalg.spectrum.planning import Solver, SolverPlan
from dimpipe.linalg.spectrum.problem import TOLERANCE, Eigenproblem, Eigensolution
from dimpipe.linalg.spectrum.products import unscaled_axes
from dimpipe.stats.moments import column_moments
from dimpipe.storage.source import Axis

# The scores that come with the axes lose digits as the ratio of the first singular value to the
# last. Above this ratio they are left to be computed by projection.
_SCORES_CONDITION = 1e2

_SOLVERS = {
    "covariance": solve_covariance,
    "gram": solve_gram,
    "randomized": solve_krylov,
    "tsqr": solve_tsqr,
}


@dataclass(frozen=True, eq=False)
class Spectrum:
    """A truncated SVD of the data."""

    singular_values: Array
    axes: Array
    """The right singular vectors, as rows, with canonical signs."""
    variances: Array
    """The variance of the data along each axis."""
    moments: Moments
    solver: Solver
    error: float
    """The largest estimated relative error of a squared singular value."""
    scores: Array | None
    """The rows projected on the axes, if the solver found them on its way."""
    data: Dataset
    """The input, perhaps now cached."""
    scatter: Moments | None = None
    """The moments with their whole matrix, if that was found and the problem `keeps_scatter`."""


def leading_spectrum(problem: Eigenproblem, plans: list[SolverPlan]) -> Spectrum:
    """Solve the problem as `plan_solvers` planned it."""
    (problem, plan, solution), scatter = _best_solution(problem, plans)
    return replace(_spectrum(problem, solution, plan), scatter=scatter)


def spectrum_of_moments(problem: Eigenproblem) -> Spectrum:
    """Solve a centred problem from the scatter matrix that its dataset carries, with no pass."""
    moments = problem.data.moments
    assert problem.center and moments is not None
    solution = decompose(problem, moments.scatter, None, moments, moments.precision)
    return _spectrum(problem, solution, None)


def _spectrum(problem: Eigenproblem, solution: Eigensolution, plan: SolverPlan | None) -> Spectrum:
    pairs, moments = solution.pairs, solution.moments
    solver = "covariance" if plan is None else plan.solver
    if plan is None or problem.axis is Axis.ROWS:
        singular, axes, scores = np.sqrt(pairs.values), pairs.vectors, None
    else:
        left = pairs.vectors.astype(solution.precision)
        singular, axes, scores = _from_left_vectors(problem, left, plan)

    if problem.center:
        variances = singular**2 / (moments.count - 1)
    else:
        variances = problem.variances(pairs, moments)
        if _cancelled(problem, pairs, variances * (moments.count - 1), _tolerance(problem, solver)):
            variances = measured_variances(problem.data, moments, axes)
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
        solver,
        problem.worst_error(pairs),
        None if scores is None else (scores * signs)[:, kept],
        problem.data,
    )


def measured_variances(data: Dataset, moments: Moments, axes: Array) -> Array:
    """The variance along each column of `axes`, from a pass of its own."""
    return column_moments(project(data.rescaled(moments.mean), axes, dtype=FLOAT64)).variance


def _best_solution(
    problem: Eigenproblem, plans: list[SolverPlan]
) -> tuple[tuple[Eigenproblem, SolverPlan, Eigensolution], Moments | None]:
    """The first solution that meets its tolerance, or else the most accurate; and any scatter."""
    tried, scatter = [], None
    for plan in plans:
        data, axis = problem.data, plan.access.axis
        if not plan.access.scratch:  # if the data is loaded, the passes that follow gain too
            data = rechunked(data, plan.footprint, axis)
        if plan.solver == "randomized" and isinstance(problem.n_components, int):
            data = persist_source(data, plan.access)
        problem = replace(problem, data=data, axis=axis)
        solution = _SOLVERS[plan.solver](problem, plan)
        if solution is None:
            continue
        if problem.keeps_scatter and solution.moments.has_matrix:
            scatter = solution.moments
        solution = replace(solution, moments=solution.moments.diagonal())
        problem = problem.with_moments(solution.moments)
        tried.append((problem, plan, solution))
        if problem.worst_error(solution.pairs) <= _tolerance(problem, plan.solver):
            break
    return min(tried, key=lambda trial: problem.worst_error(trial[2].pairs)), scatter


def _tolerance(problem: Eigenproblem, solver: Solver) -> float:
    return TOLERANCE if solver == "randomized" else problem.direct_tolerance


def _cancelled(problem: Eigenproblem, pairs: Eigenpairs, squares: Array, tolerance: float) -> bool:
    """Whether too few digits are left in `squares`: uncentred eigenvalues less the mean's share."""
    significant = pairs.values > problem.floor(pairs)
    mostly_mean = squares < pairs.values / 2
    return bool((significant & mostly_mean & (pairs.errors > tolerance * squares)).any())


def _from_left_vectors(
    problem: Eigenproblem, left: Array, plan: SolverPlan
) -> tuple[Array, Array, Array | None]:
    """Singular values and axes from the SVD of x.T @ U, and scores from x @ x.T @ U."""
    unscaled, product = unscaled_axes(problem, left, plan)
    axes, singular, rotation = thin_svd(unscaled)
    # Weighted scores would have to be divided by the roots of the weights, however small.
    if singular[-1] * _SCORES_CONDITION <= singular[0] or problem.data.weights is not None:
        return singular, axes, None
    return singular, axes, product @ (rotation / singular)
