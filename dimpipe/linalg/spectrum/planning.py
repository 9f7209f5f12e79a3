"""Chooses a solver and its fallbacks from shape, layout and budget, by their memory and time."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from dimpipe.arrays.core import FLOAT32, FLOAT64, DType
from dimpipe.arrays.ranges import squares_suit_float32
from dimpipe.engine.access import Access, access
from dimpipe.engine.memory import Footprint, fits, spare_bytes
from dimpipe.errors import BudgetError
from dimpipe.linalg.spectrum.problem import Eigenproblem
from dimpipe.stats.moments import scatter_footprint, scatters_by_strips, scatters_sparsely
from dimpipe.storage.source import Axis

Solver = Literal["auto", "covariance", "gram", "randomized", "tsqr"]

KRYLOV_PASSES = 6
"""The passes that Krylov iteration typically makes on real spectra."""

# A direct solver ends with its square matrix, and LAPACK's copies and workspace for an SVD of it.
_SQUARES_TO_FINISH = 9
# Krylov iteration starts with this many components when a fraction of the variance is asked for.
_FIRST_GUESS = 32
# Its basis holds this many blocks before a restart, and may take this share of the budget.
_FEWEST_BLOCKS, _MOST_BLOCKS, _BASIS_SHARE = 2, 12, 0.4
# Between passes it also holds the product, the Ritz vectors and copies made to orthogonalise.
_BLOCKS_BETWEEN_PASSES = 7

# Rough rates on one core. Only their ratios matter, and they are fixed so that a plan repeats.
_FLOPS = {FLOAT32: 2e11, FLOAT64: 8e10}
_SPARSE_FLOPS, _SPARSE_PAIRS = 3e10, 5e8
_STRIP_EFFICIENCY = 0.5
_SEARCH_RATE, _COLUMN_BLOCK_BYTES = 3e9, 8e6
_EIGENSOLVER_SECONDS_PER_CUBE = 6e-11
_COPY_RATE = 5e8
# A direct solver is more accurate, so Krylov iteration must save this much time to be chosen.
_KRYLOV_HANDICAP_SECONDS = 1.0
# float32 is worth trying only for much arithmetic, and for the top of the spectrum.
_FLOAT32_FLOPS, _FLOAT32_SIZE, _FLOAT32_SHARE = 4e9, 64, 0.25

_METHODS = {
    "covariance": "the covariance matrix in one pass",
    "gram": "the Gram matrix of the rows",
    "randomized": "block Krylov iteration",
    "tsqr": "a QR factorization by blocks",
}


@dataclass(frozen=True)
class SolverPlan:
    """A solver, and how its passes will run."""

    solver: Solver
    precision: DType
    access: Access
    footprint: Footprint
    block_width: int = 0
    """For Krylov iteration: the vectors that one pass multiplies."""
    max_dimension: int = 0
    """For Krylov iteration: the vectors that the basis may hold before it is restarted."""

    def describe(self) -> str:
        method = _METHODS[self.solver]
        direction = "by rows" if self.access.axis is Axis.ROWS else "by columns"
        return f"{self.solver} solver: {method}, read {direction}, in {self.precision}"


def plan_solvers(problem: Eigenproblem, solver: Solver = "auto") -> list[SolverPlan]:
    """The solver to try first, then those to try in turn while the error is over the tolerance."""
    first = _quickest(problem, solver)
    if first.solver in ("randomized", "tsqr"):
        return [first]
    fallbacks: list[Solver] = [first.solver] if first.precision == FLOAT32 else []
    if solver == "auto":
        fallbacks += ["tsqr", "randomized"]
    plans = [first]
    for name in fallbacks:
        with suppress(BudgetError):
            plans.append(_plan(replace(problem, axis=first.access.axis), name, FLOAT64))
        if plans[-1].solver == "tsqr":  # nothing is more accurate
            break
    return plans


def _quickest(problem: Eigenproblem, solver: Solver) -> SolverPlan:
    plans, refusals = [], []
    for axis in problem.data.axes:
        direct: Solver = "covariance" if axis is Axis.ROWS else "gram"
        for name in (direct, "randomized", "tsqr"):
            if name == solver or (solver == "auto" and name != "tsqr"):
                try:
                    plans.append(_plan(replace(problem, axis=axis), name))
                except BudgetError as refusal:
                    refusals.append(refusal)
    if not plans:
        raise min(refusals, key=lambda refusal: refusal.needed)
    return min(plans, key=lambda plan: _seconds(problem, plan))


def _plan(problem: Eigenproblem, solver: Solver, precision: DType | None = None) -> SolverPlan:
    if solver == "randomized":
        return plan_krylov(problem, precision or _krylov_precision(problem), _first_width(problem))
    square = 8 * problem.size**2
    if solver == "tsqr":
        # NumPy's QR copies its input twice, and a merge stacks two triangles.
        precision = FLOAT64
        footprint = Footprint(cell=24, summary=square, thread=5 * square, densifies=True)
    else:
        precision = precision or _direct_precision(problem)
        footprint = Footprint(cell=precision.itemsize, summary=square, densifies=True)
        if solver == "covariance":
            footprint = scatter_footprint(problem.data, precision)
    footprint = replace(footprint, finish=max(_SQUARES_TO_FINISH * square, _answer_bytes(problem)))
    return SolverPlan(solver, precision, access(problem.data, footprint, problem.axis), footprint)


def plan_krylov(problem: Eigenproblem, precision: DType, width: int) -> SolverPlan:
    """Krylov iteration on blocks of this many vectors, with as long a basis as fits."""
    block = 8 * problem.size * width
    affordable = int(_BASIS_SHARE * spare_bytes(problem.data)) // block
    longest = max(_FEWEST_BLOCKS, min(_MOST_BLOCKS, affordable))
    for blocks in range(longest, _FEWEST_BLOCKS - 1, -1):
        projected = 8 * min(blocks * width, problem.size) ** 2
        footprint = Footprint(
            line=8 * width,
            summary=block,
            held=(blocks + 2) * block + projected,
            finish=max(_BLOCKS_BETWEEN_PASSES * block + 8 * projected, _answer_bytes(problem)),
        )
        if fits(problem.data, footprint, problem.axis):
            break
    reading = access(problem.data, footprint, problem.axis)
    max_dimension = footprint.held // (8 * problem.size) - 2 * width
    return SolverPlan("randomized", precision, reading, footprint, width, max_dimension)


def krylov_width(components: int, size: int) -> int:
    """The vectors in a block that is to find so many components.

    Spare ones hasten convergence, and a multiple of 16 suits the processor's vector registers.
    """
    spare = max(min(components, 64), components // 4, 8)
    return min(16 * math.ceil((components + spare) / 16), size)


def _first_width(problem: Eigenproblem) -> int:
    fraction = isinstance(problem.n_components, float)
    return krylov_width(_FIRST_GUESS if fraction else problem.max_components, problem.size)


def axes_footprint(problem: Eigenproblem, count: int, *, densifies: bool) -> Footprint:
    """The pass that turns `count` eigenvectors of the Gram matrix into axes among the columns."""
    rows, columns = problem.data.shape
    vectors, axes = 8 * rows * count, 8 * columns * count
    return Footprint(
        line=8 * count, summary=vectors, held=vectors + axes, finish=3 * axes, densifies=densifies
    )


def expected_components(problem: Eigenproblem) -> int:
    """The count that was asked for, or a guess at how many will reach the fraction."""
    if isinstance(problem.n_components, int):
        return problem.n_components
    return max(round(problem.max_components * problem.n_components**4 / 4), 1)


def _answer_bytes(problem: Eigenproblem) -> int:
    """The size of the components, and of the copies made to fix their signs and to save them."""
    return 3 * 8 * expected_components(problem) * problem.data.shape[1]


def _krylov_precision(problem: Eigenproblem) -> DType:
    """The iteration stops far short of float32's digits, so even float64 input may use that."""
    scale = problem.data.view.scale
    in_range = scale is None or squares_suit_float32(scale**2)
    flops_per_cell = 4 * KRYLOV_PASSES * _first_width(problem)
    return FLOAT32 if in_range and _much_arithmetic(problem, flops_per_cell) else FLOAT64


