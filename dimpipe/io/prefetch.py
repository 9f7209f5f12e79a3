"""A threaded `map` that works a bounded distance ahead of its consumer.

Readers use it in place of a Dask graph when the parts of a file are found only by reading on, and
their results are needed in order.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from dimpipe.engine.session import current
from dimpipe.io.request import spare_memory
from dimpipe.storage.remote import REQUESTS_AT_ONCE
from dimpipe.units import MB

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

DECODING_SHARE = 0.3
"""The share of the spare memory that prefetched parts may take."""
SHORT_FILE = 1 * MB
"""A shorter file is parsed by one thread, and several such files are parsed at once."""
# Past this, the one thread that reads and stores cannot keep up with the others.
_MOST_THREADS = 8


def threads_for(part_bytes: int, *, remote: bool = False) -> int:
    """How many threads may decode, or wait on a store, if each part takes `part_bytes`."""
    fitting = int(DECODING_SHARE * spare_memory()) // (2 * max(part_bytes, 1))
    wanted = REQUESTS_AT_ONCE if remote else min(current().threads, _MOST_THREADS)
    return max(min(wanted, fitting), 1)


def prefetch_depth(threads: int) -> int:
    """How many parts `prefetch_map` holds at once."""
    return 1 if threads == 1 else 2 * threads


def prefetch_map(
    function: Callable[[Item], Outcome], items: Iterable[Item], threads: int
) -> Generator[Outcome, None, None]:
    """`map`, in order, on several threads. It pays if `function` releases the GIL."""
    if threads == 1:
        yield from map(function, items)
        return
    waiting: deque[Future[Outcome]] = deque()
    with ThreadPoolExecutor(threads, thread_name_prefix="dimpipe") as pool:
        for item in items:
            waiting.append(pool.submit(copy_context().run, function, item))
            if len(waiting) == prefetch_depth(threads):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
