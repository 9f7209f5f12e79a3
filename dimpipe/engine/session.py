"""The settings under which passes run, and the list of the passes made so far."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import psutil
from dask.system import cpu_count

from dimpipe.data.dataset import Dataset
from dimpipe.engine.journal import Journal
from dimpipe.engine.progress import Progress, Silent, progress_for_stderr
from dimpipe.errors import JobError
from dimpipe.storage.paths import AnyPath
from dimpipe.units import MB, parse_size

LIBRARY_BYTES = 256 * MB
"""Python and the libraries that every job loads."""

# The default budget's share of the memory. The rest is for the file cache and other programs.
_DEFAULT_SHARE = 0.5


@cache
def default_memory() -> int:
    """A safe share of what this process may really use."""
    limits = [psutil.virtual_memory().total, *_cgroup_limits()]
    if per_node := int(os.environ.get("SLURM_MEM_PER_NODE", 0)):
        limits.append(per_node * 2**20)
    if per_cpu := int(os.environ.get("SLURM_MEM_PER_CPU", 0)):
        limits.append(per_cpu * int(os.environ.get("SLURM_CPUS_ON_NODE", 1)) * 2**20)
    return int(min(limits) * _DEFAULT_SHARE)


def _cgroup_limits(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """The limits of this process's control group and of each group above it."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        inside = Path(group.lstrip("/"))
        for folder in (inside, *inside.parents):
            with suppress(OSError, ValueError):  # absent, or "max"
                yield int((root / controllers / folder / name).read_text())


@dataclass(frozen=True)
class Capacity:
    """What there is to run tasks on."""

    workers: int
    threads: int
    """In each worker."""
    cluster: bool = False
    """Whether tasks run in other processes."""


class Cluster(Protocol):
    """Workers that a job starts and looks after."""

    def client(self) -> Any:
        """The Dask client. The first call starts the cluster."""

    def supervise(self) -> None:
        """Called often while tasks run: replaces lost workers, or raises."""


@dataclass(frozen=True)
class Session:
    """What `current()` returns, and `using` changes inside a `with` block."""

    memory: int = field(default_factory=default_memory)
    threads: int = field(default_factory=cache(cpu_count))
    reserved: int = LIBRARY_BYTES
    """Memory already spoken for: libraries, and what earlier steps learned."""
    numba: bool = False
    """Whether the work under way loads Numba. It is counted once, however many ask."""
    live: tuple[Dataset, ...] = ()
    """Datasets that stay in use while passes read others."""
    in_share: bool = False
    """Whether `memory` is only a share of the budget, as inside `map_fits`."""
    whole_process: bool = False
    """Whether the budget covers all that the process holds, as on the command line."""
    scratch: Path | None = None
    remote_scratch: AnyPath | None = None
    """For scratch arrays, if the result goes to an object store."""
    capacity: Capacity | None = None
    cluster: Cluster | None = None
    journal: Journal | None = None
    task_rates: dict[str, float] = field(default_factory=dict)
    """Tasks a second in the last wave, by label."""
    progress: Progress = field(default_factory=Silent)
    passes: list[str] = field(default_factory=list)
    """The label of each pass over data so far."""


_current: ContextVar[Session] = ContextVar("session")


def current() -> Session:
    return _current.get(None) or Session()


@contextmanager
def using(**changes: Any) -> Iterator[Session]:
    session = replace(current(), **changes)
    token = _current.set(session)
    try:
        yield session
    finally:
        _current.reset(token)


def reserving(size: int = 0, *, numba: bool = False) -> AbstractContextManager[Session]:
    """Keep `size` bytes out of the budget of the passes inside; with `numba`, room for that too."""
    session = current()
    return using(reserved=session.reserved + size, numba=session.numba or numba)


def holding(*datasets: Dataset) -> AbstractContextManager[Session]:
    """Count these datasets against the budget of the passes inside, and what they share once."""
    return using(live=(*current().live, *datasets))


@contextmanager
def settings(
    *,
    memory: str | int | None = None,
    threads: int | None = None,
    scratch: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Iterator[Session]:
    """Set the memory budget, threads, scratch folder or progress display inside a `with` block.

    The session that it yields lists the passes made inside, as `passes`.
    """
    changes: dict[str, Any] = {"passes": []}
    if memory is not None:
        try:
            changes["memory"] = parse_size(memory)
        except ValueError as error:
            raise JobError(f"memory {error}, not {memory!r}.") from None
    if threads is not None:
        if threads < 1:
            raise JobError(f"threads should be at least 1, not {threads!r}.")
        changes["threads"] = threads
    if scratch is not None:
        changes["scratch"] = Path(scratch)
    if progress is not None:
        changes["progress"] = progress_for_stderr() if progress else Silent()
    with using(**changes) as session:
        yield session
