"""Passes that give back a dataset's rows: in memory, in a Zarr array, or as a lazy Dask array."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import zarr

from dimpipe.arrays.core import Array, DType, Matrix
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import TileRead
from dimpipe.engine.access import Access, access, rechunked
from dimpipe.engine.executor import current_client
from dimpipe.engine.graph import TaskReads, block_tasks, pass_key, row_reads, run_pass, task_edges
from dimpipe.engine.memory import Footprint, Schedule, schedule
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.sparse_rows import collect_csr, counts_first, sparse_footprint, write_csr
from dimpipe.engine.tasks import journal_key
from dimpipe.engine.writing import (
    ArraySpec,
    OutputArray,
    discard_with,
    open_output,
    scratch_group,
    scratch_output,
)
from dimpipe.errors import BudgetError
from dimpipe.storage.masks import true_rows
from dimpipe.storage.source import Axis, Source
from dimpipe.storage.zarr.source import rows_source
from dimpipe.storage.zarr.writing import CHUNK_BYTES, write_region

# A tile of more cells than this has left the processor's cache before its blocks are used.
_LARGE_BAND_CELLS = 2**23


def output_dtype(data: Dataset) -> DType:
    """The type of the rows once their shift and scale are applied."""
    edited = data.view.shift is not None or data.view.scale is not None
    return data.float_dtype if edited else data.dtype


def stays_sparse(data: Dataset) -> bool:
    return data.sparse and data.view.shift is None


def collect(data: Dataset, *, label: str = "transforming") -> Matrix:
    """All the rows in memory: CSR if they are sparse and unshifted, and otherwise dense."""
    dtype = output_dtype(data)
    if stays_sparse(data):
        return collect_csr(data, dtype, label)
    footprint = Footprint(cell=dtype.itemsize, densifies=True)
    axis = cheapest_access(data, footprint).axis
    rows = np.empty(data.shape, dtype)
    # Threads fill the array in place; workers have to send their parts.
    summarize = partial(_dense_part, dtype, rows if current_client() is None else None)
    parts = reduce_blocks(data, summarize, footprint, label=label, axis=axis, pure=False)
    for at, columns, values in parts:
        rows[at, columns] = values
    return rows


def _dense_part(dtype: DType, out: Array | None, block: Block) -> list[tuple[Any, Any, Array]]:
    if out is None:
        return [(block.rows, block.columns, block.dense(dtype).copy())]
    if isinstance(block.columns, slice):
        block.dense(dtype, out[block.rows, block.columns])
    else:
        out[block.rows, block.columns] = block.dense(dtype)
    return []


def cheapest_access(data: Dataset, footprint: Footprint) -> Access:
    """Plan a pass that can go either way: by rows, unless the chunks favour columns."""
    by_rows = access(data, footprint)
    if (by_rows.scratch or lies_by_columns(data.source)) and Axis.COLUMNS in data.axes:
        try:
            by_columns = access(data, footprint, Axis.COLUMNS)
        except BudgetError:
            return by_rows
        return by_rows if by_columns.scratch else by_columns
    return by_rows


def lies_by_columns(source: Source) -> bool:
    """Whether a band of chunks is large if it holds whole rows, and smaller if whole columns."""
    (rows, columns), (height, width) = source.shape, source.chunk_shape
    band = min(height, rows) * columns
    return source.density is None and band > max(rows * width, _LARGE_BAND_CELLS)


def spill(data: Dataset, label: str) -> Source:
    """Store the rows in a scratch array, which lasts as long as the source that is returned."""
    if stays_sparse(data):
        group, folder = scratch_group(journal_key("sparse rows"))
        write_csr(data, output_dtype(data), group, "X", label)
        source = rows_source(group["X"], data.name)
        discard_with(source, folder)
        return source
    bands = _Bands.of(data)
    output = scratch_output(bands.spec(), bands.key(), data.name)
    bands.write(output, label)
    return output.source


def write_rows(data: Dataset, group: zarr.Group, name: str) -> None:
    """Store the rows as a new array, or as a CSR group if they are sparse. Workers write them."""
    if stays_sparse(data):
        write_csr(data, output_dtype(data), group, name, "writing rows")
        return
    bands = _Bands.of(data)
    output = open_output(group, name, bands.spec(), bands.key(), str(group.store_path / name))
    bands.write(output, "writing rows")


def plan_writing(data: Dataset) -> Access:
    return access(data, sparse_footprint(data) if stays_sparse(data) else _writing_footprint(data))


def writing_passes(data: Dataset) -> int:
    return 2 if stays_sparse(data) and counts_first(data) else 1


def output_bytes(data: Dataset) -> int:
    """The size of the rows, in memory or on disk."""
    dense = data.shape[0] * data.shape[1] * output_dtype(data).itemsize
    if stays_sparse(data):  # an index for each value
        return max(round(2 * dense * (data.density or 0)), 1)
    return dense


def to_dask(data: Dataset) -> Any:
    """The rows as a Dask array, computed when it is."""
    import dask.array

    bands = _Bands.of(data)
    sparse, dtype = stays_sparse(data), output_dtype(data)
    runs = TaskReads(bands.count, lambda band: bands.reads(band, band + 1))
    tasks = block_tasks(bands.data, bands.plan, runs, partial(_stack, dtype, sparse))
    graph, leaves = replace(tasks, threads=bands.count).graph(0, bands.count)
    heights = np.diff([*range(0, data.shape[0], bands.length), data.shape[0]]).tolist()
    meta = (scipy.sparse.csr_array if sparse else np.empty)((0, 0), dtype=dtype)
    chunks = (tuple(heights), (data.shape[1],))
    return dask.array.Array(graph, leaves[0][0], chunks, meta=meta)


def _stack(dtype: DType, sparse: bool, blocks: Iterator[Block]) -> Matrix:
    if sparse:
        return scipy.sparse.vstack([block.values(dtype) for block in blocks], format="csr")
    return np.concatenate([block.dense(dtype).copy() for block in blocks])


def _writing_footprint(data: Dataset) -> Footprint:
    itemsize = output_dtype(data).itemsize
    row = data.shape[1] * itemsize
    chunk = min(max(CHUNK_BYTES, row), data.shape[0] * row)
    # The band being filled, and Zarr's copies of it.
    return Footprint(cell=itemsize, thread=4 * chunk, densifies=True)


@dataclass(frozen=True)
class _Bands:
    """The rows in bands of equal length, each the size of a chunk."""

    data: Dataset
    plan: Schedule
    length: int
    starts: Array
    """The source row at which each band starts, and the one at which the last ends."""

    @classmethod
    def of(cls, data: Dataset) -> "_Bands":
        footprint = _writing_footprint(data)
        data = rechunked(data, footprint, Axis.ROWS)
        plan = schedule(data, footprint)
        rows, width = data.shape
        longest = max(CHUNK_BYTES // (width * output_dtype(data).itemsize), 1)
        # If it can, a band holds whole tiles, and is short enough for every task to get one.
        tiles = min(longest, rows // plan.tasks + plan.tile_length // 2) // plan.tile_length
        length = min(max(tiles, 1) * plan.tile_length, longest, rows)
        starts = np.arange(0, rows, length)
        if data.keep is not None:
            starts = true_rows(data.keep)[starts]
        return cls(data, plan, length, np.append(starts, data.source.shape[0]))

    @property
    def count(self) -> int:
        return len(self.starts) - 1

    def reads(self, first: int, last: int) -> list[TileRead]:
        start, stop = int(self.starts[first]), int(self.starts[last])
        return row_reads(self.data, self.plan, start, stop, first * self.length)

    def spec(self) -> ArraySpec:
        data, chunks = self.data, (self.length, self.data.shape[1])
        return ArraySpec(data.shape, output_dtype(data), chunks, compress=data.sparse)

    def key(self) -> str | None:
        return pass_key(self.data, self.plan, self.length)

    def write(self, output: OutputArray, label: str) -> None:
        """Write the bands that are not there yet."""
        missing = np.flatnonzero(~output.written[:, 0])
        edges = task_edges(self.data, self.plan, len(missing))

        def reads(task: int) -> list[TileRead]:
            bands = missing[edges[task] : edges[task + 1]]
            stretches = np.split(bands, np.flatnonzero(np.diff(bands) > 1) + 1)
            return [read for run in stretches for read in self.reads(int(run[0]), int(run[-1]) + 1)]

        runs, consume = TaskReads(len(edges) - 1, reads), partial(_write_bands, output.array)
        run_pass(self.data, block_tasks(self.data, self.plan, runs, consume), label)
        output.confirm()


def _write_bands(array: zarr.Array[Any], blocks: Iterator[Block]) -> None:
    """Gather consecutive blocks into whole chunks, and write each when it is full."""
    band = np.empty(array.chunks, array.dtype)
    for block in blocks:
        values, row = block.dense(array.dtype), block.rows.start
        while len(values):
            filled = row % len(band)
            count = min(len(values), len(band) - filled)
            band[filled : filled + count] = values[:count]
            values, row = values[count:], row + count
            if row % len(band) == 0 or row == array.shape[0]:
                region = slice(row - filled - count, row), slice(0, array.shape[1])
                write_region(array, region, band[: filled + count])
