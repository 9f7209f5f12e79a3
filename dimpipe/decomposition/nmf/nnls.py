"""Non-negative least squares for many rows that share one Gram matrix.

Importing this module loads Numba, so callers wait until needed.
"""

import numpy as np

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array

_compiled = compiled(error_model="numpy", fastmath={"reassoc", "contract"})

# Enough sweeps to find most rows' zeros. Each costs about a twentieth of an exact solve.
_SWEEPS, _DUAL_SWEEPS = 6, 3
# Up to this condition number, a solution by way of the inverse keeps ten digits.
_WELL_CONDITIONED = 1e5
# If under this share of the unconstrained solution is negative, the dual has fewer free entries.
_FEW_ZEROS = 0.3
# This many rows are swept side by side, in vector registers.
_LANES = 64
# Keeps the Cholesky factor real when components depend on each other.
_RIDGE = 1e-13
# A slope under this share of a row's largest product is only rounding error.
_FLAT = 1e-12


def nonnegative_solutions(gram: Array, products: Array, guess: Array | None = None) -> Array:
    """For each row b of `products`, the x >= 0 that minimises x @ gram @ x / 2 - b @ x.

    Sweeps of coordinate descent (HALS) guess which entries are zero, and the active-set method of
    Lawson and Hanson goes on from there to the exact answer. That costs the cube of the entries
    that are not zero; if those are most, it is applied to the dual problem, where they are few.
    """
    unit, scale = _with_unit_diagonal(gram)
    targets = np.multiply(products, scale, order="C")
    start = None if guess is None else guess * np.sqrt(gram.diagonal())
    if (inverse := _inverse_if_accurate(unit)) is not None:
        unbounded = targets @ inverse
        if np.count_nonzero(unbounded < 0) < _FEW_ZEROS * unbounded.size:
            return _by_multipliers(inverse, unbounded) * scale
        start = unbounded if start is None else start
    solutions = _solutions(unit, targets, start, _SWEEPS)
    solutions *= scale
    return solutions


def _with_unit_diagonal(gram: Array) -> tuple[Array, Array]:
    """The matrix scaled to a diagonal of ones, and the scale of each row and column."""
    lengths = np.sqrt(gram.diagonal())
    scale = np.divide(1, lengths, out=np.zeros(len(gram)), where=lengths > 0)
    unit = gram * scale * scale[:, None]
    np.fill_diagonal(unit, 1 + _RIDGE)
    return unit, scale


def _inverse_if_accurate(unit: Array) -> Array | None:
    try:
        inverse = np.linalg.inv(unit)
    except np.linalg.LinAlgError:
        return None
    condition = np.linalg.norm(unit, 1) * np.linalg.norm(inverse, 1)
    return (inverse + inverse.T) / 2 if condition < _WELL_CONDITIONED else None


def _solutions(unit: Array, targets: Array, start: Array | None, sweeps: int) -> Array:
    solutions = np.zeros_like(targets) if start is None else np.maximum(start, 0, order="C")
    _coordinate_descent(
        unit, targets if start is None else targets - solutions @ unit, solutions, sweeps
    )
    _active_set(unit, targets, solutions)
    return solutions


def _by_multipliers(inverse: Array, unbounded: Array) -> Array:
    """Solve the dual: the same problem in the multipliers, with the inverse as Gram matrix."""
    unit, scale = _with_unit_diagonal(inverse)
    multipliers = _solutions(unit, unbounded * -scale, None, _DUAL_SWEEPS)
    unbounded += multipliers @ (scale[:, None] * inverse)
    return np.where((multipliers == 0) & (unbounded > 0), unbounded, 0.0)


