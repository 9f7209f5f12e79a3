"""The memory and workers that a job plans for, and what it turned out to use."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from dimpipe.engine.executor import capacity, current_client
from dimpipe.engine.session import Capacity, Session, current, using
from dimpipe.job.cluster.config import ClusterSection, default_worker_memory, planned_capacity
from dimpipe.units import MB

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


def cluster_resources(client: Any, assumed: Resources, memory: int | None) -> Resources:
    """The resources of a running cluster. Its workers' limits are the default budget."""
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    threads = max((worker["nthreads"] for worker in workers), default=1)
    limits = [int(_WORKER_SHARE * (worker["memory_limit"] or 0)) for worker in workers]
    memory = memory or min([assumed.memory, *filter(None, limits)])
    return replace(assumed, memory=memory, capacity=Capacity(len(workers) or 1, threads, True))


@contextmanager
def job_session(memory: int | None, cluster: ClusterSection | None = None) -> Iterator[Session]:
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