def _direct_precision(problem: Eigenproblem) -> DType:
    few = expected_components(problem) <= _FLOAT32_SHARE * problem.size
    exact = np.can_cast(problem.data.dtype, FLOAT32) and not _sparse_scatter(problem)
    # If float32 falls short, the eigenpairs are found twice.
    worth_the_risk = _squaring_seconds(problem, FLOAT64) > _eigensolver_seconds(problem)
    if few and exact and worth_the_risk and _much_arithmetic(problem, problem.size):
        return FLOAT32
    return FLOAT64


def _much_arithmetic(problem: Eigenproblem, flops_per_cell: int) -> bool:
    rows, columns = problem.data.shape
    return problem.size >= _FLOAT32_SIZE and rows * columns * flops_per_cell >= _FLOAT32_FLOPS


def _sparse_scatter(problem: Eigenproblem) -> bool:
    data = problem.data
    return problem.axis is Axis.ROWS and scatters_sparsely(data) and not scatters_by_strips(data)


def _seconds(problem: Eigenproblem, plan: SolverPlan) -> float:
    """A rough time, for comparing plans."""
    problem = replace(problem, axis=plan.access.axis)
    data, direct = problem.data, plan.solver != "randomized"
    cells = data.shape[0] * data.shape[1]
    read = data.source.nbytes / data.source.read_rate
    once = plan.access.scratch / _COPY_RATE
    if problem.axis is Axis.COLUMNS:
        if data.sparse:
            # Cutting a block of columns out of CSR searches all the stored entries.
            blocks = (8 * cells if direct else data.source.nbytes) / _COLUMN_BLOCK_BYTES + 1
            read += blocks * data.source.nbytes / _SEARCH_RATE
            if direct:  # the blocks are made dense
                read += 4 * cells / _COPY_RATE
        once += read  # the pass that finds the axes
    if direct:
        squaring = _squaring_seconds(problem, plan.precision)
        return once + read + squaring + _eigensolver_seconds(problem)
    # Far down a spectrum the gaps are small, which costs as much as a wider block would.
    width = max(plan.block_width, 2 * expected_components(problem))
    products = 4 * cells * width / _FLOPS[plan.precision]
    if data.density is not None:
        products = 4 * cells * data.density * width / _SPARSE_FLOPS
    orthogonalizing = 8 * KRYLOV_PASSES * problem.size * width**2 / _FLOPS[FLOAT64]
    return _KRYLOV_HANDICAP_SECONDS + once + KRYLOV_PASSES * (read + products + orthogonalizing)


def _squaring_seconds(problem: Eigenproblem, precision: DType) -> float:
    data = problem.data
    products = data.shape[0] * data.shape[1] * problem.size
    if data.density is not None and _sparse_scatter(problem):
        return products * data.density**2 / _SPARSE_PAIRS
    if data.density is not None and problem.axis is Axis.ROWS and scatters_by_strips(data):
        return products * data.density / _STRIP_EFFICIENCY / _FLOPS[precision]
    return products / _FLOPS[precision]


def _eigensolver_seconds(problem: Eigenproblem) -> float:
    return problem.size**3 * _EIGENSOLVER_SECONDS_PER_CUBE
