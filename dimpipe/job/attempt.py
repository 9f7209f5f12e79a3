"""Takes up the work that an earlier run of the same job left unfinished, or clears it away."""

import json
from dataclasses import asdict
from typing import Any

from dimpipe.core.session import Capacity, current
from dimpipe.core.targets import KEPT_SCRATCH
from dimpipe.job.resources import Resources
from dimpipe.result.folder import ResultFolder
from dimpipe.result.rows import DATA
from dimpipe.store.places import Place, is_remote, make_folder, names_in, remove, write_whole

_RECORD = "attempt.json"


def is_other_work(folder: ResultFolder, fingerprint: str) -> bool:
    return bool(_read_record(folder).get("fingerprint", fingerprint) != fingerprint)


def _read_record(folder: ResultFolder) -> Any:
    try:
        return json.loads((folder.work / _RECORD).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}


class Attempt:
    def __init__(self, folder: ResultFolder, fingerprint: str) -> None:
        self.folder, self.fingerprint = folder, fingerprint
        self.scratch, self.journal = folder.work / "scratch", folder.work / "journal"
        self._record = _read_record(folder)
        if self._record.get("fingerprint") != fingerprint:
            if names_in(self.journal):
                current().progress.say("the job or its input has changed: starting afresh")
            self._record = {}
            folder.clear_work()
        self._sweep()
        for place in (self.scratch, folder.draft):
            make_folder(place)

    def resources(self, offered: Resources) -> Resources:
        """Those of the first run if they are still to be had, so that its plan is made again."""
        if earlier := self._record.get("resources"):
            planned = Resources(**earlier | {"capacity": Capacity(**earlier["capacity"])})
            same_kind = planned.capacity.cluster == offered.capacity.cluster
            if same_kind and planned.memory <= offered.memory:
                return planned
        self._save(offered)
        return offered

    def forget_resources(self) -> None:
        self._save(None)

    def has_progress(self) -> bool:
        kept = any(name.startswith(KEPT_SCRATCH) for name in names_in(self.scratch))
        return kept or bool(names_in(self.journal) or names_in(self.folder.draft))

    def _save(self, resources: Resources | None) -> None:
        record = {"fingerprint": self.fingerprint, "resources": resources and asdict(resources)}
        write_whole(
            self.folder.work / _RECORD, lambda file: file.write(json.dumps(record).encode())
        )

    def _sweep(self) -> None:
        """Remove what cannot be carried on: only chunks that passes wrote can."""
        for name in names_in(self.scratch):
            if not name.startswith(KEPT_SCRATCH):
                remove(self.scratch / name)
        draft: Place = self.folder.draft
        for name in names_in(draft) - {DATA}:
            remove(draft / name)
        if not is_remote(draft):
            for half_written in draft.rglob("*.partial"):
                half_written.unlink()
