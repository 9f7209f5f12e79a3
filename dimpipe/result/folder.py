"""Writes a result so that nothing is lost: the old one stays whole until the new one is.

Work goes on in a hidden folder inside the output. Once its manifest is there the new result is
whole, and its entries are moved up, the manifest last. A move that was cut off is finished by the
next run.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dimpipe.errors import JobError, listing
from dimpipe.result.manifest import MANIFEST, find_manifest, write_manifest

_WORK = ".dimpipe-unfinished"
# What file managers leave in a folder that was only looked at.
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


class ResultFolder:
    def __init__(self, path: Path, inputs: list[Path]) -> None:
        """Refuses a path that belongs to an input or to someone else. Writes nothing."""
        self.path = path
        self._work = path / _WORK
        self.draft = self._work / "result"
        self.scratch = self._work / "scratch"
        for source in inputs:
            ours, theirs = path.resolve(), source.resolve()
            if ours.is_relative_to(theirs) or theirs.is_relative_to(ours):
                raise JobError(
                    f"The output {path} overlaps the input {source}. Choose an output folder that "
                    "is neither inside the input nor around it."
                )
        nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        if not nearest.is_dir():
            raise JobError(f"{nearest} is a file, so {path} cannot be a folder. Choose another.")
        found = sorted(set(os.listdir(path)) - _LITTER) if path.exists() else []
        if found and _WORK not in found and self.manifest() is None:
            raise JobError(
                f"{path} is not a dimpipe result, and holds {listing(found, 3)}. dimpipe "
                "writes only into its own folders: choose a new or empty one."
            )

    def manifest(self) -> dict[str, Any] | None:
        return find_manifest(self.path)

    def holds(self, fingerprint: str) -> bool:
        """Whether this very work has been done, and its result is still here."""
        manifest = self.manifest()
        if manifest is None or manifest["fingerprint"] != fingerprint:
            return False
        return all((self.path / entry).exists() for entry in manifest["entries"])

    def finish_interrupted_move(self) -> None:
        if find_manifest(self.draft) is not None:
            with self._locked():
                self._move_up()

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """An empty folder to fill and then `commit`. After a failure, no trace of it is left."""
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        try:
            with self._locked():
                for folder in (self.draft, self.scratch):
                    shutil.rmtree(folder, ignore_errors=True)
                    folder.mkdir()
                yield self.draft
        finally:
            for folder in made:
                with suppress(OSError):  # not empty: the result is in it
                    folder.rmdir()

    def commit(self, contents: dict[str, Any]) -> None:
        old = self.manifest() or {"entries": []}
        for entry in set(os.listdir(self.draft)) - set(old["entries"]):
            if os.path.lexists(self.path / entry):
                raise JobError(f"{self.path / entry} was not written by dimpipe. Move it away.")
        write_manifest(self.draft, contents)
        self._move_up()

    def _move_up(self) -> None:
        replaced = self._work / "replaced"
        replaced.mkdir(exist_ok=True)
        if (self.path / MANIFEST).exists():
            (self.path / MANIFEST).replace(replaced / MANIFEST)
        old, new = find_manifest(replaced), find_manifest(self.draft)
        assert new is not None
        waiting = set(os.listdir(self.draft))
        # Matching against the folder's own listing keeps a doctored manifest from reaching outside.
        for entry in set(os.listdir(self.path)) & set(old["entries"] if old else []):
            if entry in waiting or entry not in new["entries"]:
                (self.path / entry).replace(replaced / entry)
        for entry in [*(waiting - {MANIFEST}), MANIFEST]:
            (self.draft / entry).replace(self.path / entry)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._work.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._work / "lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise JobError(
                f"Another run is writing to {self.path}. Wait for it, or choose another output."
            ) from None
        try:
            yield
        finally:
            if find_manifest(self.draft) is None:  # or else it holds the only whole result
                shutil.rmtree(self._work, ignore_errors=True)
            lock.release()
