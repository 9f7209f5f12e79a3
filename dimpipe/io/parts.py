"""Parses or decodes the parts of an input as tasks. The values do not reach the leader."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from dimpipe.engine.executor import capacity
from dimpipe.engine.nested import in_this_thread
from dimpipe.engine.session import current
from dimpipe.engine.tasks import run_each
from dimpipe.engine.writing import KEPT_SCRATCH
from dimpipe.io.prefetch import DECODING_SHARE
from dimpipe.io.request import Request, spare_memory
from dimpipe.storage.flat import flat_source
from dimpipe.storage.scratch import Room, ScratchFolder
from dimpipe.storage.source import MemorySource, Source
from dimpipe.storage.stacked import StackedPart, StackedSource
from dimpipe.storage.stored import Loaded, Stored

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def threads_fitting(part_bytes: int) -> int:
    """How many parts a process may decode at once, if each takes `part_bytes` of memory."""
    fitting = int(DECODING_SHARE * spare_memory()) // max(part_bytes, 1)
    return max(min(capacity().threads, fitting), 1)


def rounds(threads: int) -> int:
    """How many tasks each thread should get, so that all end together. A cluster's cost more."""
    if capacity().cluster:
        return 2
    return 1 if threads == 1 else 8


def room_of_each(request: Request, count: int) -> Room:
    """Where each of so many tasks puts its values. Those on a cluster keep none in memory."""
    session, room = current(), request.room
    if not isinstance(folder := room.folder, ScratchFolder):
        kept = session.journal is not None and not request.planning
        name = f"{KEPT_SCRATCH}parsed" if kept else f"dimpipe-{uuid.uuid4().hex}"
        folder = ScratchFolder.owned(session.scratch, name, session.journal if kept else None)
    return Room(folder, 0 if count > 1 and capacity().cluster else room.memory // count)


def joined_source(arrays: Sequence[Stored], name: str) -> Source:
    """The tasks' rows, one under another."""
    if len(arrays) == 1:
        return flat_source(arrays[0], name)
    if len(held := [one.values for one in arrays if isinstance(one, Loaded)]) == len(arrays):
        return MemorySource(np.concatenate(held), name, owned=True)
    parts = [StackedPart(flat_source(one, name), None) for one in arrays]
    return StackedSource(parts, name, arrays[0].shape[1])


def map_parts(
    function: Callable[[Any, Item], Outcome],
    shared: Any,
    items: Sequence[Item],
    *,
    room: Room,
    threads: int,
    label: str,
    is_final: Callable[[Outcome], bool] | None = None,
) -> list[Outcome | None]:
    """`function(shared, item)` for each item, in parallel, with `threads` in each process.

    Once an outcome `is_final`, as a fault is, later items that have not begun give None.
    """
    session = current()
    assert isinstance(room.folder, ScratchFolder)
    settings = {"memory": session.memory, "reserved": session.reserved, "scratch": session.scratch}
    work = _Work(function, shared, settings, is_final, room.folder.path / uuid.uuid4().hex)
    if capacity().cluster or (threads > 1 and len(items) > 1):
        return run_each(_run, work, list(enumerate(items)), threads, label)
    outcomes = []
    with session.progress.track(label, len(items)) if len(items) > 1 else nullcontext() as advance:
        for numbered in enumerate(items):
            outcomes.append(_run(work, numbered))
            if advance:
                advance()
    return outcomes


@dataclass(frozen=True)
class _Work:
    function: Callable[[Any, Any], Any]
    shared: Any
    settings: dict[str, Any]
    is_final: Callable[[Any], bool] | None
    final: Path
    """Holds the position of an item with a final outcome. A file is all that workers share."""


def _run(work: _Work, numbered: tuple[int, Any]) -> Any:
    position, item = numbered
    with suppress(OSError, ValueError):  # it is absent, or is being written
        if int(work.final.read_bytes()) < position:
            return None
    with in_this_thread(**work.settings):
        outcome = work.function(work.shared, item)
    if work.is_final and work.is_final(outcome):
        with suppress(OSError):
            work.final.parent.mkdir(0o700, exist_ok=True)
            work.final.write_text(str(position))
    return outcome
