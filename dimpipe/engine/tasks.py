"""Runs the tasks of a pass in waves, merging their results and keeping the journal.

A wave is one Dask graph. Waves keep graphs small however large the data, and between two of them
a long pass can save a checkpoint of a few summaries. Summaries merge in one fixed binary tree,
wherever the waves are cut, so a result repeats bit for bit.
"""

import copy
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from dask.task_spec import DataNode, List, Task, TaskRef

from dimpipe.engine.executor import Graph, current_client, execute, slots
from dimpipe.engine.journal import Checkpoint
from dimpipe.engine.operands import Operands, packed_for_cluster
from dimpipe.engine.progress import Advance
from dimpipe.engine.session import current

_LARGEST_WAVE = 4096
# A task costs the scheduler far more than merging this many small summaries costs a worker.
_MERGED_AT_ONCE = 16
# With a journal, a wave should last a quarter of the run so far, within these limits in seconds.
_SHORTEST_WAVE, _LONGEST_WAVE = 5.0, 30.0


@dataclass(eq=False)
class Tasks:
    """`function(operands, *arguments(number))` for each number up to `count`."""

    function: Callable[..., Any]
    operands: Any
    arguments: Callable[[int], Sequence[Any]]
    count: int
    threads: int
    upstream: Graph = field(default_factory=dict)
    """The graph of a Dask array to whose blocks the arguments refer."""
    brief: bool = False
    """Known to be too short to be worth cutting into waves."""
    small: bool = False
    """Whether the results are so small that a worker may hold many, to merge them in one task."""

    def graph(self, start: int, stop: int, client: Any = None) -> tuple[Graph, list[Any]]:
        """The graph of these tasks, and their keys."""
        operands, large = Operands(self.operands, self.threads), list[Any]()
        if client is not None:
            operands, large = packed_for_cluster(self.operands, self.threads, client)
        token = uuid.uuid4().hex
        shared = f"operands-{token}"
        graph = self.upstream | {shared: DataNode(shared, operands)}
        leaves = [(f"task-{token}", number, 0) for number in range(start, stop)]
        common = self.function, TaskRef(shared), List(*(TaskRef(future.key) for future in large))
        for key in leaves:
            # `_data_producer` makes Dask spread them, not run them all where the operands are.
            graph[key] = Task(key, _call, *common, *self.arguments(key[1]), _data_producer=True)
        return graph, leaves


def _call(function: Callable[..., Any], shared: Operands, large: list[Any], *arguments: Any) -> Any:
    with shared.running:
        return function(shared.value(large), *arguments)


def run_tasks(
    tasks: Tasks, label: str, *, merge: bool = False, key: str | None = None, reads: bool = True
) -> list[Any]:
    """Each task's result, or with `merge` their one sum. With a `key`, it is journaled.

    `reads` says that this is a pass over data, to be counted.
    """
    session, started = current(), time.monotonic()
    journal = session.journal if key else None
    state = journal.recall(key) if journal else Checkpoint()
    if state.done == tasks.count:
        return state.results
    if reads:
        session.passes.append(label)
    title = f"pass {len(session.passes)}, {label}" if reads else label
    with session.progress.track(title, tasks.count, state.done) as advance:
        while state.done < tasks.count:
            size = _wave_size(tasks, label, journaled=journal is not None)
            stop, begun = min(state.done + size, tasks.count), time.monotonic()
            count = stop - state.done
            _run_wave(tasks, state, stop, merge, advance)
            session.task_rates[label] = count / (time.monotonic() - begun + 1e-6)
            if journal and key and stop < tasks.count:
                journal.save_checkpoint(key, state)
    while merge and len(state.results) > 1:
        _merge_last_two(state.results)
    if journal and key:
        journal.save_result(key, state, time.monotonic() - started)
    return state.results


