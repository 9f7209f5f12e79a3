"""Starts and stops one worker: a process here, or a job on a queue."""

import math
import shlex
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from dimpipe.errors import ClusterError, needs_extra
from dimpipe.job.cluster import worker
from dimpipe.job.cluster.config import SGE, HTCondor, Local, Queue, TimedQueue

_JOB_CLASSES = {
    "slurm": "SLURMJob",
    "pbs": "PBSJob",
    "lsf": "LSFJob",
    "sge": "SGEJob",
    "htcondor": "HTCondorJob",
}
# A worker writes its own log, so that queues leave no files in the working directory.
_NO_OUTPUT = {
    "slurm": ["--output=/dev/null"],
    "pbs": ["-o /dev/null", "-e /dev/null"],
    "lsf": ["-o /dev/null"],
    "sge": ["-o /dev/null", "-e /dev/null"],
}


@dataclass(frozen=True)
class WorkerSpec:
    """The arguments with which one worker is started."""

    scheduler: str
    name: str
    folder: Path
    """Holds the keys and the logs; only its owner can open it."""
    memory: int

    @property
    def log(self) -> Path:
        return self.folder / f"{self.name}.log"


class WorkerHandle(Protocol):
    """A worker that has been launched, and may not have joined yet."""

    log: Path

    def ended(self) -> bool: ...

    def stop(self) -> None: ...


class LocalWorker:
    """A worker in a process on this machine."""

    def __init__(self, section: Local, spec: WorkerSpec) -> None:
        self.log = spec.log
        options = ["--name", spec.name, "--nthreads", str(section.cores)]
        # -P: import the installed dimpipe, not a folder of that name in the working directory.
        command = [sys.executable, "-P", "-m", worker.__name__, spec.scheduler, *options]
        with spec.log.open("wb") as log:
            # A new session keeps Ctrl-C from the worker; the client stops it.
            self._process = subprocess.Popen(
                [*command, "--keys", spec.folder],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def ended(self) -> bool:
        return self._process.poll() is not None

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()


class QueuedWorker:
    """A worker submitted to a batch queue."""

    def __init__(self, section: Queue, spec: WorkerSpec, client: Any) -> None:
        self.log = spec.log
        self._job, self._client = queue_job(section, spec), client
        try:
            client.sync(self._job.start)
        except FileNotFoundError:
            raise ClusterError(
                f'{section.name}: there is no command "{self._job.submit_command}" here. Run this '
                "job on a machine that can submit to the queue."
            ) from None
        except (RuntimeError, ValueError) as error:
            words = " ".join(str(error).rpartition("stdout:")[2].replace("stderr:", "").split())
            raise ClusterError(
                f'{section.name} did not accept the worker job: "{words}". Correct the cluster '
                'section; "dimpipe plan" shows the script.'
            ) from None

    def ended(self) -> bool:
        return self.log.with_suffix(".ended").exists()

    def stop(self) -> None:
        self._client.sync(self._job.close)


def batch_script(section: Queue, memory: int) -> str:
    """The script that would submit a worker, for `dimpipe plan` to show."""
    spec = WorkerSpec("tls://SCHEDULER:PORT", "worker-1", Path("SCRATCH"), memory)
    return str(queue_job(section, spec).job_script()).strip()


def queue_job(section: Queue, spec: WorkerSpec) -> Any:
    """dask-jobqueue's job for a worker, which writes, submits and cancels its script."""
    try:
        module = import_module(f"dask_jobqueue.{section.name}")
    except ImportError:
        raise ClusterError(needs_extra(section.name, "queues")) from None
    ended = shlex.join(["touch", str(spec.log.with_suffix(".ended"))])
    logging = [f"exec >{shlex.quote(str(spec.log))} 2>&1", f"trap {shlex.quote(ended)} EXIT"]
    job = getattr(module, _JOB_CLASSES[section.name])(
        spec.scheduler,
        name=spec.name,
        job_name="dimpipe-worker",
        cores=section.cores,
        processes=1,
        memory=f"{spec.memory}B",
        python=f"{shlex.quote(sys.executable)} -P",
        worker_command=worker.__name__,
        worker_extra_args=["--keys", shlex.quote(str(spec.folder))],
        interface=section.interface,
        job_script_prologue=[*logging, *section.prologue],
        **_queue_options(section, spec.memory),
    )
    if getattr(job, "use_stdin", False):
        job._submit_job = partial(_submit_on_stdin, job)
    return job


async def _submit_on_stdin(job: Any, script: str) -> str:
    """`bsub < script`. dask-jobqueue's way discards standard error, where LSF gives its reasons."""
    with Path(script).open() as file:
        return str(await job._call(shlex.split(job.submit_command), stdin=file))


def _queue_options(section: Queue, memory: int) -> dict[str, Any]:
    """The arguments of dask-jobqueue that differ between kinds of queue."""
    if isinstance(section, HTCondor):
        return {"disk": f"{section.disk}B", "job_extra_directives": dict(section.directives)}
    assert isinstance(section, TimedQueue)
    mebibytes = math.ceil(memory / 2**20)
    directives = [*_NO_OUTPUT[section.name], *section.directives]
    options: dict[str, Any] = {
        "queue": section.queue,
        "walltime": section.walltime,
        "project" if section.name in ("lsf", "sge") else "account": section.account,
        "job_extra_directives": directives,
    }
    if section.name == "slurm":
        options["job_mem"] = f"{mebibytes}M"
    if section.name == "lsf" and section.walltime and section.walltime.count(":") == 2:
        options["walltime"] = section.walltime.rpartition(":")[0]  # LSF has no seconds
    if isinstance(section, SGE):
        options["resource_spec"] = f"mem_free={mebibytes}M"
        # Grid Engine may ignore the script's first line for the queue's shell, which is often csh.
        directives.insert(0, "-S /bin/bash")
        if section.cores > 1:
            directives.append(f"-pe {section.parallel_environment} {section.cores}")
    return options
