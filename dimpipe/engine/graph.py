"""Cuts a dataset into tasks, each of which reads a run of tiles and hands their blocks on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any
from weakref import WeakSet

import dask
import numpy as np
from dask.task_spec import DataNode, List, Task, TaskRef

from dimpipe.arrays.core import Array, Matrix, Workspace
from dimpipe.data.bad_values import BadValueError
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import BlockReader, TileRead
from dimpipe.data.fusing import with_fused_edits
from dimpipe.data.weighting import Weighting
from dimpipe.engine.ahead import read_ahead
from dimpipe.engine.executor import Graph
from dimpipe.engine.memory import Schedule
from dimpipe.engine.tasks import Tasks, journal_key, run_tasks
from dimpipe.storage.calls import Calls
from dimpipe.storage.dask_source import DaskSource, loader_of_blocks
from dimpipe.storage.flat import narrowed
from dimpipe.storage.labels import GRAIN, StoredLabels
from dimpipe.storage.source import Axis, Loader, Source, Tile

Consumer = Callable[[Iterator[Block]], Any]
"""What a task does with its run of blocks."""

# A row filter splits a read into at most about this many parts, to skip chunks between them.
_MOST_PARTS_OF_A_TILE = 16

# Sources in which a pass has found every value finite, so that later passes need not check.
_ALL_FINITE: WeakSet[Source] = WeakSet()


@dataclass(frozen=True)
class TaskReads:
    """The tiles that each of `count` tasks reads. There may be millions, so they come on demand."""

    count: int
    of_task: Callable[[int], list[TileRead]]


@dataclass(frozen=True, eq=False)
class _Work:
    """What the tasks of a pass share."""

    reader: BlockReader
    consume: Consumer
    ahead: int
    idle: list[Workspace] = field(default_factory=list)
    """Buffers that finished tasks leave for the next."""

    def __reduce__(self) -> tuple[type, tuple[BlockReader, Consumer, int]]:
        return type(self), (self.reader, self.consume, self.ahead)


def block_tasks(
    data: Dataset,
    plan: Schedule,
    runs: TaskReads,
    consume: Consumer,
    weighting: Weighting | None = None,
) -> Tasks:
    """Tasks that each read their tiles and give `consume` the blocks, with any weights."""

    def arguments(number: int) -> tuple[Any, Any]:
        run = runs.of_task(number)
        return DataNode(None, run), List(*(_loader(source, read.tile) for read in run))

    source = narrowed(data.source, data.first_view.columns)
    never_infinite = isinstance(data.source, Calls) and data.first_view.allow_missing
    checked = never_infinite or data.source.finite or data.source in _ALL_FINITE
    edits = data.stages, data.view, plan.axis, plan.block_length
    reader = with_fused_edits(BlockReader(*edits, checked, weighting, _lazy_filter(data)), data)
    work, upstream = _Work(reader, consume, plan.ahead), _graph_of(data.source)
    return Tasks(_run, work, arguments, runs.count, plan.threads, upstream, plan.brief)


def _lazy_filter(data: Dataset) -> StoredLabels | None:
    """The row filter, if it is one that each task reads for itself."""
    return data.keep if isinstance(data.keep, StoredLabels) else None


def pass_key(data: Dataset, plan: Schedule, *work: Any) -> str | None:
    """The journal's key for doing this work on this data, cut up in this way."""
    cuts = plan.axis, plan.tile_length, plan.block_length, plan.tasks
    return journal_key(data.source, data.keep, data.stages, data.view, cuts, work)


def run_pass(
    data: Dataset, tasks: Tasks, label: str, *, merge: bool = False, key: str | None = None
) -> list[Any]:
    """`run_tasks`, with a bad value put in the user's terms."""
    try:
        results = run_tasks(tasks, label, merge=merge, key=key)
    except BadValueError as bad:
        raise bad.explained(data.source, data.stored_names()) from None
    # A pass that writes, and so does not merge, skips the rows that a resumed run finds written.
    views = [*(stage.view for stage in data.stages), data.view]
    saw_everything = merge and data.keep is None and all(one.columns is None for one in views)
    if saw_everything and not views[0].allow_missing:
        _ALL_FINITE.add(data.source)
    return results


def _run(work: _Work, reads: list[TileRead], loaders: list[Loader]) -> Any:
    try:
        workspace = work.idle.pop()
    except IndexError:
        workspace = Workspace()
    started = read_ahead(loaders, work.ahead, workspace)
    blocks = (
        block
        for read, loader in zip(reads, started, strict=True)
        for block in work.reader.blocks(read, loader, workspace)
    )
    # Overflow is found by looking at results; a warning from a worker would name nothing.
    with closing(started), np.errstate(over="ignore", invalid="ignore"):
        outcome = work.consume(blocks)
    work.idle.append(workspace)
    return outcome


def map_tiles(
    source: Source,
    tiles: Sequence[Tile],
    function: Callable[[Tile, Matrix], Any],
    threads: int,
    label: str,
) -> list[Any]:
    """A pass over stored values as they are, unchecked: `function(tile, values)` for each tile."""

    def arguments(number: int) -> tuple[Tile, Any]:
        return tiles[number], _loader(source, tiles[number])

    return run_tasks(
        Tasks(_visit, function, arguments, len(tiles), threads, _graph_of(source)), label
    )


