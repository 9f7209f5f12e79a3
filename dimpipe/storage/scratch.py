"""Temporary files and folders, and parsed values that spill to them when they are many."""

import os
import tempfile
import uuid
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from dimpipe.arrays.core import Array, DType
from dimpipe.storage.paths import AnyPath, is_remote
from dimpipe.storage.source import MetaSource, check_matrix
from dimpipe.storage.stored import Loaded, RawArray, Stored


def scratch_folder(parent: AnyPath | None) -> AnyPath:
    """A new folder under `parent`, or under the system's temporary folder."""
    if parent is not None and is_remote(parent):
        return parent / uuid.uuid4().hex
    return Path(tempfile.mkdtemp(prefix="dimpipe-", dir=parent))


class ScratchFile:
    """A temporary file, removed when nothing in this process refers to it any more."""

    def __init__(self, folder: Path | None, suffix: str = "") -> None:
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

    folder: Path | None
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

    def __init__(
        self, name: str, shape: tuple[int, int], dtype: DType, density: float | None = None
    ) -> None:
        super().__init__(name, check_matrix(name, shape, dtype), dtype, density)
