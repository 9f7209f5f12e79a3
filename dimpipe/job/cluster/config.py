"""The `cluster` section of a job, and the workers and memory that it asks for."""

import re
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    StringConstraints,
    WithJsonSchema,
    model_validator,
)

from dimpipe.engine.session import Capacity, current
from dimpipe.params import (
    Choice,
    Count,
    Location,
    OneOf,
    Size,
    doc,
    expecting,
    mistake_at,
)
from dimpipe.units import GB, counted

_SECONDS_IN = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_QUEUE_MEMORY_PER_CORE = 2 * GB
# Shell lines may hold secrets, so they stay out of `run.json` and the report.
_UNRECORDED = Field(exclude=True)


def _seconds(value: Any) -> float:
    text = str(value).strip()
    if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + int(clock[3])
    span = re.fullmatch(r"(\d+\.?\d*) *([a-z]*)", text)
    if span is None or (span[2] or "s") not in _SECONDS_IN:
        raise ValueError("should be a time such as 90s, 30min, 2h or 12:00:00")
    return float(span[1]) * _SECONDS_IN[span[2] or "s"]


Duration = Annotated[
    float, BeforeValidator(_seconds), WithJsonSchema({"type": ["string", "number"]})
]
# These go into a batch script, so they may hold nothing that a shell or a queue would act on.
Word = Annotated[
    str, StringConstraints(pattern=r"^\w[\w.,@:+/-]*$"), expecting("one word, with no spaces")
]
Line = Annotated[str, StringConstraints(pattern=r"^[^\r\n]*$"), expecting("one line of text")]
Walltime = Annotated[
    str,
    StringConstraints(pattern=r"^(\d+-)?\d+(:\d\d){0,2}$"),
    expecting("a time as the queue writes it, such as 12:00:00"),
    WithJsonSchema({"type": ["string", "integer"]}),
]
Wait = Annotated[Duration, doc("How long to go without any worker before giving up.")]


def _on_loopback(address: Any) -> Any:
    """Bind a bare port to loopback. Dask would serve it to every network."""
    return f"127.0.0.1:{address}" if str(address).isdecimal() else address


Dashboard = Annotated[
    Annotated[
        str, StringConstraints(pattern=r"^\w[\w.-]*:\d{1,5}$"), expecting("a port, or host:port")
    ]
    | None,
    BeforeValidator(_on_loopback, json_schema_input_type=str | int | None),
    doc("A port on loopback, or host:port, for Dask's dashboard. It has no password."),
]


class Local(Choice, title="local"):
    """Worker processes on this machine."""

    workers: Annotated[Count | None, doc("By default, enough to use every core.")] = None
    cores: Annotated[Count, doc("Threads in each worker.")] = 1
    wait: Wait = 120
    dashboard: Dashboard = None


class Running(Choice, title="scheduler"):
    """A Dask cluster that is running already. Give `address` or `file`."""

    address: Annotated[Word | None, doc("Such as tls://head-node:8786.")] = None
    file: Annotated[Location | None, doc("The scheduler file that holds the address.")] = None
    tls_ca_file: Annotated[Location | None, doc("The certificate authority.")] = None
    tls_cert: Annotated[Location | None, doc("The client's certificate.")] = None
    tls_key: Annotated[Location | None, doc("Its private key, if in a file of its own.")] = None
    workers: Annotated[Count, doc("Start once this many have joined.")] = 1
    wait: Wait = 600

    @model_validator(mode="before")
    @classmethod
    def _from_address(cls, value: Any) -> Any:
        return {"address": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_one_address(self) -> "Running":
        if (self.address is None) == (self.file is None):
            raise mistake_at((), 'scheduler needs either "address" or "file". Give one.')
        return self


class Queue(Choice):
    """What all batch queues share. A worker is one job."""

    workers: Annotated[Count, doc("Jobs to submit. Work starts when the first runs.")] = 1
    cores: Annotated[Count, doc("Threads in each worker.")] = 1
    prologue: Annotated[
        list[Line], _UNRECORDED, doc("Shell lines to run before a worker starts.")
    ] = []
    host: Annotated[
        Word | None, doc("The name by which workers reach this machine; by default its own.")
    ] = None
    interface: Annotated[Word | None, doc("The network to use instead, such as ib0.")] = None
    wait: Wait = 4 * 3600
    dashboard: Dashboard = None


class TimedQueue(Queue):
    queue: Annotated[Word | None, doc("The queue or partition.")] = None
    account: Annotated[Word | None, doc("The account or project to charge.")] = None
    walltime: Annotated[Walltime | None, doc("Of each job. One that ends is replaced.")] = None
    directives: Annotated[
        list[Line], _UNRECORDED, doc("More options for the queue, one to a line.")
    ] = []


class Slurm(TimedQueue, title="slurm"):
    """Workers as Slurm jobs."""


class PBS(TimedQueue, title="pbs"):
    """Workers as PBS jobs."""


class LSF(TimedQueue, title="lsf"):
    """Workers as LSF jobs."""


class SGE(TimedQueue, title="sge"):
    """Workers as Grid Engine jobs."""

    parallel_environment: Annotated[Word, doc("The one that gives cores on one node.")] = "smp"


class HTCondor(Queue, title="htcondor"):
    """Workers as HTCondor jobs."""

    disk: Annotated[Size, doc("Local disk to ask for.")] = 1 * GB
    directives: Annotated[
        dict[Line, Line], _UNRECORDED, doc("More lines for the submit file.")
    ] = {}


ClusterSection = Local | Running | Queue
Cluster = (
    Annotated[ClusterSection, OneOf("cluster", Local, Running, Slurm, PBS, LSF, SGE, HTCondor)]
    | None
)


def worker_count(section: ClusterSection) -> int:
    if isinstance(section, Local):
        return section.workers or max(current().threads // section.cores, 1)
    return section.workers


def planned_capacity(section: ClusterSection | None) -> Capacity | None:
    """The workers and threads to plan for. A running cluster is asked later, on connecting."""
    if section is None:
        return None
    threads = current().threads if isinstance(section, Running) else section.cores
    return Capacity(worker_count(section), threads, cluster=True)


def default_worker_memory(section: ClusterSection | None) -> int:
    """The budget of each process. Local workers share this machine's with the client."""
    if isinstance(section, Local):
        return current().memory // (worker_count(section) + 1)
    if isinstance(section, Queue):
        return _QUEUE_MEMORY_PER_CORE * section.cores
    return current().memory


def describe_cluster(section: ClusterSection) -> str:
    if isinstance(section, Running):
        return f"the running one at {section.address or section.file}"
    workers, cores = counted(worker_count(section), "worker"), counted(section.cores, "core")
    return f"{section.name}, {workers} of {cores}"
