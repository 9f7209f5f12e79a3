"""Temporary files and folders, and parsed values that spill to them when they are many."""

import os
import shutil
import tempfile
import uuid
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dimpipe.arrays.core import Array, DType
from dimpipe.storage.paths import AnyPath, is_remote
from dimpipe.storage.source import MetaSource, Source, check_matrix
from dimpipe.storage.stored import Loaded, RawArray, Stored


def scratch_folder(parent: AnyPath | None) -> AnyPath:
    """A new folder under `parent`, or under the system's temporary folder."""
    if parent is not None and is_remote(parent):
        return parent / uuid.uuid4().hex
    return Path(tempfile.mkdtemp(prefix="dimpipe-", dir=parent))


class ScratchFolder:
    """A folder in which any worker may make files, to last while its owner refers to any of them.

    It is made with its first file.
    """

    def __init__(self, path: Path, kept: bool) -> None:
        self.path, self.kept = path, kept
        """Whether it outlasts a run that is cut off."""

    @classmethod
    def owned(cls, parent: Path | None, name: str, journal: Any = None) -> "ScratchFolder":
        """The folder of this name, which this process removes unless the `journal` is stopping."""
        path = Path(parent or tempfile.gettempdir()).absolute() / name
        if (folder := _OWNED.get(path)) is None:
            folder = _OWNED[path] = cls(path, kept=journal is not None)
            weakref.finalize(folder, _remove_folder, path, journal)
        return folder

    def __reduce__(self) -> tuple[Any, ...]:
        return _folder_at, (self.path, self.kept)


_OWNED: weakref.WeakValueDictionary[Path, ScratchFolder] = weakref.WeakValueDictionary()


def _folder_at(path: Path, kept: bool) -> ScratchFolder:
    """What comes back from a worker must refer to the owner's own object, to keep it alive."""
    return _OWNED.get(path) or ScratchFolder(path, kept)


def _remove_folder(path: Path, journal: Any) -> None:
    if not (journal and journal.stopping):
        shutil.rmtree(path, ignore_errors=True)


class ScratchFile:
    """A temporary file. It goes with its `ScratchFolder`, or else when nothing refers to it."""

    def __init__(
        self, folder: Path | ScratchFolder | None, suffix: str = "", *, name: str = ""
    ) -> None:
        """A `name` is that of a file which the `ScratchFolder` has already."""
        self.folder = folder
        if isinstance(folder, ScratchFolder):
            folder.path.mkdir(0o700, exist_ok=True)
            self.path = folder.path / (name or uuid.uuid4().hex + suffix)
            self.path.touch()
            return
        descriptor, name = tempfile.mkstemp(suffix, "dimpipe-", folder)
        os.close(descriptor)
        self.path = Path(name)
        weakref.finalize(self, _remove, name)


def _remove(name: str) -> None:
    with suppress(OSError):  # its folder may have been removed already
        os.remove(name)


@dataclass(frozen=True)
class Room:
    """Where parsed values may go."""

    folder: Path | ScratchFolder | None
    memory: int
    """An array larger than this goes to a file."""


class Spool:
    """An array that grows along its first axis: in memory at first, and then in a file."""

    def __init__(self, room: Room, dtype: DTypeLike, row: tuple[int, ...] = ()) -> None:
        self.room, self.dtype, self.row = room, np.dtype(dtype), row
        self.length = 0
        self._held = bytearray()
        self._file: ScratchFile | None = None

    def append(self, values: Array) -> None:
        raw = np.ascontiguousarray(values, self.dtype).reshape(-1).view(np.uint8).data
        self.length += len(values)
        if self._file is None and len(self._held) + len(raw) <= self.room.memory:
            self._held += raw
            return
        self._file = self._file or ScratchFile(self.room.folder)
        with self._file.path.open("ab") as file:
            file.write(self._held)
            file.write(raw)
        self._held = bytearray()

    def finish(self, shape: tuple[int, ...] | None = None) -> Stored:
        shape = (self.length, *self.row) if shape is None else shape
        if self._file is None:
            return Loaded(np.frombuffer(self._held, self.dtype).reshape(shape))
        return Spilled(self._file, shape, self.dtype)


class Spilled(RawArray):
    """Holds on to its scratch file, so that the file lasts."""

    def __init__(self, file: ScratchFile, shape: tuple[int, ...], dtype: DType) -> None:
        super().__init__(file.path, 0, shape, dtype)
        self.file = file


class Unparsed(MetaSource):
    """The meta of a file that a plan does not parse."""

    readable = False
    read_rate = RawArray.read_rate
    start: Source | None = None
    """The first rows, if they were parsed."""

    def __init__(
        self, name: str, shape: tuple[int, int], dtype: DType, density: float | None = None
    ) -> None:
        super().__init__(name, check_matrix(name, shape, dtype), dtype, density)
