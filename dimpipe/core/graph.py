"""Builds the Dask graph of a pass: tasks that each read a run of pieces, and a tree of merges."""

import copy
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from dask.task_spec import DataNode, List, Task, TaskRef

from dimpipe.core.block import Block
from dimpipe.core.budget import Schedule
from dimpipe.core.dataset import Dataset
from dimpipe.core.engine import Graph, execute
from dimpipe.core.recipe import BadValueError, Piece, Recipe
from dimpipe.core.session import current
from dimpipe.numerics.arrays import Matrix, Workspace
from dimpipe.store.lazy import DaskSource, loader_of_blocks
from dimpipe.store.source import Axis, Loader, Source, Tile

Consumer = Callable[[Iterator[Block]], Any]
"""What a task does with its run of blocks."""


@dataclass(frozen=True, eq=False)
class _Work:
    """What every task of a pass shares."""

    recipe: Recipe
    consume: Consumer
    idle: list[Workspace] = field(default_factory=list)
    """Buffers that finished tasks leave for the next."""

    def __reduce__(self) -> tuple[type, tuple[Recipe, Consumer]]:
        return type(self), (self.recipe, self.consume)


class PassGraph:
    """Each leaf hands its blocks, in order, to `consume`."""

    def __init__(
        self, data: Dataset, plan: Schedule, runs: Sequence[list[Piece]], consume: Consumer
    ) -> None:
        self.data, self.plan = data, plan
        self.token = uuid.uuid4().hex
        recipe = Recipe(
            data.stages, data.view, plan.axis, plan.block_length, data.source in data.finite
        )
        shared = f"operands-{self.token}"
        self.graph = _graph_of(data.source) | {shared: DataNode(shared, _Work(recipe, consume))}
        self.leaves = [(f"blocks-{self.token}", number, 0) for number in range(len(runs))]
        for key, run in zip(self.leaves, runs, strict=True):
            loaders = List(*(_loader(data.source, piece.tile) for piece in run))
            self.graph[key] = Task(key, _run, TaskRef(shared), DataNode(None, run), loaders)

    def merged(self) -> Any:
        """Add a fixed binary tree over the leaves, so that sums repeat bit for bit."""
        level: list[Any] = self.leaves
        while len(level) > 1:
            parents = []
            for left, right in zip(level[::2], level[1::2], strict=False):
                key = (f"merge-{self.token}", len(self.graph))
                self.graph[key] = Task(key, _merge, TaskRef(left), TaskRef(right))
                parents.append(key)
            level = parents + level[2 * len(parents) :]
        return level[0]

    def compute(self, wanted: Sequence[Any], label: str) -> list[Any]:
        try:
            results = _execute_pass(self.graph, wanted, self.leaves, label, self.plan.threads)
        except BadValueError as bad:
            raise self.data.explain(bad) from None
        view = self.data.stages[0].view if self.data.stages else self.data.view
        if self.data.keep is None and view.columns is None and not view.allow_missing:
            self.data.finite.add(self.data.source)
        return results


def map_tiles(
    source: Source,
    tiles: Sequence[Tile],
    function: Callable[[Tile, Matrix], Any],
    threads: int,
    label: str,
) -> list[Any]:
    """A pass over stored values as they are, unchecked: `function(tile, values)` for each tile."""
    token, graph = uuid.uuid4().hex, _graph_of(source)
    keys = [(f"tile-{token}", number) for number in range(len(tiles))]
    for key, tile in zip(keys, tiles, strict=True):
        graph[key] = Task(key, _visit, function, tile, _loader(source, tile))
    return _execute_pass(graph, keys, keys, label, threads)


def _visit(function: Callable[[Tile, Matrix], Any], tile: Tile, loader: Loader) -> Any:
    return function(tile, loader(Workspace()))


def _execute_pass(
    graph: Graph, wanted: Sequence[Any], leaves: Sequence[Any], label: str, threads: int
) -> list[Any]:
    passes = current().passes
    passes.append(label)
    numbered = f"pass {len(passes)}, {label}"
    return execute(graph, wanted, milestones=leaves, label=numbered, threads=threads)


def _graph_of(source: Source) -> Graph:
    return source.graph() if isinstance(source, DaskSource) else {}


def _loader(source: Source, tile: Tile) -> Any:
    if not isinstance(source, DaskSource):
        return DataNode(None, source.loader(tile))
    keys, inner = source.blocks_under(tile)
    blocks = List(*(List(*map(TaskRef, band)) for band in keys))
    return Task(None, loader_of_blocks, blocks, inner)


def _run(work: _Work, pieces: list[Piece], loaders: list[Loader]) -> Any:
    try:
        workspace = work.idle.pop()
    except IndexError:
        workspace = Workspace()
    blocks = (
        block
        for piece, loader in zip(pieces, loaders, strict=True)
        for block in work.recipe.blocks(piece, loader, workspace)
    )
    # Overflow is found by looking at results; a warning from a worker would name nothing.
    with np.errstate(over="ignore", invalid="ignore"):
        outcome = work.consume(blocks)
    work.idle.append(workspace)
    return outcome


def _merge(left: Any, right: Any) -> Any:
    if left is None or right is None:
        return right if left is None else left
    # Dask may run a task twice, so its inputs must stay as they are.
    total = copy.copy(left) if isinstance(left, list) else copy.deepcopy(left)
    with np.errstate(over="ignore", invalid="ignore"):
        total += right
    return total


def runs_of_tiles(data: Dataset, plan: Schedule) -> list[list[Piece]]:
    """Every tile that holds wanted values, shared evenly among the tasks."""
    rows, width = data.source.shape
    if plan.axis is Axis.ROWS:
        pieces = row_pieces(data, plan, 0, rows, first_row=0)
    else:
        length, chosen = plan.tile_length, data.view.columns
        bands = (
            range(-(-width // length)) if chosen is None else np.unique(chosen // length).tolist()
        )
        spans = (slice(band * length, min((band + 1) * length, width)) for band in bands)
        pieces = [Piece(Tile(slice(0, rows), span), 0, data.keep) for span in spans]
    return [pieces[start:stop] for start, stop in task_spans(data, plan, len(pieces))]


def task_spans(data: Dataset, plan: Schedule, count: int) -> Iterator[tuple[int, int]]:
    # Dask computes all of a task's inputs first, so blocks of a Dask array go one to a task.
    tasks = count if isinstance(data.source, DaskSource) else min(plan.tasks, count)
    return pairwise(count * task // tasks for task in range(tasks + 1))


def row_pieces(data: Dataset, plan: Schedule, start: int, stop: int, first_row: int) -> list[Piece]:
    """Reads of the source's rows `start` to `stop`, cut where its chunks end."""
    length, columns = plan.tile_length, slice(0, data.source.shape[1])
    pieces = []
    for low, high in pairwise(data.source.cuts(start, stop, length)):
        keep = None if data.keep is None else data.keep[low:high]
        count = high - low if keep is None else int(np.count_nonzero(keep))
        if count:
            pieces.append(Piece(Tile(slice(low, high), columns), first_row, keep))
        first_row += count
    return pieces
