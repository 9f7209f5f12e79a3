"""Which components hold more than rounding, whatever the units of the columns.

A component is compared with the columns that it is made of, and not with the largest component.
"""

from dataclasses import replace

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, roundoff
from dimpipe.arrays.moments import Moments
from dimpipe.errors import BudgetError
from dimpipe.linalg.eigen import NEGLIGIBLE
from dimpipe.linalg.spectrum.planning import Solver
from dimpipe.linalg.spectrum.problem import Problem
from dimpipe.linalg.spectrum.solve import Spectrum, graded_spectrum, leading_spectrum
from dimpipe.stats.moments import check_spreads

# A spread within this many roundings of the stored values, or of float64 sums, is no signal.
_STORED_ROUNDINGS, _SUMMED_ROUNDINGS = 2, 64
# Up to this ratio of the columns' variances, a negligible component is one of collinear columns.
_LIKE_UNITS = 1e4


def whitening_spectrum(problem: Problem, solver: Solver) -> tuple[Spectrum, Array]:
    """The spectrum, and what gives each component a variance of 1; or 0, if it has none."""
    found = leading_spectrum(problem, solver)
    spreads = found.moments.variance[found.moments.variance > 0]
    most_rank = min(problem.data.shape[0] - problem.centre, len(spreads))
    noise = _rounding(problem, found.moments)
    resolved = found.variances > NEGLIGIBLE * found.variances.max()
    if not resolved.all():
        check_spreads(problem.data, found.moments)
    if (
        resolved.sum() < min(most_rank, len(resolved))
        and spreads.max() > _LIKE_UNITS * spreads.min()
    ):
        found = _graded(problem, found, noise)
        resolved = found.variances > NEGLIGIBLE * spreads.min()
    real = resolved & (found.variances > np.einsum("ij,ij,j->i", found.axes, found.axes, noise))
    real &= np.cumsum(real) <= problem.data.shape[0] - problem.centre
    return found, real / np.sqrt(np.where(real, found.variances, 1))


def _graded(problem: Problem, found: Spectrum, noise: Array) -> Spectrum:
    known = replace(problem, data=found.data, n_components=len(found.axes))
    try:
        return graded_spectrum(known, noise)
    except BudgetError as refusal:
        raise BudgetError(
            f'{refusal} Or put "standardize" first: only columns in very unlike units need this.',
            refusal.needed,
        ) from None


def _rounding(problem: Problem, moments: Moments) -> Array:
    """The variance of each column that may be only rounding."""
    view, stored_mean = problem.data.view, moments.mean
    if view.shift is not None:
        stored_mean = stored_mean + view.shift / (1 if view.scale is None else view.scale)
    unit = max(
        _STORED_ROUNDINGS * roundoff(problem.data.float_dtype),
        _SUMMED_ROUNDINGS * roundoff(FLOAT64),
    )
    return (NEGLIGIBLE + unit**2) * moments.variance + (unit * stored_mean) ** 2
