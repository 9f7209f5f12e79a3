"""Chooses a solver from shape, layout and budget, and the ones to fall back on."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from dimpipe.algorithms.spectrum.direct import squared_footprint, tsqr_footprint
from dimpipe.algorithms.spectrum.krylov import first_width, krylov_footprint
from dimpipe.algorithms.spectrum.problem import Problem
from dimpipe.core.layout import Access, access
from dimpipe.errors import BudgetError
from dimpipe.numerics.arrays import FLOAT32, FLOAT64, DType
from dimpipe.store.source import Axis

Solver = Literal["auto", "covariance", "gram", "randomized", "tsqr"]

KRYLOV_PASSES = 6
"""Typical of real spectra."""

# Rough rates on one core. Only their ratios matter, and they are fixed so that a plan repeats.
_FLOPS = {FLOAT32: 2e11, FLOAT64: 8e10}
_SPARSE_FLOPS = 3e10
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
        precision = precision or _first_precision(problem, first_width(problem))
        footprint = krylov_footprint(problem, first_width(problem))
    else:
        few = expected_components(problem) <= _FLOAT32_SHARE * problem.size
        precision = precision or (_first_precision(problem, problem.size) if few else FLOAT64)
        footprint = squared_footprint(problem.size, precision)
    # The components, and the copies made to fix their signs and to save them.
    answer = 3 * 8 * expected_components(problem) * problem.data.shape[1]
    footprint = replace(footprint, finish=max(footprint.finish, answer))
    return Attempt(solver, precision, access(problem.data, footprint, problem.axis))


def expected_components(problem: Problem) -> int:
    if isinstance(problem.n_components, int):
        return problem.n_components
    return max(round(problem.most * problem.n_components**4 / 4), 1)


def _first_precision(problem: Problem, width: int) -> DType:
    rows, columns = problem.data.shape
    worthwhile = problem.size >= _FLOAT32_SIZE and rows * columns * width >= _FLOAT32_FLOPS
    return FLOAT32 if worthwhile and np.can_cast(problem.data.dtype, FLOAT32) else FLOAT64


def _seconds(problem: Problem, option: Attempt) -> float:
    problem = replace(problem, axis=option.access.axis)
    data, size = problem.data, problem.size
    cells, by_columns = data.shape[0] * data.shape[1], problem.axis is Axis.COLUMNS
    read = data.source.nbytes / data.source.read_rate
    if by_columns and data.sparse:
        read += cells * 4 / _COPY_RATE
    fixed = option.access.scratch / _COPY_RATE + by_columns * read
    if option.solver != "randomized":
        products = cells * size / _FLOPS[option.precision]
        return fixed + read + products + size**3 * _EIGENSOLVER_SECONDS_PER_CUBE
    width = max(first_width(problem), 2 * expected_components(problem))
    products = 4 * cells * width / _FLOPS[option.precision]
    if data.density is not None and not by_columns:
        products = 4 * cells * data.density * width / _SPARSE_FLOPS
    orthogonalising = 8 * KRYLOV_PASSES * size * width**2 / _FLOPS[FLOAT64]
    return _BRIEF_SECONDS + fixed + KRYLOV_PASSES * (read + products + orthogonalising)
