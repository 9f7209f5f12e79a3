"""The passes of which every method is made. A method gives a function of one block."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol, Self, TypeVar

from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.fusing import filled_by_source
from dimpipe.engine.access import rechunked
from dimpipe.engine.executor import capacity
from dimpipe.engine.graph import block_tasks, pass_key, reads_by_task, run_pass
from dimpipe.engine.memory import Footprint, fits, schedule
from dimpipe.engine.tasks import journal_key, run_each
from dimpipe.storage.source import Axis

# Many summaries of this size fit in what the budget allows a thread for its stack and buffers.
_SMALL_SUMMARY = 2**18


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
    pure: bool = True,
) -> S:
    """Summarize every block and merge the summaries in order.

    `summarize` must return arrays of its own, not views of the block. If the layout does not allow
    reading along `axis` inside the budget, the data is first copied to scratch. If `summarize` has
    side effects, such as filling an array, say it is not `pure`: a resumed run then repeats it.
    """
    data = rechunked(data, footprint, axis)
    if axis is Axis.COLUMNS and fits(filled := filled_by_source(data), footprint, axis):
        data = filled
    plan = schedule(data, footprint, axis)
    # The weights are summed here, so that no worker has to read them all.
    totals = None if data.weighting is None else data.weighting.totals
    key = pass_key(data, plan, label, totals, summarize if pure else None)
    reads, fold = reads_by_task(data, plan), partial(_fold, summarize)
    tasks = block_tasks(data, plan, reads, fold, data.weighting)
    tasks.small = footprint.summary <= _SMALL_SUMMARY
    [summary] = run_pass(data, tasks, label, merge=True, key=key if pure else None)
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

    `threads` limits how many run at once in a process, for work that is heavy on memory.
    """
    threads = threads or capacity().threads
    return run_each(function, shared, items, threads, label, journal_key(function, shared, items))
