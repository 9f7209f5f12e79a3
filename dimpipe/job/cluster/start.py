"""Brings up the cluster that a section describes, and takes it down whatever happens."""

import json
import logging
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask
from distributed import Client, Scheduler, Security, SpecCluster
from distributed.comm import CommClosedError

from dimpipe.engine.session import current
from dimpipe.errors import ClusterError
from dimpipe.job.cluster.checks import SharedPaths, check_dashboard
from dimpipe.job.cluster.config import ClusterSection, Local, Queue, Running, worker_count
from dimpipe.job.cluster.launch import LocalWorker, QueuedWorker, WorkerHandle, WorkerSpec
from dimpipe.job.cluster.supervisor import WorkerSupervisor
from dimpipe.job.cluster.worker import CERTIFICATE_FILE, KEY_FILE, SETTINGS, WithoutHttp

_CONNECT_SECONDS = 20


class _SchedulerWithoutHttp(WithoutHttp, Scheduler):
    pass


class JobCluster:
    """A job's cluster. It starts on first use, so a refused job never reaches a queue."""

    def __init__(
        self,
        section: ClusterSection,
        paths: SharedPaths,
        memory: int,
        stack: ExitStack,
        before_start: Callable[[], None] = lambda: None,
    ) -> None:
        """Closing `stack` takes it down. Any passes of `before_start` run on threads."""
        self._before_start, self._preparing = before_start, False
        self.startup_seconds = 0.0
        self.section, self.paths, self.memory, self._stack = section, paths, memory, stack
        self._supervisor: WorkerSupervisor | None = None

    def client(self) -> Any:
        if self._preparing:
            return None
        if self._supervisor is None:
            self._preparing = True
            try:
                self._before_start()
            finally:
                self._preparing = False
            section, stack, started = self.section, self._stack, time.perf_counter()
            stack.enter_context(dask.config.set(SETTINGS))
            stack.enter_context(_silenced_logs())
            if isinstance(section, Running):
                client, launch = _connect(section), None
                stack.callback(client.close)
            else:
                client, launch = _start_scheduler(section, self.memory, stack)
            stack.enter_context(_explaining_loss(client))
            size = worker_count(section)
            self._supervisor = WorkerSupervisor(client, size, section.wait, self.paths, launch)
            stack.callback(self._supervisor.stop_workers)
            self._supervisor.wait_for_workers(1 if isinstance(section, Queue) else size)
            self.startup_seconds = time.perf_counter() - started
        return self._supervisor.client

    def supervise(self) -> None:
        assert self._supervisor is not None
        self._supervisor.supervise()


def _start_scheduler(
    section: Local | Queue, memory: int, stack: ExitStack
) -> tuple[Any, Callable[[str], WorkerHandle]]:
    """A client of a new TLS scheduler, and a function that launches a worker of a given name."""
    security = Security.temporary()
    folder = Path(tempfile.mkdtemp(prefix="cluster-", dir=current().scratch)).absolute()
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    (folder / KEY_FILE).touch(mode=0o600)
    (folder / KEY_FILE).write_text(security.tls_worker_key)
    (folder / CERTIFICATE_FILE).write_text(security.tls_worker_cert)

    options: dict[str, Any] = {"protocol": "tls://", "port": 0, "security": security}
    if isinstance(section, Local):
        options["host"] = "127.0.0.1"
    elif section.interface:
        options["interface"] = section.interface
    else:
        options["host"] = section.host or socket.gethostname()
    if section.dashboard:
        check_dashboard(section)
        options |= {"dashboard": True, "dashboard_address": section.dashboard}
    scheduler = {
        "cls": Scheduler if section.dashboard else _SchedulerWithoutHttp,
        "options": options,
    }
    try:
        cluster = SpecCluster(scheduler=scheduler, security=security, silence_logs=False)
    except RuntimeError as error:
        raise ClusterError(
            f'The scheduler cannot listen on this machine ({error}). Check "host", "interface" '
            'and "dashboard" in the cluster section.'
        ) from None
    stack.enter_context(cluster)
    if section.dashboard:
        server = cluster.scheduler.http_server
        current().progress.say(f"the dashboard is at http://{server.address}:{server.port}/status")
    client = Client(cluster, security=security, set_as_default=False)
    stack.callback(client.close)

    def launch(name: str) -> WorkerHandle:
        spec = WorkerSpec(cluster.scheduler_address, name, folder, memory)
        if isinstance(section, Local):
            return LocalWorker(section, spec)
        return QueuedWorker(section, spec, client)

    return client, launch


def _connect(section: Running) -> Any:
    security = None
    if section.tls_ca_file or section.tls_cert:
        security = Security(
            require_encryption=True,
            tls_ca_file=section.tls_ca_file,
            tls_client_cert=section.tls_cert,
            tls_client_key=section.tls_key,
        )
    timeout = min(section.wait, _CONNECT_SECONDS)
    try:
        address = section.address or _address_in(Path(str(section.file)), section.wait)
        return Client(address, security=security, timeout=timeout, set_as_default=False)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise ClusterError(
            f"The scheduler at {section.address or section.file} cannot be reached ({error}). "
            "Check that it is running, its address, and the TLS files."
        ) from None


def _address_in(file: Path, timeout: float) -> str:
    """The address in a scheduler file, which may not have been written yet."""
    deadline = time.monotonic() + timeout
    if not file.exists():
        current().progress.say(f"waiting for the scheduler file {file}")
    while True:
        try:
            return str(json.loads(file.read_bytes())["address"])
        except (FileNotFoundError, KeyError, ValueError):
            if time.monotonic() > deadline:
                raise OSError(f"the file held no address after {timeout:g} s") from None
            time.sleep(0.2)


@contextmanager
def _explaining_loss(client: Any) -> Iterator[None]:
    """Name a lost scheduler as the cause. Each of Dask's calls fails in its own way without one."""
    address = client.scheduler.address
    try:
        yield
    except Exception as error:
        if client.status == "running" and not isinstance(error, CommClosedError):
            raise
        raise ClusterError(
            f"The scheduler at {address} was lost. Start it again, or check the network; the same "
            "command then carries on."
        ) from None


@contextmanager
def _silenced_logs() -> Iterator[None]:
    """Silence Dask's logs of workers coming and going. The supervisor reports what matters."""
    loggers = [logging.getLogger(name) for name in ("distributed", "distributed.client", "tornado")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
