"""Runs a Dask graph: on the current client if there is one, and otherwise on threads."""

import asyncio
import sys
import uuid
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any

from dask.local import get_async, get_sync
from dask.task_spec import Task, TaskRef
from dask.tokenize import normalize_token
from threadpoolctl import ThreadpoolController

from dimpipe.data.bad_values import BadValueError
from dimpipe.engine.progress import Advance
from dimpipe.engine.session import Capacity, current
from dimpipe.errors import ClusterError

Graph = dict[Any, Any]

_SUPERVISION_SECONDS = 0.5
# Enough for a wave's progress to move smoothly. Each costs the scheduler as much as a task does.
_TICKS, _LEAVES_OF_A_TICK = 16, 8


def current_client() -> Any:
    """The Dask client on which passes run, or None if they run on threads."""
    if (cluster := current().cluster) is not None:
        return cluster.client()
    if "distributed" not in sys.modules:  # then there can be none, and it is slow to import
        return None
    try:
        return sys.modules["distributed"].Client.current()
    except ValueError:
        return None


def capacity() -> Capacity:
    """The workers and threads to plan for. A job fixes them, though workers come and go."""
    if (planned := current().capacity) is not None:
        return planned
    if (client := current_client()) is None:
        return Capacity(1, current().threads)
    threads = list(client.nthreads().values())
    return Capacity(max(len(threads), 1), max(threads, default=1), cluster=True)


def slots(threads: int) -> int:
    """How many tasks can run at once right now, at most `threads` in each worker."""
    if (client := current_client()) is None:
        return threads
    return sum(min(count, threads) for count in client.nthreads().values()) or threads


def execute(
    graph: Graph, wanted: list[Any], leaves: Sequence[Any], threads: int, advance: Advance
) -> list[Any]:
    """The values of the `wanted` keys. Progress advances as each leaf is computed."""
    if (client := current_client()) is not None:
        return _on_cluster(client, graph, wanted, leaves, advance)
    order = {key: position for position, key in enumerate(leaves)}
    return _on_threads(graph, wanted, order, advance, threads)


def _on_threads(
    graph: Graph, wanted: list[Any], leaves: dict[Any, int], advance: Advance, threads: int
) -> list[Any]:
    def after_task(key: Any, *_: Any) -> None:
        if key in leaves:
            advance()

    def first_to_last(graph: Graph, state: dict[str, Any]) -> None:
        # Run in row order, so that the disk can read ahead and the first bad value is the one
        # reported. Dask takes the next task from the end of this list.
        state["ready"].sort(key=lambda key: -leaves.get(key, 0))

    callbacks = [(None, first_to_last, None, after_task, None)]
    threads = min(threads, len(leaves))
    with blas_threads(max(current().threads // threads, 1)):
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


class _UnhashedGraph(dict[Any, Any]):
    """A graph with a random token. For a plain dict, Dask would hash every operand in it."""


normalize_token.register(_UnhashedGraph, lambda graph: uuid.uuid4().hex)


def submit(client: Any, graph: Graph, wanted: list[Any]) -> list[Any]:
    """Futures for the `wanted` keys."""
    with warnings.catch_warnings():
        # Dask advises scattering large operands, but scattered data is lost with its worker.
        warnings.filterwarnings("ignore", "Sending large graph")
        return list(client.get(_UnhashedGraph(graph), wanted, sync=False))


def _on_cluster(
    client: Any, graph: Graph, wanted: list[Any], leaves: Sequence[Any], advance: Advance
) -> list[Any]:
    from distributed import KilledWorker

    # A future for each leaf would keep its value in memory until the end. So progress follows tiny
    # tasks, ticks, that each depend on a leaf, stand for a few, and return nothing.
    kept = set(wanted).intersection(leaves)
    others = [key for key in leaves if key not in kept]
    step = max(len(others) // _TICKS, min(len(others) // 4, _LEAVES_OF_A_TICK), 1)
    ticks = {(f"tick-{key[0]}", *key[1:]): key for key in others[step - 1 :: step]}
    graph = graph | {tick: Task(tick, _ignore, TaskRef(key)) for tick, key in ticks.items()}
    futures = submit(client, graph, [*wanted, *ticks])
    finished: SimpleQueue[Any] = SimpleQueue()
    for future in futures:
        future.add_done_callback(finished.put)
    try:
        for _ in futures:
            future = _next_finished(finished)
            if future.status != "finished":
                future.result()
            for _ in range(step if future.key in ticks else future.key in kept):
                advance()
        for _ in range(len(others) % step):
            advance()
        return _fetch(client, futures[: len(wanted)])
    except KilledWorker as error:
        raise ClusterError(
            f"The same task was running each time a worker died ({error.allowed_failures + 1} "
            'times). If the queue stopped them, raise "memory" or "walltime", and run again.'
        ) from None
    finally:
        for future in futures:
            future.release()


def _next_finished(finished: "SimpleQueue[Any]") -> Any:
    while True:
        _supervise()
        with suppress(Empty):
            return finished.get(timeout=_SUPERVISION_SECONDS)


def _fetch(client: Any, futures: list[Any]) -> list[Any]:
    """Gather results, while still replacing any worker that dies holding one."""
    gathering = client.gather(futures, asynchronous=True)
    gathered = asyncio.run_coroutine_threadsafe(gathering, client.loop.asyncio_loop)
    while not wait([gathered], _SUPERVISION_SECONDS).done:
        _supervise()
    return list(gathered.result())


def _supervise() -> None:
    if (cluster := current().cluster) is not None:
        cluster.supervise()


def _ignore(value: Any) -> None:
    return None


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """Limit BLAS and OpenMP to this many threads, or to fewer if they have fewer already."""
    pools = _thread_pools().lib_controllers
    with _thread_pools().limit(limits={one.prefix: min(count, one.num_threads) for one in pools}):
        yield
