"""The workers and memory that a cluster section stands for, before any are started."""

from pathlib import Path

from dimpipe.engine.session import Capacity, current
from dimpipe.job.cluster.config import ClusterSection, Local, Queue, Running
from dimpipe.job.cluster.launch import WorkerSpec, queue_job
from dimpipe.units import GB, counted

_QUEUE_MEMORY_PER_CORE = 2 * GB


def worker_count(section: ClusterSection) -> int:
    if isinstance(section, Local):
        return section.workers or max(current().threads // section.cores, 1)
    return section.workers


def planned_capacity(section: ClusterSection | None) -> Capacity | None:
    """A running cluster's threads are taken to be this machine's until it is asked."""
    if section is None:
        return None
    threads = current().threads if isinstance(section, Running) else section.cores
    return Capacity(worker_count(section), threads, cluster=True)


def default_memory(section: ClusterSection | None) -> int:
    if isinstance(section, Local):
        return current().memory // (worker_count(section) + 1)
    if isinstance(section, Queue):
        return _QUEUE_MEMORY_PER_CORE * section.cores
    return current().memory


def describe(section: ClusterSection) -> str:
    if isinstance(section, Running):
        return f"the running one at {section.address or section.file}"
    workers, cores = counted(worker_count(section), "worker"), counted(section.cores, "core")
    return f"{section.kind}, {workers} of {cores}"


def batch_script(section: ClusterSection | None, memory: int) -> str | None:
    if not isinstance(section, Queue):
        return None
    spec = WorkerSpec("tls://SCHEDULER:PORT", "worker-1", Path("SCRATCH"), memory)
    return str(queue_job(section, spec).job_script()).strip()
