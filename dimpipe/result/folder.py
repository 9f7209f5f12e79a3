"""Writes a result so that nothing is lost: the old one stays whole until the new one is.

Work goes on in a hidden folder inside the output, which stays if the run is cut off. Once its
manifest is there the new result is whole, and its entries are moved up, the manifest last. A move
that was cut off is finished by the next run. In an object store, `remote` takes the place of moves.
"""

from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from typing import Any

import zarr

from dimpipe.errors import JobError, listing
from dimpipe.result.lock import LOCK, locked
from dimpipe.result.manifest import MANIFEST, WORK, find_manifest, write_manifest
from dimpipe.result.model import MODEL
from dimpipe.result.remote import RemoteDraft, clear_work
from dimpipe.result.rows import DATA
from dimpipe.storage.paths import AnyPath, is_remote, make_folder, names_in, overlap, remove
from dimpipe.storage.zarr.chunks import Chunks
from dimpipe.storage.zarr.missing_chunks import check_chunks
from dimpipe.storage.zarr.stores import open_zarr

# What file managers and version control leave in a folder that is otherwise empty.
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep", ".gitignore"}


class ResultFolder:
    """An output folder, with the hidden `work` folder and the `draft` of a result inside it."""

    def __init__(self, path: AnyPath, inputs: Sequence[AnyPath]) -> None:
        """Refuses a path that belongs to an input or to someone else. Writes nothing."""
        self.path = path
        self.work = path.absolute() / WORK
        self.draft = self.work / "result"
        self.unfinished = False
        """Set to keep the work for a later run to carry on."""
        for source in inputs:
            if overlap(path, source):
                raise JobError(
                    f"The output {path} overlaps the input {source}. Choose an output folder that "
                    "is neither inside the input nor around it."
                )
        for above in (path, *path.absolute().parents):
            if above.is_file():
                raise JobError(f"{above} is a file, so {path} cannot be a folder. Choose another.")
        found = sorted(names_in(path) - _LITTER)
        if found and WORK not in found and self.manifest() is None:
            if {MANIFEST, MODEL} <= set(found):
                raise JobError(f"{path / MANIFEST} is damaged. Restore it, or remove {path}.")
            raise JobError(
                f"{path} is not a dimpipe result, and holds {listing(found, 3)}. dimpipe "
                "writes only into its own folders: choose a new or empty one."
            )

    def manifest(self) -> dict[str, Any] | None:
        return find_manifest(self.path)

    def finish_interrupted_move(self) -> None:
        if find_manifest(self.draft) is not None:
            with self.writing():
                self._publish()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Lock the folder. Unless the work is `unfinished`, no trace of it is left afterwards."""
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        try:
            with locked(self.work, self.path):
                try:
                    yield
                finally:
                    # A draft with a manifest may be the only whole result.
                    if not self.unfinished and find_manifest(self.draft) is None:
                        self._clear_work()
                        with suppress(OSError):
                            remove(self.work)
        finally:
            for folder in made:
                with suppress(OSError):  # not empty: the result is in it
                    folder.rmdir()

    def _clear_work(self) -> None:
        for name in names_in(self.work) - {LOCK}:
            with suppress(OSError):
                remove(self.work / name)

    def commit(self, contents: dict[str, Any]) -> None:
        """Write the draft's manifest, and put the draft in place of any earlier result."""
        if in_the_way := names_in(self.draft) & self._foreign_entries():
            raise JobError(
                f"{self.path / min(in_the_way)} was not written by dimpipe. Move it away."
            )
        write_manifest(self.draft, contents)
        self._publish()

    def _old_entries(self) -> list[str]:
        manifest = self.manifest()
        return manifest["entries"] if manifest else []

    def _foreign_entries(self) -> Set[str]:
        return names_in(self.path) - set(self._old_entries())

    def _publish(self) -> None:
        """Move the draft's entries into the output. After a crash, it is safe to run again."""
        replaced = self.work / "replaced"
        make_folder(replaced)
        if (self.path / MANIFEST).exists():
            (self.path / MANIFEST).replace(replaced / MANIFEST)
        old, new = find_manifest(replaced), find_manifest(self.draft)
        assert new is not None
        waiting = names_in(self.draft) & set(new["entries"])
        stale = set(old["entries"] if old else []) - set(new["entries"])
        # Matching against the folder's own listing keeps a doctored manifest from reaching outside.
        for entry in names_in(self.path) & (stale | waiting):
            remove(self.path / entry)
        for entry in [*waiting, MANIFEST]:
            (self.draft / entry).replace(self.path / entry)


class RemoteResultFolder(ResultFolder):
    """A result at a URL. Its `draft` is a local folder, which exists only while it is `writing`."""

    def finish_interrupted_move(self) -> None:
        draft = RemoteDraft(self.path, self.work, ())
        if draft.is_interrupted():
            with locked(self.work, self.path):
                draft.finish()
                clear_work(self.work)

    @contextmanager
    def writing(self) -> Iterator[None]:
        with locked(self.work, self.path):
            old = self._old_entries()
            self._remote = draft = RemoteDraft(self.path, self.work, {*old, DATA, MODEL, MANIFEST})
            with draft.staging(old) as self.draft:
                try:
                    yield
                finally:
                    if draft.published:
                        clear_work(self.work)
                    elif not (draft.whole or self.unfinished):
                        draft.abandon()
                        clear_work(self.work)

    def _foreign_entries(self) -> Set[str]:
        return self._remote.taken

    def _publish(self) -> None:
        self._remote.publish()


def result_folder(path: AnyPath, inputs: Sequence[AnyPath]) -> ResultFolder:
    return (RemoteResultFolder if is_remote(path) else ResultFolder)(path, inputs)


def check_integrity(folder: AnyPath, manifest: dict[str, Any]) -> None:
    """Refuse a result that lacks a chunk. This only lists them; reading finds altered ones."""
    for entry in manifest["entries"]:
        root = open_zarr(folder / entry) if entry.endswith(".zarr") else None
        for key, node in root.members(None) if isinstance(root, zarr.Group) else ():
            if isinstance(node, zarr.Array) and node.ndim and node.size:
                check_chunks(Chunks(node, f"{folder}/{entry}/{key}"))
