"""The memory, scratch and workers that a command runs with, and the memory that it used."""

import math
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import psutil

from dimpipe.engine.executor import capacity, current_client
from dimpipe.engine.session import Capacity, Session, current, using
from dimpipe.job.cluster.checks import SharedPaths
from dimpipe.job.cluster.config import (
    ClusterSection,
    Queue,
    Running,
    default_worker_memory,
    planned_capacity,
)
from dimpipe.storage.paths import AnyPath, is_remote
from dimpipe.units import MB

if TYPE_CHECKING:
    from dimpipe.job.cluster.start import JobCluster

_BASELINE_STEP = 32 * MB
# Dask's own code, and messages on their way in and out.
_CLUSTER_BYTES = 64 * MB
# Past this share of its limit, a worker of Dask's own begins to spill and then to pause.
_WORKER_SHARE = 0.6


@dataclass(frozen=True)
class Resources:
    """All that a plan depends on, besides the job and its input."""

    memory: int
    reserved: int
    capacity: Capacity

    @classmethod
    def of_session(cls) -> Self:
        return cls(current().memory, current().reserved, capacity())


@contextmanager
def job_session(memory: int | None, cluster: ClusterSection | None) -> Iterator[Session]:
    """A session with a job's budget and capacity, and with its own list of passes."""
    outer = current()
    reserved = outer.reserved
    if outer.whole_process:
        # Round the process's present size up coarsely, so that a job always gets the same plan.
        steps = math.ceil(resident_memory() / _BASELINE_STEP + 0.5)
        reserved = max(reserved, steps * _BASELINE_STEP)
    if cluster is not None:
        reserved += _CLUSTER_BYTES
    memory = memory or default_worker_memory(cluster)
    planned = planned_capacity(cluster) or capacity()
    with using(memory=memory, reserved=reserved, capacity=planned, passes=[]) as session:
        yield session
    outer.passes.extend(session.passes)


@contextmanager
def scratch_in(folder: AnyPath, cluster: ClusterSection | None) -> Iterator[None]:
    if not is_remote(folder):
        with using(scratch=folder.absolute()):
            yield
        return
    # TLS keys and parsed text need a local disk. Queued workers can see the working directory.
    parent = Path.cwd() if isinstance(cluster, Queue) else None
    with (
        tempfile.TemporaryDirectory(prefix=".dimpipe-", dir=parent) as local,
        using(scratch=Path(local), remote_scratch=folder),
    ):
        yield


@contextmanager
def on_cluster(
    section: ClusterSection,
    inputs: list[AnyPath],
    work: AnyPath,
    memory: int | None,
    before_start: Callable[[], None] = lambda: None,
) -> Iterator["JobCluster"]:
    """Run the session's passes on a cluster. `memory` is the budget, if the user set one."""
    from dimpipe.job.cluster.start import JobCluster

    paths = SharedPaths([source.absolute() for source in inputs], work)
    with ExitStack() as stack:
        cluster = JobCluster(section, paths, current().memory, stack, before_start)
        with using(cluster=cluster):
            # The size of a running cluster is known only once connected.
            known = _running_resources(memory) if isinstance(section, Running) else {}
            with using(**known):
                yield cluster


def _running_resources(memory: int | None) -> dict[str, Any]:
    """The session's settings on a running cluster. Its workers' limits are the default budget."""
    workers = current_client().scheduler_info(n_workers=-1)["workers"].values()
    threads = max((worker["nthreads"] for worker in workers), default=1)
    limits = [int(_WORKER_SHARE * (worker["memory_limit"] or 0)) for worker in workers]
    memory = memory or min([current().memory, *filter(None, limits)])
    return {"memory": memory, "capacity": Capacity(len(workers) or 1, threads, cluster=True)}


def resident_memory() -> int:
    return psutil.Process().memory_info().rss


def worker_peaks() -> list[int]:
    client = current_client()
    answers = {} if client is None else client.run(peak_memory, on_error="ignore")
    return list(answers.values())


def peak_memory() -> int:
    """The most that this process has had resident."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # there, getrusage includes the peak of the parent process
        status = Path("/proc/self/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
