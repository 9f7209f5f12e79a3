"""Keeps a cluster's workers up to strength, and gives up when there are none for too long."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from dimpipe.engine.session import current
from dimpipe.errors import ClusterError
from dimpipe.job.cluster.checks import SharedPaths, check_workers
from dimpipe.job.cluster.launch import WorkerHandle
from dimpipe.units import counted

_ROUND_SECONDS = 0.5
_REMINDER_SECONDS = 60.0
# In a row, once some worker has started; before that, one is enough to show a fault.
_MOST_FALSE_STARTS = 5
_LOG_LINES = 5

Launcher = Callable[[str], tuple[WorkerHandle, Path]]
"""Starts the worker of this name, and says where its log is."""


@dataclass
class _Member:
    launched: WorkerHandle
    log: Path
    joined: bool = False


class WorkerSupervisor:
    def __init__(
        self, client: Any, size: int, patience: float, needs: SharedPaths, launch: Launcher | None
    ) -> None:
        """With no `launch`, someone else provides the workers."""
        self.client, self.size, self.patience = client, size, patience
        self.needs, self.launch = needs, launch
        self._members: dict[str, _Member] = {}
        self._checked: set[str] = set()
        self._launches = self._false_starts = 0
        self._last_round = self._last_reminder = -float("inf")
        self._last_staffed = time.monotonic()

    def assemble(self, least: int) -> None:
        """Wait for this many workers."""
        while self._round(least) < least:
            time.sleep(_ROUND_SECONDS / 10)

    def supervise(self) -> None:
        if time.monotonic() - self._last_round >= _ROUND_SECONDS:
            self._round(least=1)

    def disband(self) -> None:
        while self._members:
            self._members.popitem()[1].launched.stop()

    def _round(self, least: int) -> int:
        # Time that we spent on other things is not time spent waiting.
        if time.monotonic() - self._last_round > _REMINDER_SECONDS:
            self._last_staffed = time.monotonic()
        workers = self.client.scheduler_info(n_workers=-1)["workers"]
        if new := [address for address in workers if address not in self._checked]:
            check_workers(self.client, new, self.needs)
            self._checked.update(new)
        if self.launch is not None:
            self._replace_lost({worker["name"] for worker in workers.values()}, self.launch)
        now = self._last_round = time.monotonic()
        if len(workers) >= least:
            self._last_staffed, self._last_reminder = now, -float("inf")
        elif now - self._last_staffed > self.patience:
            raise ClusterError(
                f"Only {len(workers)} of {counted(self.size, 'worker')} had joined after "
                f'{self.patience:g} s. Check the queue or the cluster, or raise "wait" in the '
                "cluster section; running again carries on."
            )
        elif now - self._last_reminder > _REMINDER_SECONDS:
            self._last_reminder, left = now, self.patience - (now - self._last_staffed)
            waiting = f"waiting for workers: {len(workers)} of {self.size} have joined"
            current().progress.say(f"{waiting}; giving up in {timedelta(seconds=round(left))}")
        return len(workers)

    def _replace_lost(self, present: set[str], launch: Launcher) -> None:
        for name, member in list(self._members.items()):
            if name in present:
                if not member.joined:
                    member.joined, self._false_starts = True, 0
            elif member.joined or member.launched.ended():
                self._members.pop(name).launched.stop()
                self._false_starts += not member.joined
                if self._false_starts > (_MOST_FALSE_STARTS if self._checked else 0):
                    raise ClusterError(
                        f"A worker ended before it joined. {_last_words(member.log)}"
                    )
                current().progress.say(f"{name} was lost; replacing it")
        while len(self._members) < self.size:
            self._launches += 1
            name = f"worker-{self._launches}"
            self._members[name] = _Member(*launch(name))


def _last_words(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    return "\n".join(["Its log ends:", *lines[-_LOG_LINES:]]) if lines else "Its log is empty."
