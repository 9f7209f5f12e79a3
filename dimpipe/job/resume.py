"""The unfinished work of one job: taken up if an earlier run left it, and else begun."""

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
# Bad data that is met sooner than this leaves nothing behind.
_WORTH_KEEPING_SECONDS = 10


class ResumeState:
    """Its folder is named for its job, input and code, so that nothing stale is taken up."""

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
        """Those of the first run if they are still to be had, so that its plan is made again."""
        try:
            earlier = json.loads((self.home / _RESOURCES).read_bytes())
            planned = Resources(**earlier | {"capacity": Capacity(**earlier["capacity"])})
        except (FileNotFoundError, ValueError):
            return offered
        same_kind = planned.capacity.cluster == offered.capacity.cluster
        return planned if same_kind and planned.memory <= offered.memory else offered

    def begin(self, resources: Resources) -> None:
        """Clear away other jobs' work. Only now: a mistyped command must not cost a night's."""
        draft, others = self.folder.draft, _attempts(self.folder) - {self.home.name}
        if others:
            current().progress.say("the job, its input or the code has changed: starting afresh")
        # Only chunks that passes wrote can be carried on.
        for name in names_in(draft) - (set() if others else {DATA}):
            remove(draft / name)
        for name in others:
            remove(self.folder.work / name)
        make_folder(draft)
        for half_written in () if is_remote(draft) else draft.rglob("*.partial"):
            half_written.unlink()
        record = json.dumps(asdict(resources)).encode()
        write_whole(self.home / _RESOURCES, lambda file: file.write(record))

    def forget_resources(self) -> None:
        remove(self.home / _RESOURCES)

    def set_aside(self, *, bad_data: bool) -> None:
        """After a failure: keep what a later run can use, and leave no trace otherwise."""
        self.folder.unfinished = self.journal.stopping = True
        with suppress(OSError):
            self.journal.flush()
        begun = (self.home / _RESOURCES).exists() and bool(names_in(self.folder.draft))
        kept = any(name.startswith(KEPT_SCRATCH) for name in names_in(self.scratch))
        progress = begun or kept or bool(names_in(self.journal.folder))
        brief = time.monotonic() - self._started < _WORTH_KEEPING_SECONDS
        if not self._resumed and (not progress or (bad_data and brief)):
            remove(self.home)
        self.folder.unfinished = bool(_attempts(self.folder))


def is_others_work(folder: ResultFolder, identity: str) -> bool:
    return bool(_attempts(folder) - {f"{_PREFIX}{identity}"})


def _attempts(folder: ResultFolder) -> set[str]:
    return {name for name in names_in(folder.work) if name.startswith(_PREFIX)}
