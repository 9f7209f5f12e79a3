"""Solves one symmetric system on many subsets of its unknowns, sharing a factorization."""

from collections.abc import Callable

import numpy as np

from dimpipe.arrays.core import Array, diagonal_of
from dimpipe.learners.problem import SubsetFamily

JITTER = 1e-12
"""Added to a unit diagonal. It makes a repeated column harmless, as a pseudo-inverse would."""
# An inverse with larger entries than this has lost too many digits for a rank-one update.
_LARGEST_INVERSE = 1e6
_BATCH_CELLS = 2**20


def unit_diagonal(matrices: Array, varies: Array) -> tuple[Array, Array]:
    """The matrices scaled to a diagonal of 1, and the scales: 0 for a column that is constant."""
    diagonal = diagonal_of(matrices)
    usable = varies & (diagonal > 0)
    scale = usable / np.sqrt(np.where(usable, diagonal, 1))
    scaled = matrices * scale[..., None] * scale[..., None, :]
    diagonal_of(scaled)[...] = 1 + JITTER
    return scaled, scale


def solve_family(matrices: Array, sides: Array, varies: Array, family: SubsetFamily) -> Array:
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
        batches = (members[some] for some in _batches(matrices, members))
        parts = [np.linalg.solve(submatrices(matrices, some), sides[:, some]) for some in batches]
        solution = np.concatenate(parts, axis=1)
    return solution * scale[:, members, None]


def solve_shrunk_family(
    matrices: Array, sides: Array, shrinkage: Array, family: SubsetFamily
) -> Array:
    """Like `solve_family`, with the off-diagonal entries multiplied by 1 - shrinkage.

    The matrices have a unit diagonal, and `shrinkage` is systems x subsets. Since each subset has
    its own, subsets share an eigendecomposition and not a Cholesky factor.
    """
    members, kept = family.members, (1 - shrinkage)[..., None, None]
    shared, own = family.shared_and_own()
    if own.shape[1] == 1 and len(shared):
        solve = _shrunk_solver(matrices[:, shared[:, None], shared], shrinkage)
        links = kept * matrices[:, own, shared, None]
        explained, base = solve(links), solve(sides[:, None, shared])
        pivots = np.maximum(1 + JITTER - links.mT @ explained, JITTER)
        last = (sides[:, own] - links.mT @ base) / pivots
        return _in_order(np.concatenate([base - explained * last, last], axis=2), shared, own[:, 0])
    if family.size == len(family.columns) - 1:
        solve, dropped = _shrunk_solver(matrices, shrinkage), _dropped(members)
        subsets = np.arange(len(members))
        whole = solve(sides[:, None])
        column = solve(np.eye(family.size + 1)[None, dropped, :, None])
        ratio = whole[:, subsets, dropped] / column[:, subsets, dropped]
        return (whole - column * ratio[:, :, None])[:, subsets[:, None], members]
    parts, identity = [], np.eye(family.size)
    for some in _batches(matrices, members):
        shrunk = identity + kept[:, some] * (submatrices(matrices, members[some]) - identity)
        parts.append(np.linalg.solve(shrunk, sides[:, members[some]]))
    return np.concatenate(parts, axis=1)


def _shrunk_solver(matrices: Array, shrinkage: Array) -> Callable[[Array], Array]:
    """A function that solves the shrunk systems, for systems x subsets x unknowns x sides."""
    values, vectors = np.linalg.eigh(matrices)
    shrunk = 1 + (1 - shrinkage)[..., None] * (values[:, None] - 1)
    inverse, vectors = 1 / np.maximum(shrunk, JITTER)[..., None], vectors[:, None]
    return lambda sides: vectors @ (inverse * (vectors.mT @ sides))


def _batches(matrices: Array, members: Array) -> list[slice]:
    step = max(_BATCH_CELLS // (len(matrices) * members.shape[1] ** 2), 1)
    return [slice(start, start + step) for start in range(0, len(members), step)]


def _dropped(members: Array) -> Array:
    """The one position that each subset lacks."""
    size = members.shape[1]
    return size * (size + 1) // 2 - members.sum(axis=1)


def _in_order(solution: Array, shared: Array, added: Array) -> Array:
    """Moves each subset's added unknown from the end to its place among the shared ones."""
    order = np.argsort(np.column_stack([np.tile(shared, (len(added), 1)), added]), axis=1)
    return np.take_along_axis(solution, order[None, :, :, None], axis=2)


def submatrices(matrices: Array, members: Array) -> Array:
    return matrices[..., members[:, :, None], members[:, None, :]]


def _with_one_more(matrices: Array, sides: Array, shared: Array, added: Array) -> Array:
    """Solves subsets that each add one unknown to the shared ones, by the Schur complement."""
    links = matrices[:, shared[:, None], added]
    both = np.concatenate([links, sides[:, shared]], axis=2)
    solved = np.linalg.solve(matrices[:, shared[:, None], shared], both)
    explained, base = solved[..., : len(added)], solved[..., len(added) :]
    pivots = np.maximum(1 + JITTER - (links * explained).sum(axis=1), JITTER)
    last = ((sides[:, added] - links.mT @ base) / pivots[..., None])[:, :, None]
    solution = np.concatenate([base[:, None] - explained.mT[..., None] * last, last], axis=2)
    return _in_order(solution, shared, added)


def _with_one_less(matrices: Array, sides: Array, members: Array) -> Array | None:
    """Solves subsets that each lack one unknown, by rank-one updates of the whole inverse."""
    inverse = np.linalg.inv(matrices)
    if np.abs(inverse).max() > _LARGEST_INVERSE:
        return None
    dropped, whole = _dropped(members), inverse @ sides
    share = inverse[:, dropped[:, None], members] / inverse[:, dropped, dropped][..., None]
    return whole[:, members] - share[..., None] * whole[:, dropped, None]
