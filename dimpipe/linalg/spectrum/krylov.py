"""Randomized block Krylov iteration (Musco and Musco, 2015), with thick restarts.

Each pass multiplies a block of vectors by x.T @ x, both products in one read. The best eigenpairs
inside the span of all blocks so far are the answer, and their residuals say how good it is.
"""

from dataclasses import replace

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, DType, roundoff
from dimpipe.linalg.eigen import Eigenpairs
from dimpipe.linalg.spectrum.planning import SolverPlan, krylov_width, plan_krylov
from dimpipe.linalg.spectrum.problem import TOLERANCE, Eigenproblem, Eigensolution
from dimpipe.linalg.spectrum.products import multiply
from dimpipe.linalg.subspace import Subspace

# Far more than the flattest spectrum needs; a fit that reaches it reports the error reached.
_MOST_PASSES = 200
# The gap in the spectrum is itself an estimate, so it is taken to be this many times smaller.
_GAP_MARGIN = 1.5
# The error of one entry of the projected matrix, in roundings.
_ROUNDINGS = 4


def solve_krylov(problem: Eigenproblem, plan: SolverPlan) -> Eigensolution:
    """Iterate until the estimated error of every wanted eigenvalue is within the tolerance."""
    width = plan.block_width
    space = Subspace(problem.size, np.random.default_rng(problem.seed))
    block = space.new_block(width)
    just_restarted = False

    for _ in range(_MOST_PASSES):
        product, moments = multiply(problem, block, plan, "Krylov product")
        problem = problem.with_moments(moments)
        if problem.center and not moments.varies.any():  # the product is only rounding error
            pairs = Eigenpairs(np.zeros(width), block, np.zeros(width))
            count = problem.count_needed(pairs, moments)
            break
        if problem.out_of_range(moments, plan.precision):
            plan = replace(plan, precision=FLOAT64)
            continue

        # Rayleigh-Ritz. The errors of `ritz` are from rounding; `pairs` adds those of truncation.
        residual = space.extend(block, product)
        complete = space.dimension == problem.size
        ritz = space.ritz_pairs(max(width, problem.max_components) if complete else width)
        ritz = ritz.with_errors(_rounding(problem, space, ritz, plan.precision))
        truncation = 0 if complete else _truncation(ritz, residual)
        pairs = Eigenpairs(ritz.values, space.combine(ritz.vectors), ritz.errors + truncation)
        count = problem.count_needed(pairs, moments)
        if count <= len(pairs.values) and problem.worst_error(pairs.leading(count)) <= TOLERANCE:
            break

        if not just_restarted and problem.worst_error(ritz.leading(count)) > TOLERANCE / 2:
            # Rounding is the obstacle. Start again in float64 from the Ritz vectors: in their
            # products, small eigenvalues are not mixed with the rounding errors of large ones.
            space.restart()
            block, width = pairs.vectors, len(pairs.values)
            plan = replace(plan, precision=FLOAT64)
            problem = replace(problem, shifts_products=False)
            just_restarted = True
            continue
        just_restarted = False
        if complete:
            break

        if not (problem.shifts_products or problem.data.sparse):
            # Stop centring each block, if the rounding that this adds would not show.
            quicker = replace(problem, shifts_products=True)
            rounded = replace(ritz, errors=_rounding(quicker, space, ritz, plan.precision))
            if problem.worst_error(rounded.leading(count)) < TOLERANCE / 4:
                problem = quicker
        wanted = krylov_width(count, problem.size)
        if wanted > 1.25 * width and len(space.blocks) > 1:
            # The fraction of the variance takes more components than any plan could know.
            width = min(wanted, 2 * width)
            plan = plan_krylov(problem, plan.precision, width)
        if space.dimension + width > plan.max_dimension:
            space.restart(pairs)
        block = space.new_block(min(width, problem.size - space.dimension), residual)
        del product, residual
    return Eigensolution(pairs.leading(count), moments, plan.precision)


def _truncation(ritz: Eigenpairs, residual: Array) -> Array:
    """How far each Ritz value may lie below its eigenvalue.

    That is its squared residual over its gap to the part of the spectrum that the block does not
    cover (Kato and Temple), and never more than the residual itself.
    """
    norms = np.linalg.norm(residual @ ritz.vectors[-residual.shape[1] :], axis=0)
    gaps = ritz.values - (ritz.values[-1] + norms[-1])
    divisors = np.maximum(gaps / _GAP_MARGIN, np.maximum(norms, np.finfo(float).tiny))
    return norms * (norms / divisors)


def _rounding(problem: Eigenproblem, space: Subspace, ritz: Eigenpairs, precision: DType) -> Array:
    """How far rounding in the products can move each Ritz value."""
    largest = ritz.values[0]
    if problem.data.sparse or problem.shifts_products:  # the products include the mean
        largest += problem.data.total_weight * problem.operand().view.squared_shift()
    unit = _ROUNDINGS * roundoff(precision)
    mixed_in = space.projected.diagonal() @ ritz.vectors**2
    return unit * (mixed_in + np.sqrt(ritz.values) * np.sqrt(largest) + unit * largest)
