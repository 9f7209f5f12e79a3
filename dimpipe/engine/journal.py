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

from dimpipe.engine import serialization
from dimpipe.storage.paths import AnyPath, make_folder, names_in, write_whole
from dimpipe.units import GB, MB

LARGEST_BYTES = 2 * GB
"""The limit on stored results. Past it, only the checkpoint of the running pass is kept."""

# A result that was computed at more bytes a second than this is quicker to redo than to store.
_WORTHWHILE_RATE = 100 * MB
# Small results are buffered and written together. They wait for a tenth of the run so far, within
# these limits in seconds, or until there are this many bytes.
_SHORTEST_WAIT, _LONGEST_WAIT, _MOST_WAITING_BYTES = 0.5, 15.0, 2 * MB
_CHECKPOINT = "under-way.zip"
_DAMAGE = (zipfile.BadZipFile, pickle.UnpicklingError, EOFError, KeyError, FileNotFoundError)


@dataclass
class Checkpoint:
    """How far a pass has come: its first `done` tasks, and what they gave."""

    done: int = 0
    results: list[Any] = field(default_factory=list)


class Journal:
    """A folder of Zip files, whose entries are pickled checkpoints named by their keys."""

    def __init__(self, folder: AnyPath, identity: str = "") -> None:
        """`identity` stands for all that keys do not cover: the stored input, and the code."""
        self.folder = folder
        self.reused = 0
        """Passes that were taken from an earlier run, whole or in part."""
        self.stopping = False
        """Set when the run is cut off, so that its scratch arrays are kept for the next."""
        self._key: str | None = identity
        self._files: dict[str, str] = {}
        self._waiting: dict[str, bytes] = {}
        self._bytes = 0
        self._started = self._flushed = time.monotonic()
        # The checkpoint comes first, so that a finished result of the same pass replaces it.
        for name in sorted(names_in(folder), key=lambda name: name != _CHECKPOINT):
            if name.endswith(".zip"):
                self._index(name)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def next_key(self, work: Any) -> str | None:
        """The key of the next pass. Once one pass cannot be digested, it is None for good."""
        if self._key is not None:
            self._key = serialization.digest((self._key, work))
        return self._key

    def recall(self, key: str | None) -> Checkpoint:
        """What an earlier run stored under this key; nothing done, if it is absent or damaged."""
        if key not in self._files:
            return Checkpoint()
        with suppress(*_DAMAGE), ExitStack() as files:
            file = files.enter_context((self.folder / self._files[key]).open("rb"))
            entry = files.enter_context(zipfile.ZipFile(file).open(key))
            found: Checkpoint = serialization.load(entry)
            entry.read()  # reaching the end checks the checksum
            self.reused += 1
            return found
        return Checkpoint()

    def save_checkpoint(self, key: str, progress: Checkpoint) -> None:
        """Store how far the running pass has come, in place of the last checkpoint."""
        self.flush()
        if serialization.stored_size(progress) is not None:
            self._write(_CHECKPOINT, {key: partial(serialization.dump, progress)})

    def save_result(self, key: str, outcome: Checkpoint, seconds: float) -> None:
        """Store a finished pass if that pays. It is pickled now, as the caller may change it."""
        size = serialization.stored_size(outcome)
        if size is None or size > _WORTHWHILE_RATE * seconds or self._bytes + size > LARGEST_BYTES:
            return
        self._bytes += size
        if size > _MOST_WAITING_BYTES:
            self.flush()
            self._write(f"{key}.zip", {key: partial(serialization.dump, outcome)})
            return
        serialization.dump(outcome, buffer := io.BytesIO())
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
