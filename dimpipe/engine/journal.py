"""The results of costly passes, kept so that a run which was cut off can be replayed.

A pass's key is a digest of its function, its operands and the key of the pass before. So a result
is used again only if everything that led to it is the same, and a mismatch merely costs time.
"""

import io
import pickle
import time
import zipfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from dimpipe.engine import serialization as records
from dimpipe.storage.paths import AnyPath, make_folder, names_in, write_whole
from dimpipe.units import GB, MB

LARGEST_BYTES = 2 * GB
"""Of finished passes. Past it, only the progress of the pass under way is kept."""

# A result that is quicker to compute than this many bytes a second is not worth keeping.
_WORTHWHILE_RATE = 100 * MB
# Small results wait to be written together, for a tenth of the run so far within these limits.
_SHORTEST_WAIT, _LONGEST_WAIT, _MOST_WAITING_BYTES = 0.5, 15.0, 2 * MB
_UNDER_WAY = "under-way.zip"
_DAMAGE = (zipfile.BadZipFile, pickle.UnpicklingError, EOFError, KeyError, FileNotFoundError)


@dataclass
class Checkpoint:
    """How far a pass has come: its first `done` tasks, and what they gave."""

    done: int = 0
    results: list[Any] = field(default_factory=list)


class Journal:
    def __init__(self, folder: AnyPath, identity: str = "") -> None:
        """`identity` stands for all that keys do not cover: the stored input, and the code."""
        self.folder = folder
        self.reused = 0
        """Passes that were taken from an earlier run, whole or in part."""
        self.stopping = False
        """Set when the run is cut off, so that its scratch outlives it."""
        self._key: str | None = identity
        self._files: dict[str, str] = {}
        self._waiting: dict[str, bytes] = {}
        self._bytes = 0
        self._started = self._flushed = time.monotonic()
        for name in sorted(names_in(folder), key=lambda name: name != _UNDER_WAY):
            if name.endswith(".zip"):
                self._index(name)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def next_key(self, work: Any) -> str | None:
        """Every pass takes a key, in order. None from the first that cannot be described."""
        if self._key is not None:
            self._key = records.digest((self._key, work))
        return self._key

    def recall(self, key: str | None) -> Checkpoint:
        if key not in self._files:
            return Checkpoint()
        with suppress(*_DAMAGE), ExitStack() as files:
            archive = zipfile.ZipFile(
                files.enter_context((self.folder / self._files[key]).open("rb"))
            )
            entry = files.enter_context(archive.open(key))
            found: Checkpoint = records.load(entry)
            entry.read()  # reaching the end checks the checksum
            self.reused += 1
            return found
        return Checkpoint()

    def save_checkpoint(self, key: str, progress: Checkpoint) -> None:
        self.flush()
        if records.stored_size(progress) is not None:
            self._write(_UNDER_WAY, {key: partial(records.dump, progress)})

    def save_result(self, key: str, outcome: Checkpoint, seconds: float) -> None:
        """Stores it at once, since the caller goes on to change it."""
        size = records.stored_size(outcome)
        if size is None or size > _WORTHWHILE_RATE * seconds or self._bytes + size > LARGEST_BYTES:
            return
        self._bytes += size
        if size > _MOST_WAITING_BYTES:
            self.flush()
            self._write(f"{key}.zip", {key: partial(records.dump, outcome)})
            return
        records.dump(outcome, buffer := io.BytesIO())
        self._waiting[key] = buffer.getvalue()
        wait = min(max(self.seconds / 10, _SHORTEST_WAIT), _LONGEST_WAIT)
        full = sum(map(len, self._waiting.values())) > _MOST_WAITING_BYTES
        if full or time.monotonic() - self._flushed > wait:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            writers = {key: partial(_copy, stored) for key, stored in self._waiting.items()}
            self._write(f"{next(iter(writers))}.zip", writers)
            self._waiting.clear()
        self._flushed = time.monotonic()

    def _write(self, name: str, entries: dict[str, Any]) -> None:
        make_folder(self.folder)
        write_whole(self.folder / name, partial(_write_archive, entries))

    def _index(self, name: str) -> None:
        with suppress(*_DAMAGE), (self.folder / name).open("rb") as file:
            for entry in zipfile.ZipFile(file).infolist():
                self._files[entry.filename] = name
                self._bytes += entry.file_size


def _copy(stored: bytes, file: Any) -> None:
    file.write(stored)


def _write_archive(entries: dict[str, Callable[[Any], None]], file: Any) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for key, write in entries.items():
            with archive.open(key, "w", force_zip64=True) as entry:
                write(entry)
