"""Chooses a solver from shape, layout and budget, and the ones to fall back on."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from dimpipe.arrays.core import FLOAT32, FLOAT64, DType
from dimpipe.arrays.ranges import squares_suit_float32
from dimpipe.engine.access import Access, access
from dimpipe.errors import BudgetError
from dimpipe.linalg.spectrum.direct import squared_footprint, tsqr_footprint
from dimpipe.linalg.spectrum.krylov import first_width, krylov_footprint
from dimpipe.linalg.spectrum.problem import Problem
from dimpipe.stats.moments import scatters_sparsely
from dimpipe.storage.source import Axis

Solver = Literal["auto", "covariance", "gram", "randomized", "tsqr"]

KRYLOV_PASSES = 6
"""Typical of real spectra."""

# Rough rates on one core. Only their ratios matter, and they are fixed so that a plan repeats.
_FLOPS = {FLOAT32: 2e11, FLOAT64: 8e10}
_SPARSE_FLOPS, _SPARSE_PAIRS = 3e10, 5e8
_SEARCH_RATE, _COLUMN_BLOCK_BYTES = 3e9, 8e6
_EIGENSOLVER_SECONDS_PER_CUBE = 6e-11
_COPY_RATE = 5e8
# Work shorter than this is done exactly, whatever might be quicker.
_BRIEF_SECONDS = 1.0
# float32 is worth trying only for much arithmetic, and for the top of the spectrum.
_FLOAT32_FLOPS, _FLOAT32_SIZE, _FLOAT32_SHARE = 4e9, 64, 0.25


@dataclass(frozen=True)
class Attempt:
    """A solver, and how it would run."""

    solver: Solver
    precision: DType
    access: Access

    def describe(self) -> str:
        method = {
            "covariance": "the covariance matrix in one pass",
            "gram": "the Gram matrix of the rows",
            "randomized": "block Krylov iteration",
            "tsqr": "a QR factorization by blocks",
        }[self.solver]
        direction = "by rows" if self.access.axis is Axis.ROWS else "by columns"
        return f"{self.solver} solver: {method}, read {direction}, in {self.precision}"


def attempts(problem: Problem, solver: Solver) -> list[Attempt]:
    """The solver to try first, then those to try in turn while the error is over the tolerance."""
    options, refusals = [], []
    for axis in problem.data.axes:
        for name in ("covariance" if axis is Axis.ROWS else "gram", "randomized", "tsqr"):
            if name == solver or (solver == "auto" and name != "tsqr"):
                try:
                    options.append(_attempt(replace(problem, axis=axis), name))
                except BudgetError as refusal:
                    refusals.append(refusal)
    if not options:
        raise min(refusals, key=lambda refusal: refusal.needed)
    first = min(options, key=lambda option: _seconds(problem, option))
    if first.solver in ("randomized", "tsqr"):
        return [first]

    ladder, along = [first], replace(problem, axis=first.access.axis)
    later: list[Solver] = [first.solver] if first.precision == FLOAT32 else []
    if solver == "auto":
        later += ["tsqr", "randomized"]
    for name in later:
        with suppress(BudgetError):
            ladder.append(_attempt(along, name, FLOAT64))
        if ladder[-1].solver == "tsqr":  # nothing is more accurate
            break
    return ladder


def _attempt(problem: Problem, solver: Solver, precision: DType | None = None) -> Attempt:
    if solver == "tsqr":
        precision, footprint = FLOAT64, tsqr_footprint(problem.size)
    elif solver == "randomized":
        precision = precision or _krylov_precision(problem)
        footprint = krylov_footprint(problem, first_width(problem))
    else:
        precision = precision or _squared_precision(problem)
        footprint = squared_footprint(problem, precision)
    # The components, and the copies made to fix their signs and to save them.
    answer = 3 * 8 * expected_components(problem) * problem.data.shape[1]
    footprint = replace(footprint, finish=max(footprint.finish, answer))
    return Attempt(solver, precision, access(problem.data, footprint, problem.axis))


def expected_components(problem: Problem) -> int:
    if isinstance(problem.n_components, int):
        return problem.n_components
    return max(round(problem.most * problem.n_components**4 / 4), 1)


def _much_arithmetic(problem: Problem, width: int) -> bool:
    rows, columns = problem.data.shape
    return problem.size >= _FLOAT32_SIZE and rows * columns * width >= _FLOAT32_FLOPS


def _krylov_precision(problem: Problem) -> DType:
    """It stops far short of float32's digits, so even float64 values can be rounded to it."""
    scale = problem.data.view.scale
    in_range = scale is None or squares_suit_float32(scale**2)
    vectors = 4 * KRYLOV_PASSES * first_width(problem)
    return FLOAT32 if in_range and _much_arithmetic(problem, vectors) else FLOAT64


def _squared_precision(problem: Problem) -> DType:
    few = expected_components(problem) <= _FLOAT32_SHARE * problem.size
    exact = np.can_cast(problem.data.dtype, FLOAT32) and not _sparse_scatter(problem)
    # If float32 falls short, the eigenpairs are found twice.
    worth_the_risk = _squaring_seconds(problem, FLOAT64) > _eigensolver_seconds(problem)
    tried = few and exact and worth_the_risk and _much_arithmetic(problem, problem.size)
    return FLOAT32 if tried else FLOAT64


def _sparse_scatter(problem: Problem) -> bool:
    return problem.axis is Axis.ROWS and scatters_sparsely(problem.data)


def _seconds(problem: Problem, option: Attempt) -> float:
    problem = replace(problem, axis=option.access.axis)
    data, by_columns = problem.data, problem.axis is Axis.COLUMNS
    cells = data.shape[0] * data.shape[1]
    read = data.source.nbytes / data.source.read_rate
    if by_columns and data.sparse:
        # Every block of columns is cut out of all the stored entries.
        touched = data.source.nbytes if option.solver == "randomized" else 8 * cells
        read += (touched / _COLUMN_BLOCK_BYTES + 1) * data.source.nbytes / _SEARCH_RATE
        read += cells * 4 / _COPY_RATE * (option.solver != "randomized")
    fixed = option.access.scratch / _COPY_RATE + by_columns * read
    if option.solver != "randomized":
        squaring = _squaring_seconds(problem, option.precision)
        return fixed + read + squaring + _eigensolver_seconds(problem)
    # Far down a spectrum the gaps are small, which costs as a wider block would.
    width = max(first_width(problem), 2 * expected_components(problem))
    products = 4 * cells * width / _FLOPS[option.precision]
    if data.density is not None:
        products = 4 * cells * data.density * width / _SPARSE_FLOPS
    orthogonalising = 8 * KRYLOV_PASSES * problem.size * width**2 / _FLOPS[FLOAT64]
    return _BRIEF_SECONDS + fixed + KRYLOV_PASSES * (read + products + orthogonalising)


def _squaring_seconds(problem: Problem, precision: DType) -> float:
    data = problem.data
    products = data.shape[0] * data.shape[1] * problem.size
    if data.density is not None and _sparse_scatter(problem):
        return products * data.density**2 / _SPARSE_PAIRS
    return products / _FLOPS[precision]


def _eigensolver_seconds(problem: Problem) -> float:
    return problem.size**3 * _EIGENSOLVER_SECONDS_PER_CUBE
