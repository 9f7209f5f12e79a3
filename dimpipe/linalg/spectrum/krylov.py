"""Randomized block Krylov iteration (Musco and Musco, 2015), with thick restarts.

Each pass multiplies a block of vectors by x.T @ x, both products in one read. The best eigenpairs
inside the span of all blocks so far are the answer, and their residuals say how good it is.
"""

from dataclasses import replace

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, DType, roundoff
from dimpipe.engine.memory import Footprint, fits, spare_bytes
from dimpipe.linalg.eigen import Eigenpairs
from dimpipe.linalg.spectrum.direct import out_of_range
from dimpipe.linalg.spectrum.problem import TOLERANCE, Problem, Solution
from dimpipe.linalg.spectrum.products import multiply
from dimpipe.linalg.subspace import Subspace

# Far more than the flattest spectrum needs; a fit that reaches it reports the error reached.
_MOST_PASSES = 200
# Components to start with, when a fraction of the variance is asked for.
_FIRST_GUESS = 32
# Blocks in the basis before a restart. It may take this share of the budget.
_FEWEST_BLOCKS, _MOST_BLOCKS, _BASIS_SHARE = 2, 12, 0.4
# The product, the Ritz vectors, and copies made while orthogonalising.
_BLOCKS_BETWEEN_PASSES = 7
# The gap is itself an estimate.
_MARGIN = 1.5
# Roundings in one entry of the projected matrix.
_ROUNDINGS = 4


def first_width(problem: Problem) -> int:
    fraction = isinstance(problem.n_components, float)
    return _block_width(_FIRST_GUESS if fraction else problem.most, problem.size)


def _block_width(components: int, size: int) -> int:
    """Spare vectors widen the gap that sets the rate. A multiple of 16 suits vector registers."""
    spare = max(min(components, 64), components // 4, 8)
    return min(-(-(components + spare) // 16) * 16, size)


def krylov_footprint(problem: Problem, width: int) -> Footprint:
    """With as long a basis as the budget allows."""
    for blocks in range(_blocks_in_basis(problem, width), _FEWEST_BLOCKS - 1, -1):
        block, projected = 8 * problem.size * width, 8 * min(blocks * width, problem.size) ** 2
        footprint = Footprint(
            line=8 * width,
            summary=block,
            held=(blocks + 2) * block + projected,
            finish=_BLOCKS_BETWEEN_PASSES * block + 8 * projected,
        )
        if fits(problem.data, footprint, problem.axis):
            break
    return footprint


def _blocks_in_basis(problem: Problem, width: int) -> int:
    affordable = int(_BASIS_SHARE * spare_bytes(problem.data)) // (8 * problem.size * width)
    return max(_FEWEST_BLOCKS, min(_MOST_BLOCKS, affordable))


def solve_krylov(problem: Problem, precision: DType) -> Solution:
    width = first_width(problem)
    space = Subspace(problem.size, np.random.default_rng(problem.seed))
    block = space.new_block(width)
    footprint = krylov_footprint(problem, width)
    just_restarted = False

    for _ in range(_MOST_PASSES):
        product, moments = multiply(problem, block, precision, footprint, "Krylov product")
        problem = problem.knowing(moments)
        if problem.centre and not moments.variance.any():  # any product is only rounding
            pairs = Eigenpairs(np.zeros(width), block, np.zeros(width))
            count = problem.count(pairs, moments)
            break
        if out_of_range(problem, moments, precision):
            precision = FLOAT64
            continue
        residual = space.extend(block, product)
        complete = space.dimension == problem.size
        ritz = space.ritz_pairs(max(width, problem.most) if complete else width)
        ritz = ritz.with_errors(_rounding(problem, space, ritz, precision))
        truncation = 0 if complete else _truncation(ritz, residual)
        pairs = Eigenpairs(ritz.values, space.combine(ritz.vectors), ritz.errors + truncation)
        count = problem.count(pairs, moments)
        if count <= len(pairs.values) and problem.worst_error(pairs.leading(count)) <= TOLERANCE:
            break

        if not just_restarted and problem.worst_error(ritz.leading(count)) > TOLERANCE / 2:
            # Rounding is in the way. Products of near-eigenvectors keep small values from large.
            space.restart()
            block, width = pairs.vectors, len(pairs.values)
            precision, just_restarted = FLOAT64, True
            problem = replace(problem, shifts_products=False)
            continue
        just_restarted = False
        if complete:
            break
        if not (problem.shifts_products or problem.data.sparse):
            quicker = replace(problem, shifts_products=True)
            rounded = replace(ritz, errors=_rounding(quicker, space, ritz, precision))
            if problem.worst_error(rounded.leading(count)) < TOLERANCE / 4:
                problem = quicker
        wanted = _block_width(count, problem.size)
        if wanted > 1.25 * width and len(space.blocks) > 1:
            width = min(wanted, 2 * width)
            footprint = krylov_footprint(problem, width)
        if 8 * problem.size * (space.dimension + 3 * width) > footprint.held:
            space.restart(pairs)
        block = space.new_block(min(width, problem.size - space.dimension), residual)
        del product, residual
    return Solution(pairs.leading(count), moments, precision)


def _truncation(ritz: Eigenpairs, residual: Array) -> Array:
    """How far each Ritz value may lie below its eigenvalue.

    That is its squared residual over its gap to the part of the spectrum that the block does not
    cover (Kato and Temple), and never more than the residual itself.
    """
    norms = np.linalg.norm(residual @ ritz.vectors[-residual.shape[1] :], axis=0)
    gaps = ritz.values - (ritz.values[-1] + norms[-1])
    return norms * (norms / np.maximum(gaps / _MARGIN, np.maximum(norms, np.finfo(float).tiny)))


def _rounding(problem: Problem, space: Subspace, ritz: Eigenpairs, precision: DType) -> Array:
    """How far rounding in the products can move each Ritz value."""
    largest = ritz.values[0]
    if problem.data.sparse or problem.shifts_products:
        largest += problem.data.shape[0] * problem.operand().squared_shift()
    unit = _ROUNDINGS * roundoff(precision)
    mixed_in = space.projected.diagonal() @ ritz.vectors**2
    return unit * (mixed_in + np.sqrt(ritz.values) * np.sqrt(largest) + unit * largest)
