"""Waits for a cluster's workers, replaces lost ones, and gives up if too few join in time."""

import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from dimpipe.engine.session import current
from dimpipe.errors import ClusterError
from dimpipe.job.cluster.checks import SharedPaths, check_workers
from dimpipe.job.cluster.launch import WorkerHandle
from dimpipe.units import counted

_POLL_SECONDS = 0.5
_REMINDER_SECONDS = 60.0
# Consecutive failed starts to tolerate once any worker has joined. Before that, none are.
_MOST_FAILED_STARTS = 5
_LOG_LINES = 5


class WorkerSupervisor:
    """Keeps `size` workers running. Without `launch`, it only checks those that join."""

    def __init__(
        self,
        client: Any,
        size: int,
        timeout: float,
        paths: SharedPaths,
        launch: Callable[[str], WorkerHandle] | None = None,
    ) -> None:
        self.client, self.size, self.timeout = client, size, timeout
        self.paths, self.launch = paths, launch
        self._launched: dict[str, WorkerHandle] = {}
        self._joined_names: set[str] = set()
        self._checked_addresses: set[str] = set()
        self._n_launches = self._n_failed_starts = 0
        self._last_poll = self._last_reminder = -float("inf")
        self._waiting_since = time.monotonic()

    def wait_for_workers(self, count: int) -> None:
        while self._poll(count) < count:
            time.sleep(_POLL_SECONDS / 10)

    def supervise(self) -> None:
        if time.monotonic() - self._last_poll >= _POLL_SECONDS:
            self._poll(needed=1)

    def stop_workers(self) -> None:
        while self._launched:
            _, worker = self._launched.popitem()
            worker.stop()

    def _poll(self, needed: int) -> int:
        """Check new workers, replace lost ones, and return how many there are."""
        # A long gap between polls was spent on other work, and does not count towards the timeout.
        if time.monotonic() - self._last_poll > _REMINDER_SECONDS:
            self._waiting_since = time.monotonic()
        workers = self.client.scheduler_info(n_workers=-1)["workers"]
        if new := [address for address in workers if address not in self._checked_addresses]:
            check_workers(self.client, new, self.paths)
            self._checked_addresses.update(new)
        if self.launch is not None:
            self._drop_lost({worker["name"] for worker in workers.values()})
            while len(self._launched) < self.size:
                self._n_launches += 1
                name = f"worker-{self._n_launches}"
                self._launched[name] = self.launch(name)
        now = self._last_poll = time.monotonic()
        seconds_left = self.timeout - (now - self._waiting_since)
        if len(workers) >= needed:
            self._waiting_since, self._last_reminder = now, -float("inf")
        elif seconds_left < 0:
            raise ClusterError(
                f"Only {len(workers)} of {counted(self.size, 'worker')} had joined after "
                f'{self.timeout:g} s. Check the queue or the cluster, or raise "wait" in the '
                "cluster section; running again carries on."
            )
        elif now - self._last_reminder > _REMINDER_SECONDS:
            self._last_reminder = now
            current().progress.say(
                f"waiting for workers: {len(workers)} of {self.size} have joined; "
                f"giving up in {timedelta(seconds=round(seconds_left))}"
            )
        return len(workers)

    def _drop_lost(self, present: set[str]) -> None:
        """Stop and forget the workers that have left, or that ended without joining."""
        for name, worker in list(self._launched.items()):
            had_joined = name in self._joined_names
            if name in present:
                if not had_joined:
                    self._joined_names.add(name)
                    self._n_failed_starts = 0
            elif had_joined or worker.ended():
                self._launched.pop(name).stop()
                if not had_joined:
                    self._n_failed_starts += 1
                tolerated = _MOST_FAILED_STARTS if self._checked_addresses else 0
                if self._n_failed_starts > tolerated:
                    raise ClusterError(f"A worker ended before it joined. {_log_tail(worker.log)}")
                current().progress.say(f"{name} was lost; replacing it")


def _log_tail(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    return "\n".join(["Its log ends:", *lines[-_LOG_LINES:]]) if lines else "Its log is empty."
