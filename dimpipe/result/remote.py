"""Drafts an output for a URL, and publishes it without copying a chunk.

`storage.zarr.staged` says how. The small files go up first as one archive: once that is there the
new output is whole, and a publication that is cut off is finished from it.
"""

import asyncio
import io
import re
import tempfile
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync

from dimpipe.result.lock import LOCK
from dimpipe.result.manifest import MANIFEST
from dimpipe.storage.paths import AnyPath, keys_under, remove_keys, zarr_store
from dimpipe.storage.zarr.staged import STAGES, Stage, separator_of

_ARCHIVE, _SAVED = "whole.zip", "saved"
_ROOT = re.compile(r"([^/]+\.zarr/)?zarr\.json")
_DOTTED = re.compile(rb'"separator":\s*"\."')


class RemoteDraft:
    """The draft of a result folder, or of one store, whose `work` folder is locked."""

    def __init__(self, url: AnyPath, work: AnyPath, entries: Collection[str] | None) -> None:
        """`entries` are the names under `url` that it may replace, if not all."""
        self.url, self.work, self.entries = url, work, entries
        self.whole = self.published = False

    def _our_keys(self, keys: list[str]) -> list[str]:
        return [key for key in keys if self.entries is None or _top(key) in self.entries]

    @contextmanager
    def staging(self, old: Collection[str] | None = None) -> Iterator[Path]:
        """Yields the local folder to fill. `old` are the entries of the result that is there."""
        keys = keys_under(self.url)
        others = {_top(key) for key in keys if not separator_of(key)} - {*(old or ()), MANIFEST}
        self.taken = frozenset(() if old is None else others)
        if self.entries is not None:
            self.entries = set(self.entries) - self.taken
        keys = self._our_keys(keys)
        root = next(filter(_ROOT.fullmatch, keys), None)
        self.separator = "." if root and not _DOTTED.search(_read(self.url, root)) else "/"
        clean = all(separator_of(key) != self.separator for key in keys)
        stage = Stage(str(self.url), self.separator, str(self.work / _SAVED), clean, self.taken)
        with tempfile.TemporaryDirectory(prefix="dimpipe-") as name:
            self.folder = Path(name)
            for key in () if clean else keys_under(self.work / _SAVED):
                if ".." not in key.split("/") and not key.startswith("/"):
                    (self.folder / key).parent.mkdir(parents=True, exist_ok=True)
                    (self.folder / key).write_bytes(_read(self.work / _SAVED, key))
            STAGES[self.folder] = stage
            try:
                yield self.folder
            finally:
                del STAGES[self.folder]

    def abandon(self) -> None:
        """Remove the draft's chunks."""
        keys = self._our_keys(keys_under(self.url))
        remove_keys(self.url, [key for key in keys if separator_of(key) == self.separator])

    def publish(self) -> None:
        found = filter(Path.is_file, self.folder.rglob("*"))
        files = {file.relative_to(self.folder).as_posix(): file.read_bytes() for file in found}
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            archive.comment = "\n".join([self.separator, *(self.entries or ())]).encode()
            for key, contents in files.items():
                archive.writestr(key, contents)
        self.whole = True  # from here on, its chunks may be those of the only whole output
        _write(self.work, {_ARCHIVE: packed.getvalue()})
        self._put_in_place(files)

    def is_interrupted(self) -> bool:
        return bool((self.work / _ARCHIVE).is_file())

    def finish(self) -> None:
        """Finish a publication that was cut off."""
        with zipfile.ZipFile(io.BytesIO(_read(self.work, _ARCHIVE))) as archive:
            self.separator, *entries = archive.comment.decode().split("\n")
            self.entries = None if self.entries is None else entries
            names = (key for key in archive.namelist() if ".." not in key.split("/"))
            self._put_in_place({key: archive.read(key) for key in names})

    def _put_in_place(self, files: dict[str, bytes]) -> None:
        """The manifest and roots mark an output as whole: remove them first, write them last."""
        old = self._our_keys(keys_under(self.url))
        arrays = {key.removesuffix("zarr.json") for key in files}

        def is_new(key: str) -> bool:
            return separator_of(key) == self.separator and key.rpartition("c")[0] in arrays

        for rank in (2, 1, 0):
            remove_keys(self.url, [key for key in old if _rank(key) == rank and not is_new(key)])
        for rank in (0, 1, 2):
            _write(self.url, {key: files[key] for key in files if _rank(key) == rank})
        self.published = True


def clear_work(work: AnyPath) -> None:
    remove_keys(work, set(keys_under(work)) - {LOCK})


def _top(key: str) -> str:
    return key.partition("/")[0]


def _rank(key: str) -> int:
    """2 for the manifest, 1 for a store's root, and 0 for anything else."""
    return 2 if key == MANIFEST else int(bool(_ROOT.fullmatch(key)))


def _read(folder: AnyPath, key: str) -> bytes:
    return bytes(sync(zarr_store(folder).get(key, default_buffer_prototype())).to_bytes())


def _write(folder: AnyPath, files: Mapping[str, bytes]) -> None:
    store, buffer = zarr_store(folder), default_buffer_prototype().buffer

    async def together() -> None:
        writes = (store.set(key, buffer.from_bytes(contents)) for key, contents in files.items())
        # A failure is raised only once no write is under way.
        for error in filter(None, await asyncio.gather(*writes, return_exceptions=True)):
            raise error

    sync(together())
