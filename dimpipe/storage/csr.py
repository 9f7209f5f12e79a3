"""Sparse matrices in files. Compiled loops trust indices, so each read checks them."""

import math
from functools import partial
from itertools import pairwise

import numpy as np

from dimpipe.arrays.core import Array, DType, Matrix, Workspace, csr_view, unsigned
from dimpipe.errors import DataError
from dimpipe.storage.source import Loader, Source, Tile, check_matrix
from dimpipe.storage.stored import Stored

# A schedule allows for blocks of average fullness; each entry beyond that costs about this much.
_WORK_PER_ENTRY = 24


class CsrSource(Source):
    knows_entries = True

    def __init__(
        self, name: str, shape: tuple[int, int], data: Stored, indices: Stored, indptr: Array
    ) -> None:
        self.name, self.data, self.indices = name, data, indices
        self.dtype = np.dtype(np.float32) if data.dtype == np.float16 else data.dtype
        self.shape = check_matrix(name, shape, data.dtype)
        self.indptr = indptr.astype(np.int64)
        whole_numbers = indptr.dtype.kind in "iu" and indices.dtype.kind in "iu"
        if not whole_numbers or indptr.shape != (shape[0] + 1,) or indptr[0] != 0:
            raise damaged(name, "its index pointers do not suit its shape")
        entries = int(self.indptr[-1])
        if (np.diff(self.indptr) < 0).any() or entries > min(data.shape[0], indices.shape[0]):
            raise damaged(name, "its index pointers do not suit its entries")
        self.density = entries / (shape[0] * shape[1])
        self.chunk_shape, self.read_rate = (1, shape[1]), min(data.read_rate, indices.read_rate)
        self.resident_bytes = self.indptr.nbytes + data.resident_bytes + indices.resident_bytes

    def loader(self, tile: Tile) -> Loader:
        indptr = self.indptr[tile.rows.start : tile.rows.stop + 1]
        stored = (self.name, self.shape[1], self.dtype, self.data, self.indices)
        return partial(_read_rows, *stored, indptr, tile.columns)

    def row_entries(self) -> Array:
        return np.diff(self.indptr)

    def tile_bytes(self, rows: int, columns: int) -> int:
        """The memory to read the fullest run of so many rows, wherever it starts."""
        # The index pointers are sampled, about eight to a run.
        step = max(rows // 8, 1)
        marks = np.append(self.indptr[::step], self.indptr[-1])
        reach = math.ceil(rows / step)
        if step > 1:  # the run may start between two marks
            reach += 1
        reach = min(reach, len(marks) - 1)
        fullest = int((marks[reach:] - marks[:-reach]).max())
        beyond = max(fullest - rows * int(self.indptr[-1]) // self.shape[0], 0)
        entry = self.dtype.itemsize + self.indices.dtype.itemsize + 4
        decoding = self.data.decoding_bytes + self.indices.decoding_bytes
        return fullest * entry + beyond * _WORK_PER_ENTRY + decoding + 8 * self.shape[1]


def _read_rows(
    name: str,
    width: int,
    dtype: DType,
    data: Stored,
    indices: Stored,
    indptr: Array,
    columns: slice,
    workspace: Workspace,
) -> Matrix:
    start, stop = int(indptr[0]), int(indptr[-1])
    values = data.span(start, stop, workspace.inner(-1)).astype(dtype, copy=False)
    positions = indices.span(start, stop, workspace.inner(-2))
    # As unsigned, a negative index is too large. A small type is widened first, to make sure.
    checked = unsigned(positions) if positions.itemsize >= 4 else positions.astype(np.uint64)
    if len(positions) and checked.max() >= width:
        raise damaged(name, f"an index lies outside 0 to {width - 1:,}")
    small = max(width, stop - start) < 2**31
    positions = positions.astype(np.int32 if small else np.int64, copy=False)
    rows = csr_view(values, positions, indptr - start, width)
    if not _strictly_increasing(rows):
        rows = rows.copy()
        rows.sum_duplicates()
    return rows if columns.stop - columns.start == width else rows[:, columns]


def _strictly_increasing(rows: Matrix) -> bool:
    """Whether each row's indices are sorted and none is repeated."""
    falls = np.zeros(len(rows.indices) + 1, bool)
    np.less_equal(rows.indices[1:], rows.indices[:-1], out=falls[1:-1])
    falls[rows.indptr] = False
    return not falls.any()


def even_bands(indptr: Array, entries: int) -> list[slice]:
    """Bands of rows that each hold about so many entries."""
    cuts = np.searchsorted(indptr, np.arange(entries, indptr[-1], entries))
    return [slice(*edges) for edges in pairwise(np.unique([0, *cuts, len(indptr) - 1]).tolist())]


def damaged(name: str, cause: str) -> DataError:
    return DataError(f"{name} is not a valid sparse matrix: {cause}. Write the file again.")
