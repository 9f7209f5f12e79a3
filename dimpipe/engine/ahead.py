"""Reads a task's next tiles while it works on one, so that requests to a store overlap."""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from itertools import islice

from dimpipe.arrays.core import Matrix, Workspace
from dimpipe.storage.source import Loader

# The number of an inner workspace that no stage or source uses.
_BUFFERS = -100


def read_ahead(
    loaders: Sequence[Loader], count: int, workspace: Workspace
) -> Generator[Loader, None, None]:
    """The same loaders, each started `count` turns early, in buffers of its own."""
    if not count or len(loaders) == 1:
        yield from loaders
        return
    slots = count + 1
    buffers = workspace.inner(_BUFFERS)
    with ThreadPoolExecutor(slots, thread_name_prefix="dimpipe-ahead") as pool:
        starting = (
            pool.submit(copy_context().run, loader, buffers.inner(at % slots))
            for at, loader in enumerate(loaders)
        )
        started = deque(islice(starting, slots))
        while started:
            yield partial(_awaited, started.popleft())
            started.extend(islice(starting, 1))  # the last tile's buffers are free again


def _awaited(read: "Future[Matrix]", workspace: Workspace) -> Matrix:
    return read.result()
