"""What a run keeps on disk so that, if it is cut off, the same command can carry on."""

import json
import time
from contextlib import suppress
from dataclasses import asdict

from dimpipe.engine.journal import Journal
from dimpipe.engine.session import Capacity, current
from dimpipe.engine.writing import KEPT_SCRATCH
from dimpipe.job.resources import Resources
from dimpipe.result.folder import ResultFolder
from dimpipe.result.rows import DATA
from dimpipe.storage.paths import is_remote, make_folder, names_in, remove, write_whole

_PREFIX = "attempt-"
_RESOURCES = "resources.json"
# A run that fails on bad data sooner than this keeps nothing.
_WORTH_KEEPING_SECONDS = 10


class ResumeState:
    """One job's journal, scratch and planned resources, inside the result's work folder.

    Their folder is named by a hash of the job, its input and the code, so stale work is never used.
    """

    def __init__(self, folder: ResultFolder, identity: str) -> None:
        self.folder, self.home = folder, folder.work / f"{_PREFIX}{identity}"
        self.scratch = self.home / "scratch"
        self._resumed, self._started = self.home.exists(), time.monotonic()
        self.journal = Journal(self.home / "journal", identity)
        for name in names_in(self.scratch):
            if not name.startswith(KEPT_SCRATCH):
                remove(self.scratch / name)
        make_folder(self.scratch)

    def resources(self, offered: Resources) -> Resources:
        """The resources to plan for: the first run's, if they fit in those offered.

        The same resources give the same plan, and only then does the journal match.
        """
        try:
            earlier = json.loads((self.home / _RESOURCES).read_bytes())
            planned = Resources(**earlier | {"capacity": Capacity(**earlier["capacity"])})
        except (FileNotFoundError, ValueError):
            return offered
        same_kind = planned.capacity.cluster == offered.capacity.cluster
        return planned if same_kind and planned.memory <= offered.memory else offered

    def begin(self, resources: Resources) -> None:
        """Delete other jobs' work, and record the resources.

        This waits until the job has been planned, so that a mistyped command loses no saved work.
        """
        draft = self.folder.draft
        others = _saved_states(self.folder) - {self.home.name}
        if others:
            current().progress.say(
                "the job, its input or the code may have changed: starting afresh"
            )
        # Of the draft, only this job's chunks of rows can be resumed.
        resumable = set() if others else {DATA}
        for name in names_in(draft) - resumable:
            remove(draft / name)
        for name in others:
            remove(self.folder.work / name)
        make_folder(draft)
        if not is_remote(draft):
            for half_written in draft.rglob("*.partial"):
                half_written.unlink()
        record = json.dumps(asdict(resources)).encode()
        write_whole(self.home / _RESOURCES, lambda file: file.write(record))

    def forget_resources(self) -> None:
        remove(self.home / _RESOURCES)

    def discard(self) -> None:
        """Keep none of this job's work."""
        remove(self.folder.draft)
        remove(self.home)

    def save_after_failure(self, *, bad_data: bool) -> None:
        """Keep what a later run can use. If there is nothing, leave no trace."""
        self.folder.unfinished = self.journal.stopping = True
        with suppress(OSError):
            self.journal.flush()
        begun = (self.home / _RESOURCES).exists() and bool(names_in(self.folder.draft))
        kept = any(name.startswith(KEPT_SCRATCH) for name in names_in(self.scratch))
        progress = begun or kept or bool(names_in(self.journal.folder))
        brief = time.monotonic() - self._started < _WORTH_KEEPING_SECONDS
        if not self._resumed and (not progress or (bad_data and brief)):
            remove(self.home)
        self.folder.unfinished = bool(_saved_states(self.folder))


def has_other_jobs_work(folder: ResultFolder, identity: str) -> bool:
    return bool(_saved_states(folder) - {f"{_PREFIX}{identity}"})


def _saved_states(folder: ResultFolder) -> set[str]:
    return {name for name in names_in(folder.work) if name.startswith(_PREFIX)}