@_compiled
def _coordinate_descent(gram: Array, first_slopes: Array, solutions: Array, sweeps: int) -> None:
    """Improve `solutions` in place. Slopes are those of the descent: the negative gradient."""
    rows, size = solutions.shape
    values, slopes, steps = np.empty((size, _LANES)), np.empty((size, _LANES)), np.empty(_LANES)
    for first in range(0, rows, _LANES):
        lanes = min(_LANES, rows - first)
        for lane in range(lanes):
            for i in range(size):
                values[i, lane] = solutions[first + lane, i]
                slopes[i, lane] = first_slopes[first + lane, i]
        for _ in range(sweeps):
            for i in range(size):
                for lane in range(lanes):
                    steps[lane] = max(slopes[i, lane], -values[i, lane])
                    values[i, lane] += steps[lane]
                for j in range(size):
                    weight = gram[i, j]
                    for lane in range(lanes):
                        slopes[j, lane] -= weight * steps[lane]
        for lane in range(lanes):
            for i in range(size):
                solutions[first + lane, i] = values[i, lane]


@_compiled
def _active_set(gram: Array, targets: Array, solutions: Array) -> None:
    """Make `solutions` exact, in place. `free[:count]` lists the entries not held at zero."""
    rows, size = targets.shape
    free, slopes = np.empty(size, np.uint32), np.empty(size)
    factor, best = np.empty((size, size)), np.empty(size)
    for row in range(rows):
        x, target = solutions[row], targets[row]
        count = known = 0
        flat = 0.0
        for i in range(size):
            flat = max(flat, _FLAT * abs(target[i]))
            free[count] = i
            count += x[i] > 0  # without a branch, which would be mispredicted
        # The method is finite; the limit only ends a cycle that rounding might start.
        for _ in range(8 * size):
            _solve_free(gram, target, free, count, known, factor, best)
            blocked = _advance(x, free, count, best)
            if blocked < count:
                count, known = count - 1, blocked
                for at in range(blocked, count):
                    free[at] = free[at + 1]
                continue
            steepest = _steepest(gram, target, x, free, count, slopes)
            if slopes[steepest] <= flat:
                break
            free[count] = steepest
            count, known = count + 1, count


@compiled(inline="always")
def _solve_free(
    gram: Array, target: Array, free: Array, count: int, known: int, factor: Array, best: Array
) -> None:
    """Put in `best` the least-squares solution in the free entries, by an L D L.T factorization.

    `factor` has L below its diagonal and 1 / D on it. Its first `known` rows are still valid.
    """
    for i in range(known, count):
        for j in range(i + 1):
            best[j] = gram[free[i], free[j]]
        for j in range(i):
            total = best[j]
            for m in range(j):
                total -= best[m] * factor[j, m]
            best[j] = total
            factor[i, j] = total * factor[j, j]
            best[i] -= total * factor[i, j]
        factor[i, i] = 1 / max(best[i], _RIDGE)
    for i in range(count):
        total = target[free[i]]
        for m in range(i):
            total -= factor[i, m] * best[m]
        best[i] = total
    for i in range(count):
        best[i] *= factor[i, i]
    for i in range(count - 1, 0, -1):
        total = best[i]
        for m in range(i):
            best[m] -= factor[i, m] * total


@compiled(inline="always")
def _advance(x: Array, free: Array, count: int, best: Array) -> int:
    """Move towards `best` until an entry reaches zero. Returns its place, or `count`."""
    share, blocked = 1.0, count
    for at in range(count):
        value = x[free[at]]
        if best[at] < 0 and value <= share * (value - best[at]):
            share, blocked = value / (value - best[at]), at
    for at in range(count):
        x[free[at]] = max((1 - share) * x[free[at]] + share * best[at], 0.0)
    if blocked < count:
        x[free[blocked]] = 0
    return blocked


@compiled(inline="always")
def _steepest(gram: Array, target: Array, x: Array, free: Array, count: int, slopes: Array) -> int:
    """The entry held at zero whose rise would lower the error fastest."""
    for i in range(len(x)):
        slopes[i] = target[i]
    for at in range(count):
        j = free[at]
        value = x[j]
        for i in range(len(x)):
            slopes[i] -= value * gram[j, i]
    for at in range(count):
        slopes[free[at]] = 0
    steepest = 0
    for i in range(len(x)):
        if slopes[i] > slopes[steepest]:
            steepest = i
    return steepest