def run_each(
    function: Callable[[Any, Any], Any],
    shared: Any,
    items: Sequence[Any],
    threads: int,
    label: str,
    key: str | None = None,
) -> list[Any]:
    """`function(shared, item)` for each item, as work that is no pass over the data."""
    tasks = Tasks(function, shared, lambda at: [DataNode(None, items[at])], len(items), threads)
    return run_tasks(tasks, label, key=key, reads=False)


def _wave_size(tasks: Tasks, label: str, *, journaled: bool) -> int:
    """How many tasks go in the next wave."""
    session = current()
    if tasks.upstream:  # each wave would compute again whatever the Dask array's blocks share
        return tasks.count
    width = slots(tasks.threads)
    largest = max(_LARGEST_WAVE, 8 * width)
    if session.journal is None or not journaled or tasks.brief:
        return largest
    if label not in session.task_rates:
        return 2 * width
    seconds = min(max(session.journal.seconds / 4, _SHORTEST_WAVE), _LONGEST_WAVE)
    rounds = max(round(session.task_rates[label] * seconds / width), 1)
    return min(rounds * width, largest)


def _run_wave(tasks: Tasks, state: Checkpoint, stop: int, merge: bool, advance: Advance) -> None:
    start = state.done
    client = current_client()
    graph, leaves = tasks.graph(start, stop, client)
    if not merge:
        state.results += execute(graph, leaves, leaves, tasks.threads, advance)
        state.done = stop
        return
    spans = _subtrees(start, stop)
    # A cluster may run a task twice, so there its inputs must stay as they are.
    add = _merged if client is None else _merged_copy
    width = _MERGED_AT_ONCE if client is not None and tasks.small else 2
    roots = [
        _add_tree(graph, leaves[low - start : high - start], add, width) for low, high in spans
    ]
    summaries = execute(graph, roots, leaves, tasks.threads, advance)
    for _, high in spans:
        state.results.append(summaries.pop(0))
        # Only the roots of whole subtrees remain: one for each set bit in the count of tasks done.
        while len(state.results) > high.bit_count():
            _merge_last_two(state.results)
    state.done = stop


def _subtrees(start: int, stop: int) -> list[tuple[int, int]]:
    """The fewest whole subtrees of the fixed tree that cover these tasks."""
    spans = []
    while start < stop:
        size = 1 << ((stop - start).bit_length() - 1)
        size = min(size, start & -start) if start else size
        spans.append((start, start + size))
        start += size
    return spans


def _add_tree(graph: Graph, leaves: list[Any], add: Callable[[Any, Any], Any], width: int) -> Any:
    """Add the tasks that merge these leaves, `width` at a time, and return the root's key."""
    _, first, _ = leaves[0]
    name, size = leaves[0][0].replace("task", "merge"), 1
    while len(leaves) > 1:
        groups = [leaves[at : at + width] for at in range(0, len(leaves), width)]
        size *= len(groups[0])
        leaves = [(name, first + size * at, size) for at in range(len(groups))]
        for key, group in zip(leaves, groups, strict=True):
            graph[key] = Task(key, _merged_in_pairs, add, *map(TaskRef, group))
    return leaves[0]


def _merged_in_pairs(add: Callable[[Any, Any], Any], *summaries: Any) -> Any:
    """The root of the fixed tree over these summaries, whose number is a power of two."""
    while len(summaries) > 1:
        summaries = tuple(map(add, summaries[::2], summaries[1::2]))
    return summaries[0]


def _merged_copy(left: Any, right: Any) -> Any:
    return _merged(copy.copy(left) if isinstance(left, list) else copy.deepcopy(left), right)


def _merge_last_two(summaries: list[Any]) -> None:
    right = summaries.pop()
    summaries[-1] = _merged_copy(summaries[-1], right)


def _merged(left: Any, right: Any) -> Any:
    """`left += right`. A task whose rows were all filtered out has None for its summary."""
    if left is None or right is None:
        return right if left is None else left
    with np.errstate(over="ignore", invalid="ignore"):
        left += right
    return left


def journal_key(*work: Any) -> str | None:
    """The key of the next piece of work, if this run has a journal."""
    journal = current().journal
    return journal.next_key(work) if journal else None
