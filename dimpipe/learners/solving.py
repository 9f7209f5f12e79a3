"""Solves one symmetric system on many subsets of its unknowns, sharing a factorization."""

import numpy as np

from dimpipe.learners.problem import Family
from dimpipe.numerics.arrays import Array

JITTER = 1e-12
"""Added to a unit diagonal, it makes a repeated column harmless, as a pseudo-inverse would."""
# Past this an inverse has lost too many digits to be updated.
_LARGEST_INVERSE = 1e6
_BATCH_CELLS = 2**20


def unit_diagonal(matrices: Array, varies: Array) -> tuple[Array, Array]:
    """The matrices scaled to a diagonal of 1, and the scales: 0 for a column that is constant."""
    diagonal = np.einsum("...ii->...i", matrices)
    usable = varies & (diagonal > 0)
    scale = usable / np.sqrt(np.where(usable, diagonal, 1))
    scaled = matrices * scale[..., None] * scale[..., None, :]
    np.einsum("...ii->...i", scaled)[...] = 1 + JITTER
    return scaled, scale


def solve_family(matrices: Array, sides: Array, varies: Array, family: Family) -> Array:
    """`matrix[S, S]^-1 side[S]` for each system and subset S: systems x subsets x size x sides."""
    matrices, scale = unit_diagonal(matrices, varies)
    sides, members = sides * scale[..., None], family.members
    shared, own = family.shared_and_own()
    solution = None
    if own.shape[1] == 1 and len(shared):
        solution = _with_one_more(matrices, sides, shared, own[:, 0])
    elif members.shape[1] == len(family.columns) - 1:
        solution = _with_one_less(matrices, sides, members)
    if solution is None:
        step = max(_BATCH_CELLS // (len(matrices) * members.shape[1] ** 2), 1)
        batches = (members[start : start + step] for start in range(0, len(members), step))
        parts = [np.linalg.solve(submatrices(matrices, some), sides[:, some]) for some in batches]
        solution = np.concatenate(parts, axis=1)
    return solution * scale[:, members, None]


def submatrices(matrices: Array, members: Array) -> Array:
    return matrices[..., members[:, :, None], members[:, None, :]]


def _with_one_more(matrices: Array, sides: Array, shared: Array, added: Array) -> Array:
    """Eliminates the shared unknowns once; each added one is then a division."""
    links = matrices[:, shared[:, None], added]
    both = np.concatenate([links, sides[:, shared]], axis=2)
    solved = np.linalg.solve(matrices[:, shared[:, None], shared], both)
    explained, base = solved[..., : len(added)], solved[..., len(added) :]
    pivots = np.maximum(1 + JITTER - (links * explained).sum(axis=1), JITTER)
    last = ((sides[:, added] - links.mT @ base) / pivots[..., None])[:, :, None]
    solution = np.concatenate([base[:, None] - explained.mT[..., None] * last, last], axis=2)
    order = np.argsort(np.column_stack([np.tile(shared, (len(added), 1)), added]), axis=1)
    return np.take_along_axis(solution, order[None, :, :, None], axis=2)


def _with_one_less(matrices: Array, sides: Array, members: Array) -> Array | None:
    """Inverts the whole once; leaving out an unknown is then a rank-one correction."""
    inverse = np.linalg.inv(matrices)
    if np.abs(inverse).max() > _LARGEST_INVERSE:
        return None
    width = matrices.shape[1]
    dropped = width * (width - 1) // 2 - members.sum(axis=1)
    whole = inverse @ sides
    share = inverse[:, dropped[:, None], members] / inverse[:, dropped, dropped][..., None]
    return whole[:, members] - share[..., None] * whole[:, dropped, None]
