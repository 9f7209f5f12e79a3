"""The smallest eigenvectors of a large symmetric operator, in the memory of a few vectors.

Lanczos iteration (1950) that keeps no basis: one run finds a vector's coefficients, and a second
makes the same basis again to add it up, so it never has to restart. Each vector is sought from a
new start, away from those before, so a repeated eigenvalue is not missed.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import numpy as np
from scipy.linalg import eigh_tridiagonal

from dimpipe.arrays.core import Array

Operator = Callable[[Array], Array]

# The residual aimed at, as a share of the eigenvalue; and its floor, of the operator's scale.
_AIM, _ROUNDING = 1e-5, 1e-14
# Convergence is tested whenever the steps have grown by this factor.
_TEST_GROWTH = 1.08


def lowest_vectors(times: Operator, null: Array, count: int, steps: int) -> Array | None:
    """As columns, apart from the unit vector `null`. None if one of them takes more `steps`."""
    random, known = np.random.default_rng(0), null[None]
    for _ in range(count):
        run = partial(_recurrence, times, known, random.standard_normal(len(null)))
        coefficients = _lowest_ritz_vector(islice(run(), steps))
        if coefficients is None:
            return None
        vector = np.zeros(len(null))
        for coefficient, (basis, _, _) in zip(coefficients, run(), strict=False):
            vector += coefficient * basis
        known = np.vstack([known, vector / np.linalg.norm(vector)])
    return known[1:].T


def _recurrence(
    times: Operator, known: Array, start: Array
) -> Iterator[tuple[Array, float, float]]:
    """Each basis vector, with its entries on and beside the tridiagonal matrix's diagonal."""
    onward, vector = start - (known @ start) @ known, np.zeros(len(start))
    length = float(np.linalg.norm(onward))
    while True:
        previous, vector = vector, onward / length
        onward = times(vector)
        onward -= length * previous
        entry = float(onward @ vector)
        onward -= entry * vector
        onward -= np.dot(known @ onward, known)
        length = float(np.linalg.norm(onward))
        yield vector, entry, length


def _lowest_ritz_vector(run: Iterator[tuple[Array, float, float]]) -> Array | None:
    diagonal, beside, due = [], [], 1.0
    for _, entry, length in run:
        diagonal.append(entry)
        beside.append(length)
        floor = _ROUNDING * diagonal[0]
        if len(diagonal) >= due or length <= floor:
            due = _TEST_GROWTH * len(diagonal)
            values, vectors = eigh_tridiagonal(diagonal, beside[:-1], False, "i", (0, 0))
            if abs(length * vectors[-1, 0]) <= max(_AIM * values[0], floor):
                return np.asarray(vectors[:, 0])
    return None
