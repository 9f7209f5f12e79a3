"""The passes of which every method is made. A method gives a function of one block."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol, Self, TypeVar

from dask.task_spec import DataNode, Task, TaskRef

from dimpipe.core.block import Block
from dimpipe.core.budget import Footprint, schedule
from dimpipe.core.dataset import Dataset
from dimpipe.core.engine import Graph, capacity, execute
from dimpipe.core.graph import PassGraph, runs_of_tiles
from dimpipe.core.layout import arranged
from dimpipe.store.source import Axis


class Summary(Protocol):
    """Anything that absorbs the summary of later blocks with `+=`: moments, an array, a list."""

    def __iadd__(self, other: Any, /) -> Self: ...


S = TypeVar("S", bound=Summary)
Shared = TypeVar("Shared")
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def reduce_blocks(
    data: Dataset,
    summarize: Callable[[Block], S],
    footprint: Footprint,
    *,
    label: str,
    axis: Axis = Axis.ROWS,
) -> S:
    """Summarize every block and merge the summaries in order.

    `summarize` must return arrays of its own, not views of the block. If the layout does not allow
    reading along `axis` inside the budget, the data is first copied to scratch.
    """
    data = arranged(data, footprint, axis)
    plan = schedule(data, footprint, axis)
    graph = PassGraph(data, plan, runs_of_tiles(data, plan), partial(_fold, summarize))
    [summary] = graph.compute([graph.merged()], label)
    return summary


def _fold(summarize: Callable[[Block], S], blocks: Iterator[Block]) -> S | None:
    total: Any = None
    for block in blocks:
        if total is None:
            total = summarize(block)
        else:
            total += summarize(block)
    return total


def map_tasks(
    function: Callable[[Shared, Item], Outcome],
    shared: Shared,
    items: Sequence[Item],
    *,
    label: str,
    threads: int | None = None,
) -> list[Outcome]:
    """`function(shared, item)` for each item, in parallel. `shared` reaches each worker once.

    `threads` limits how many run at once in this process, for work that is heavy on memory.
    """
    if not items:
        return []
    token = uuid.uuid4().hex
    operands = f"operands-{token}"
    graph: Graph = {operands: DataNode(operands, shared)}
    keys = [(f"task-{token}", number) for number in range(len(items))]
    for key, item in zip(keys, items, strict=True):
        graph[key] = Task(key, function, TaskRef(operands), DataNode(None, item))
    return execute(graph, keys, milestones=keys, label=label, threads=threads or capacity().threads)
