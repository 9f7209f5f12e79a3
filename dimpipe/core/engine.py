"""Runs a Dask graph: on the current client if there is one, and otherwise on threads."""

import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from dask.local import get_async, get_sync
from dask.task_spec import Task, TaskRef
from threadpoolctl import ThreadpoolController

from dimpipe.core.progress import Advance
from dimpipe.core.recipe import BadValueError
from dimpipe.core.session import current

Graph = dict[Any, Any]


@dataclass(frozen=True)
class Capacity:
    workers: int
    threads: int
    """In each worker."""


def current_client() -> Any:
    if "distributed" not in sys.modules:  # then there can be none, and it is slow to import
        return None
    try:
        return sys.modules["distributed"].Client.current()
    except ValueError:
        return None


def capacity() -> Capacity:
    client = current_client()
    if client is None:
        return Capacity(1, current().threads)
    threads = list(client.nthreads().values())
    return Capacity(max(len(threads), 1), max(threads, default=1))


def execute(
    graph: Graph, wanted: Sequence[Any], *, milestones: Sequence[Any], label: str, threads: int
) -> list[Any]:
    """The values of the `wanted` keys. Progress advances as each milestone is computed."""
    with current().progress.track(label, len(milestones)) as advance:
        if (client := current_client()) is not None:
            return _on_cluster(client, graph, list(wanted), milestones, advance)
        places = {key: place for place, key in enumerate(milestones)}
        return _on_threads(graph, list(wanted), places, advance, threads)


def _on_threads(
    graph: Graph, wanted: list[Any], milestones: dict[Any, int], advance: Advance, threads: int
) -> list[Any]:
    def after_task(key: Any, *_: Any) -> None:
        if key in milestones:
            advance()

    def first_to_last(graph: Graph, state: dict[str, Any]) -> None:
        # Disks read ahead, and of two bad values the earlier is met first. Dask pops from the end.
        state["ready"].sort(key=lambda key: -milestones.get(key, 0))

    callbacks = [(None, first_to_last, None, after_task, None)]
    threads = min(threads, len(milestones))
    with _blas_threads(max(current().threads // threads, 1)):
        if threads == 1:
            return list(get_sync(graph, wanted, callbacks=callbacks))
        bad_values: list[BadValueError] = []

        def note_failure(error: BaseException, dumps: Any) -> Any:
            if isinstance(error, BadValueError):
                bad_values.append(error)
            return error, error.__traceback__

        try:
            # Leaving the pool waits for running tasks, so that none outlives a failed pass.
            with ThreadPoolExecutor(threads, thread_name_prefix="dimpipe") as pool:
                options = {"callbacks": callbacks, "pack_exception": note_failure}
                return list(get_async(pool.submit, threads, graph, wanted, **options))
        except BadValueError:
            raise min(bad_values, key=lambda bad: (bad.row, bad.column)) from None


def _on_cluster(
    client: Any, graph: Graph, wanted: list[Any], milestones: Sequence[Any], advance: Advance
) -> list[Any]:
    from distributed import as_completed

    # Waiting on the milestones themselves would keep all of their values in memory.
    ticks = {(f"tick-{key[0]}", *key[1:]): key for key in milestones}
    graph = graph | {tick: Task(tick, _ignore, TaskRef(key)) for tick, key in ticks.items()}
    futures = client.get(graph, [*wanted, *ticks], sync=False)
    try:
        for tick in as_completed(futures[len(wanted) :]):
            tick.result()
            advance()
        return list(client.gather(futures[: len(wanted)]))
    except BaseException:
        client.cancel(futures)
        raise


def _ignore(value: Any) -> None:
    return None


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def _blas_threads(count: int) -> Iterator[None]:
    """Never more than the process has been allowed already."""
    allowed = max((pool.num_threads for pool in _thread_pools().lib_controllers), default=1)
    with _thread_pools().limit(limits=min(count, allowed)):
        yield