def _visit(function: Callable[[Tile, Matrix], Any], tile: Tile, loader: Loader) -> Any:
    return function(tile, loader(Workspace()))


def _graph_of(source: Source) -> Graph:
    """The graph that computes the source's blocks, if it is a Dask array."""
    if not isinstance(source, DaskSource):
        return {}
    [optimized] = dask.optimize(source.array)
    return dict(optimized.__dask_graph__())


def _loader(source: Source, tile: Tile) -> Any:
    if not isinstance(source, DaskSource):
        return DataNode(None, source.loader(tile))
    keys, inner, shape = source.blocks_under(tile)
    blocks = List(*(List(*map(TaskRef, band)) for band in keys))
    return Task(None, loader_of_blocks, blocks, inner, shape)


def reads_by_task(data: Dataset, plan: Schedule) -> TaskReads:
    """Every tile that holds wanted values, shared evenly among the tasks."""
    if plan.axis is Axis.COLUMNS:
        reads = _column_reads(data, plan.tile_length)
        edges = task_edges(data, plan, len(reads))
        return TaskReads(len(edges) - 1, lambda task: reads[edges[task] : edges[task + 1]])
    rows, length = data.source.shape[0], plan.tile_length
    if data.keep is None:
        edges = [min(edge * length, rows) for edge in task_edges(data, plan, -(-rows // length))]
        if data.source.remote:  # two tasks would each fetch a file or a row group that they shared
            ends = (data.source.cuts(at - 1, min(at + length, rows), length) for at in edges[1:-1])
            edges = sorted({0, *(cuts[1] for cuts in ends), rows})
        first_rows = edges
    else:
        # Only tiles that hold kept rows are shared out, or a few tasks might get them all.
        counts = _kept_between(data.keep, np.array([*range(0, rows, length), rows]))
        filled = np.flatnonzero(counts)
        firsts = filled[task_edges(data, plan, len(filled))[:-1]]
        edges = [*(firsts * length).tolist(), rows]
        first_rows = (np.cumsum(counts) - counts)[firsts].tolist()
    return TaskReads(
        len(edges) - 1,
        lambda task: row_reads(data, plan, edges[task], edges[task + 1], first_rows[task]),
    )


def _column_reads(data: Dataset, length: int) -> list[TileRead]:
    """The bands of `length` columns that hold any of the dataset's columns."""
    rows, width = data.source.shape
    starts = (np.unique(data.stored_columns() // length) * length).tolist()
    tiles = (Tile(slice(0, rows), slice(start, min(start + length, width))) for start in starts)
    keep = data.keep if _lazy_filter(data) is None else None
    return [TileRead(tile, 0, keep) for tile in tiles]


def task_edges(data: Dataset, plan: Schedule, count: int) -> list[int]:
    """Where each task starts among `count` units of work, and where the last one ends."""
    # Dask computes all of a task's inputs first, so blocks of a Dask array go one to a task.
    tasks = count if isinstance(data.source, DaskSource) else min(plan.tasks, count)
    return [count * task // max(tasks, 1) for task in range(tasks + 1)]


def row_reads(
    data: Dataset, plan: Schedule, start: int, stop: int, first_row: int
) -> list[TileRead]:
    """Reads of the source's rows `start` to `stop`, cut where its chunks end."""
    columns, reads = slice(0, data.source.shape[1]), []
    for tile in pairwise(data.source.cuts(start, stop, plan.tile_length)):
        for low, high in (
            [tile] if data.keep is None else _kept_chunks(data.source, data.keep, *tile)
        ):
            keep = data.keep[low:high] if isinstance(data.keep, np.ndarray) else None
            count = high - low if keep is None else int(np.count_nonzero(keep))
            # A filter copies the values, so it is left out where it would keep them all.
            keep = None if count == high - low else keep
            reads.append(TileRead(Tile(slice(low, high), columns), first_row, keep))
            first_row += count
    return reads


def _kept_chunks(source: Source, keep: Array, start: int, stop: int) -> list[tuple[int, int]]:
    """The runs of chunks between these rows that hold any kept row."""
    chunk = source.chunk_shape[0]
    length = max((stop - start) // _MOST_PARTS_OF_A_TILE // chunk, 1) * chunk
    cuts = np.array(source.cuts(start, stop, length))
    filled = _kept_between(keep, cuts) > 0
    ends = cuts[np.flatnonzero(np.diff(filled, prepend=False, append=False))].tolist()
    return list(zip(ends[::2], ends[1::2], strict=True))


def _kept_between(keep: Any, cuts: Array) -> Array:
    """The kept rows between each two cuts; for a lazy mask, those of the grains under them."""
    if isinstance(keep, StoredLabels):
        return keep.true_before[-(-cuts[1:] // GRAIN)] - keep.true_before[cuts[:-1] // GRAIN]
    return np.array([np.count_nonzero(keep[low:high]) for low, high in pairwise(cuts.tolist())])
