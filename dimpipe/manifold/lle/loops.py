"""The shape of each row's neighbourhood. Importing this module loads Numba."""

import numpy as np

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array, Matrix

_compiled = compiled(fastmath={"reassoc", "contract"})


def local_grams(queries: Matrix, reference: Matrix, patches: Array) -> Array:
    """For each query, the float64 inner products of the steps from it to its listed rows."""
    grams = np.empty((*patches.shape, patches.shape[1]))
    if isinstance(reference, np.ndarray):
        _dense_grams(queries, reference, patches, grams)
    else:
        sides = ((side.data, side.indices, side.indptr) for side in (queries, reference))
        longest = max(np.diff(side.indptr).max(initial=0) for side in (queries, reference))
        height, width = patches.shape[1] + 1, reference.shape[1]
        steps = np.empty((height, min(height * int(longest), width)))
        _sparse_grams(*sides, width, patches, steps, grams)
    return grams


@_compiled
def _dense_grams(queries: Array, reference: Array, patches: Array, grams: Array) -> None:
    steps = np.empty((patches.shape[1], reference.shape[1]))
    for query in range(len(patches)):
        for i, row in enumerate(patches[query]):
            for column in range(steps.shape[1]):
                steps[i, column] = np.float64(reference[row, column]) - queries[query, column]
        _multiply(steps, steps.shape[1], grams[query])


@_compiled
def _sparse_grams(
    queries: tuple[Array, Array, Array],
    reference: tuple[Array, Array, Array],
    width: int,
    patches: Array,
    steps: Array,
    grams: Array,
) -> None:
    """The steps are dense in the few columns that a patch and its query use."""
    count = patches.shape[1]
    slots, columns = np.full(width, -1), np.empty(width, np.intp)
    for query in range(len(patches)):
        used = _spread(queries, query, steps, count, slots, columns, 0)
        for i, row in enumerate(patches[query]):
            used = _spread(reference, row, steps, i, slots, columns, used)
        for i in range(count):
            for slot in range(used):
                steps[i, slot] -= steps[count, slot]
        _multiply(steps, used, grams[query])
        slots[columns[:used]] = -1


@compiled(inline="always")
def _spread(
    matrix: tuple[Array, Array, Array],
    row: int,
    steps: Array,
    step: int,
    slots: Array,
    columns: Array,
    used: int,
) -> int:
    """Copy a CSR row into a step, giving a slot to each new column. Returns the slots in use."""
    data, indices, indptr = matrix
    for at in range(indptr[row], indptr[row + 1]):
        column = indices[at]
        if slots[column] < 0:
            slots[column], columns[used], steps[:, used] = used, column, 0
            used += 1
        steps[step, slots[column]] += data[at]
    return used


@_compiled
def _multiply(steps: Array, width: int, gram: Array) -> None:
    for i in range(len(gram)):
        for j in range(i + 1):
            total = 0.0
            for column in range(width):
                total += steps[i, column] * steps[j, column]
            gram[i, j] = gram[j, i] = total
