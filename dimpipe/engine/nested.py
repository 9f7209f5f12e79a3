"""Runs functions that make passes of their own, such as the fits of a cross-validation.

On small data, a pass is too few tasks to keep the threads busy. The functions then run side by
side, each on one thread and in a share of the budget. On large data they run one after another,
and each pass uses every thread.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access
from dimpipe.engine.executor import capacity
from dimpipe.engine.memory import standing_bytes
from dimpipe.engine.passes import map_tasks
from dimpipe.engine.persist import persist_source
from dimpipe.engine.progress import Silent
from dimpipe.engine.session import Capacity, Session, current, using
from dimpipe.errors import BudgetError
from dimpipe.storage.dask_source import DaskSource
from dimpipe.units import MB

# Above this, a pass over stored rows spreads well and is worth resuming by itself.
_SMALL_STORED_BYTES = 256 * MB
# A pass over less than this is too few tasks to keep even a small cluster busy.
_TINY_BYTES = 64 * MB

Shared = TypeVar("Shared")
Item = TypeVar("Item")
Result = TypeVar("Result")


def map_fits(
    function: Callable[[Shared, Item], Result],
    shared: Shared,
    items: Sequence[Item],
    *,
    data: Sequence[Dataset],
    label: str,
) -> list[Result]:
    """`function(shared, item)` for each item, in order. The function may make passes.

    `data` is what a typical call reads, such as the two sides of one fold. `label` names the work
    in the progress display, with "{count}" for the number of calls that run side by side.

    If a call raises `BudgetError` in its share, all run again, one at a time in the whole budget.
    So a function must let that error through while `current().in_share` is true.
    """
    results: list[Result] = []
    if count := _side_by_side(data, len(items)):
        operands = function, shared, _Share.of(data)
        with suppress(BudgetError):
            title = label.format(count=f"{count:,}")
            for result, passes in map_tasks(_call_in_share, operands, items[:count], label=title):
                results.append(result)
                current().passes.extend(passes)
    return results + [function(shared, item) for item in items[len(results) :]]


def persist_if_small(data: Dataset, passes: Access) -> Dataset:
    """The same dataset, with a small stored source decoded once for all the fits to come."""
    if data.source.nbytes > _SMALL_STORED_BYTES:
        return data
    persisted = persist_source(data, passes)
    # A cache of some tiles is no use to fits that each cut their own.
    return persisted if persisted.source.in_memory else data


def side_by_side_peak(one: Access, data: Sequence[Dataset], calls: int) -> Access:
    """The access of so many fits, from that of `one`; the same if they take turns."""
    if not _side_by_side(data, calls):
        return one
    common = standing_bytes(*data)
    peak = common + capacity().threads * max(one.peak - common, 0)
    return replace(one, peak=min(peak, current().memory))


def in_a_share(data: Sequence[Dataset]) -> AbstractContextManager[Session]:
    """For planning: the session of one of the calls that run side by side."""
    return in_this_thread(**vars(_Share.of(data)), in_share=True)


def in_this_thread(**settings: Any) -> AbstractContextManager[Session]:
    """A session for passes inside a task. They are not journaled or shown, since the task is."""
    alone = {"threads": 1, "capacity": Capacity(1, 1), "cluster": _NoCluster()}
    return using(**alone, journal=None, progress=Silent(), passes=[], **settings)


def _side_by_side(data: Sequence[Dataset], calls: int) -> int:
    """How many of the calls should run side by side."""
    available, sources = capacity(), {one.source for one in data}
    slots = available.workers * available.threads
    size = sum(source.nbytes for source in sources)
    if slots == 1 or calls < max(available.threads, 2):
        return 0
    if any(isinstance(source, DaskSource) for source in sources):
        return 0
    if size > _SMALL_STORED_BYTES and not all(source.in_memory for source in sources):
        return 0
    if size > _TINY_BYTES and 2 * calls < slots:
        return 0
    # A last round that would leave half of the threads idle runs one call at a time instead.
    leftover = calls % slots
    if calls > slots and 2 * leftover <= slots:
        return calls - leftover
    return calls


@dataclass(frozen=True)
class _Share:
    """The session of one call: what all threads hold in common, and a part of the rest."""

    memory: int
    reserved: int
    numba: bool
    live: tuple[Dataset, ...]
    scratch: Path | None

    @classmethod
    def of(cls, data: Sequence[Dataset]) -> "_Share":
        session, common = current(), standing_bytes(*data)
        memory = common + (session.memory - common) // capacity().threads
        return cls(memory, session.reserved, session.numba, (*session.live, *data), session.scratch)


def _call_in_share(
    operands: tuple[Callable[[Any, Any], Result], Any, _Share], item: Any
) -> tuple[Result, list[str]]:
    function, shared, share = operands
    with in_this_thread(**vars(share), in_share=True) as session:
        return function(shared, item), session.passes


class _NoCluster:
    """Hides any current client, to which a task must not send work of its own."""

    def client(self) -> None:
        return None

    def supervise(self) -> None:
        pass
