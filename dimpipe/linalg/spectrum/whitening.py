"""A spectrum for whitening, which must tell a small component from mere rounding error.

A component is compared with the columns that it is made of, and not with the largest component,
so that the units of the columns do not decide.
"""

from dataclasses import replace

import numpy as np
import scipy.linalg

from dimpipe.arrays.core import FLOAT64, Array, roundoff
from dimpipe.arrays.moments import Moments
from dimpipe.data.dataset import Dataset
from dimpipe.errors import BudgetError, DimpipeError
from dimpipe.linalg.eigen import NEGLIGIBLE, canonical_signs
from dimpipe.linalg.spectrum.direct import triangular_factor
from dimpipe.linalg.spectrum.planning import SolverPlan, plan_solvers
from dimpipe.linalg.spectrum.problem import Eigenproblem
from dimpipe.linalg.spectrum.products import unscaled_axes
from dimpipe.linalg.spectrum.solve import Spectrum, measured_variances
from dimpipe.stats.moments import check_spreads
from dimpipe.storage.source import Axis

# A spread within this many roundings of the stored values, or of float64 sums, is no signal.
_STORED_ROUNDINGS, _SUMMED_ROUNDINGS = 2, 64
# If the columns' variances are within this ratio, only collinearity makes a component negligible.
_LIKE_UNITS = 1e4


def plan_refinement(problem: Eigenproblem) -> SolverPlan | BudgetError:
    """The TSQR pass that `whiten` may need; or, if it does not fit, the error to raise then."""
    try:
        return plan_solvers(problem, "tsqr")[0]
    except BudgetError as refusal:
        remedy = 'Or put "standardize" first: only columns in very unlike units need this.'
        return BudgetError(f"{refusal} {remedy}", refusal.needed)


def whiten(
    problem: Eigenproblem, spectrum: Spectrum, refinement: SolverPlan | DimpipeError
) -> tuple[Spectrum, Array]:
    """The spectrum, refined if need be, and the factor that gives each component a variance of 1.

    The factor is 0 for a component that holds only rounding error.
    """
    moments = spectrum.moments
    spreads = moments.variance[moments.varies]
    noise = _rounding_variance(problem.data, moments)
    resolved = spectrum.variances > NEGLIGIBLE * spectrum.variances.max()
    if not resolved.all():
        check_spreads(problem.data, moments)
    some_lost = resolved.sum() < min(problem.max_rank, len(spreads), len(resolved))
    if some_lost and spreads.max() > _LIKE_UNITS * spreads.min():
        if isinstance(refinement, DimpipeError):
            raise refinement
        problem = replace(problem, data=spectrum.data, n_components=len(spectrum.axes))
        spectrum = replace(_graded_spectrum(problem, refinement, noise), scatter=spectrum.scatter)
        resolved = spectrum.variances > NEGLIGIBLE * spreads.min()
    noise_along_axes = np.einsum("ij,ij,j->i", spectrum.axes, spectrum.axes, noise)
    signal = resolved & (spectrum.variances > noise_along_axes)
    signal &= np.cumsum(signal) <= problem.max_rank
    return spectrum, 1 / np.sqrt(np.where(signal, spectrum.variances, np.inf))


def _rounding_variance(data: Dataset, moments: Moments) -> Array:
    """How much of each column's variance may be only rounding error."""
    view, stored_mean = data.view, moments.mean
    if view.shift is not None:
        stored_mean = stored_mean + view.shift / (1 if view.scale is None else view.scale)
    unit = max(
        _STORED_ROUNDINGS * roundoff(data.float_dtype), _SUMMED_ROUNDINGS * roundoff(FLOAT64)
    )
    return (NEGLIGIBLE + unit**2) * moments.variance + (unit * stored_mean) ** 2


def _graded_spectrum(problem: Eigenproblem, plan: SolverPlan, noise: Array) -> Spectrum:
    """The spectrum by TSQR, each value as accurate as its own columns allow, however small."""
    problem = replace(problem, axis=plan.access.axis)
    by_columns = problem.axis is Axis.COLUMNS
    factor, moments = triangular_factor(problem, plan, pivoting=by_columns)
    problem = problem.with_moments(moments)
    if not by_columns:
        factor = _exactly_collinear(factor, moments.count * noise)
    _, singular, axes = _jacobi_svd(factor)
    singular, axes = singular[: problem.max_components], axes[:, : problem.max_components].copy()
    if by_columns:
        axes, singular, _ = _jacobi_svd(unscaled_axes(problem, axes, plan)[0])
    variances = singular**2 / (moments.count - 1)
    if not problem.center:
        variances = measured_variances(problem.data, moments, axes)
    axes *= canonical_signs(axes.T)
    # A component's error is one rounding of the columns that it is made of.
    shares = variances / np.maximum(moments.variance @ axes**2, np.finfo(float).tiny)
    error = 2 * roundoff(FLOAT64) / np.sqrt(shares[shares > NEGLIGIBLE].min(initial=1))
    return Spectrum(singular, axes.T, variances, moments, "tsqr", float(error), None, problem.data)


def _jacobi_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """U, the singular values and V, with small values accurate however the matrix is scaled.

    It is LAPACK's preconditioned Jacobi method (Drmač and Veselić, 2008), which is slow.
    """
    if len(matrix) < matrix.shape[1]:
        return _jacobi_svd(matrix.T)[::-1]
    # Pivot on rows and columns, and neither drop nor perturb small values.
    values, left, right, work, _, _ = scipy.linalg.lapack.dgejsv(matrix, joba=2, jobr=0, jobp=0)
    return left, values * (work[0] / work[1]), right


def _exactly_collinear(factor: Array, noise: Array) -> Array:
    """A factor like this one, in which columns that are collinear but for rounding are exactly so.

    `noise` is the most that rounding adds to each column's sum of squares. Gram-Schmidt goes from
    the longest column down, so that a long one's rounding never passes for a short one's signal.
    """
    basis, cleaned = np.zeros((len(factor), len(factor))), np.zeros(factor.shape)
    kept: list[int] = []
    for column in np.argsort(-np.linalg.norm(factor, axis=0), kind="stable").tolist():
        rank, residual = len(kept), factor[:, column].copy()
        for _ in range(2):  # the second round removes the rounding error of the first
            along = basis[:rank] @ residual
            residual -= along @ basis[:rank]
            cleaned[:rank, column] += along
        weights = scipy.linalg.solve_triangular(cleaned[:rank, kept], cleaned[:rank, column])
        squares = residual @ residual
        if rank < len(factor) and squares > noise[column] + weights**2 @ noise[kept]:
            cleaned[rank, column] = np.sqrt(squares)
            basis[rank] = residual / np.sqrt(squares)
            kept.append(column)
    return cleaned
