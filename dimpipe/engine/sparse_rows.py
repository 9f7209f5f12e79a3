"""Gathers sparse rows in memory, or writes them as AnnData does: `data`, `indices` and `indptr`.

A worker must know where each row's entries go. Most steps leave the stored cells where they are,
so the source's own index pointers are tried first; otherwise a pass counts the entries.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import zarr

from dimpipe.arrays.core import Array, DType, Matrix, csr_view, row_range
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import TileRead
from dimpipe.engine.executor import current_client
from dimpipe.engine.graph import TaskReads, block_tasks, pass_key, row_reads, run_pass, task_edges
from dimpipe.engine.memory import Footprint, schedule
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.writing import ArraySpec, open_output
from dimpipe.errors import DataError
from dimpipe.storage.zarr.writing import save_array, write_region

# Every read decodes whole chunks, so one should hold no more entries than a block does.
CHUNK_ENTRIES = 2**18
_ENCODING = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0"}


def sparse_footprint(data: Dataset) -> Footprint:
    # A chunk of values and of indices, with Zarr's copies; a count, a pointer and a source row.
    return Footprint(thread=4 * 16 * CHUNK_ENTRIES, held=24 * data.shape[0])


def counts_first(data: Dataset) -> bool:
    """Whether writing is expected to take a second pass, which counts the entries of each row."""
    return _chooses_columns(data) or not data.source.knows_entries


def collect_csr(data: Dataset, dtype: DType, label: str) -> Matrix:
    """Threads fill the arrays in place if they can. Otherwise their parts are joined."""
    if current_client() is None and not counts_first(data):
        indptr = _source_pointers(data)
        index_dtype = scipy.sparse.get_index_dtype(maxval=max(indptr[-1], *data.shape))
        values, indices = np.empty(indptr[-1], dtype), np.empty(indptr[-1], index_dtype)
        rows = csr_view(values, indices, indptr, data.shape[1])
        if all(reduce_blocks(data, partial(_fill, rows), Footprint(), label=label, pure=False)):
            return rows
        del rows, values, indices
    parts = reduce_blocks(data, partial(_part, dtype), Footprint(), label=label, pure=False)
    return scipy.sparse.vstack(parts, format="csr")


def _fill(rows: Matrix, block: Block) -> list[bool]:
    """False if the block does not have the pointers of its place."""
    place = row_range(rows, block.rows.start, block.rows.stop)
    if not np.array_equal(block.raw.indptr, place.indptr):
        return [False]
    values = block.raw if block.scale is None else block.values(rows.dtype)
    place.data[:], place.indices[:] = values.data[: values.nnz], values.indices[: values.nnz]
    return [True]


def _part(dtype: DType, block: Block) -> list[Matrix]:
    return [block.values(dtype)]


def write_csr(data: Dataset, dtype: DType, parent: zarr.Group, name: str, label: str) -> None:
    group = parent.require_group(name)
    group.update_attributes(_ENCODING | {"shape": list(data.shape)})
    if not counts_first(data):
        indptr = _source_pointers(data)
        if indptr[-1] and _write_entries(data, dtype, group, indptr, label):
            return
    parts = reduce_blocks(data, _row_entries, sparse_footprint(data), label="counting entries")
    indptr = _pointers(np.concatenate(parts))
    del parts
    if not _write_entries(data, dtype, group, indptr, label):
        raise DataError(f"{data.name} changed while it was being read. Run the command again.")


def _chooses_columns(data: Dataset) -> bool:
    views = [*(stage.view for stage in data.stages), data.view]
    return any(view.columns is not None for view in views)


def _row_entries(block: Block) -> list[Array]:
    return [np.diff(block.raw.indptr)]


def _source_pointers(data: Dataset) -> Array:
    counts = data.source.row_entries()
    return _pointers(counts if data.keep is None else counts[data.keep])


def _pointers(counts: Array) -> Array:
    indptr = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=indptr[1:])
    return indptr


def _write_entries(
    data: Dataset, dtype: DType, group: zarr.Group, indptr: Array, label: str
) -> bool:
    """Write the chunks that are not there yet. False if the rows do not have these pointers."""
    plan, total = schedule(data, sparse_footprint(data)), int(indptr[-1])
    length, key = max(min(CHUNK_ENTRIES, total), 1), pass_key(data, plan, indptr, CHUNK_ENTRIES)
    index_dtype = np.dtype(np.int32 if data.shape[1] < 2**31 else np.int64)
    values, indices = (
        open_output(group, name, ArraySpec((total,), kind, (length,), ("entry",)), key, data.name)
        for name, kind in (("data", dtype), ("indices", index_dtype))
    )
    missing = np.flatnonzero(~(values.written & indices.written))
    edges = task_edges(data, plan, len(missing))
    kept = range(data.shape[0]) if data.keep is None else np.flatnonzero(data.keep)

    def reads(task: int) -> list[TileRead]:
        chunks, found = missing[edges[task] : edges[task + 1]], []
        for run in np.split(chunks, np.flatnonzero(np.diff(chunks) > 1) + 1):
            # Rows that only touch the run are read too, so that empty ones are checked as well.
            first = max(int(np.searchsorted(indptr, run[0] * length)) - 1, 0)
            last = min(int(np.searchsorted(indptr, (run[-1] + 1) * length, "right")), len(kept))
            found += row_reads(data, plan, int(kept[first]), int(kept[last - 1]) + 1, first)
        return found

    write = partial(_write_chunks, (values.array, indices.array), indptr, _chooses_columns(data))
    tasks = block_tasks(data, plan, TaskReads(len(edges) - 1, reads), write)
    if not all(run_pass(data, tasks, label)):
        return False
    values.confirm()
    indices.confirm()
    save_array(group, "indptr", indptr, ("edge",))
    return True


def _write_chunks(
    arrays: tuple[zarr.Array[Any], ...], indptr: Array, sort: bool, blocks: Iterator[Block]
) -> bool:
    writers = [_ChunkWriter(array, np.empty(array.chunks, array.dtype)) for array in arrays]
    for block in blocks:
        pointers = indptr[block.rows.start : block.rows.stop + 1]
        if not np.array_equal(block.raw.indptr, pointers - pointers[0]):
            return False
        rows = block.values(arrays[0].dtype) if sort or block.scale is not None else block.raw
        if sort:
            rows.sort_indices()
        for writer, part in zip(writers, (rows.data, rows.indices), strict=True):
            writer.add(int(pointers[0]), part[: rows.nnz])
    return True


@dataclass
class _ChunkWriter:
    """Gathers consecutive entries, and writes each chunk that it has seen from start to end."""

    array: zarr.Array[Any]
    chunk: Array
    position: int = 0
    """The next entry that it needs."""

    def add(self, start: int, values: Array) -> None:
        length, stop = len(self.chunk), start + len(values)
        if start > self.position:  # the chunk under way is another task's
            self.position = -(-start // length) * length
        while self.position < stop:
            filled = self.position % length
            count = min(stop - self.position, length - filled)
            self.chunk[filled : filled + count] = values[self.position - start :][:count]
            self.position += count
            if filled + count == length or self.position == self.array.shape[0]:
                region = (slice(self.position - filled - count, self.position),)
                write_region(self.array, region, self.chunk[: filled + count])
