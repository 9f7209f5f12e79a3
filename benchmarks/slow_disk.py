"""For the simulation: makes a process's reads sleep, and shrinks the sizes at which work is cut.

Both go past dimpipe's public API. A name that has gone raises, so neither can fail silently.
"""

import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pkgutil import resolve_name
from threading import Lock

CHUNK_ROWS = 512
"""The rows of a chunk, a row group and a task. They stand for a real task's gigabyte."""

# With these, a few megabytes are cut up, spilled and left unread as terabytes are.
_SCALED = {
    "engine.memory": {"_LEAST_SHARED_BYTES": 0, "_BLOCK_TO_SUMMARY": 0},
    "engine.nested": {"_SMALL_STORED_BYTES": 0, "_TINY_BYTES": 0},
    "io.csv.reader": {"LARGEST_PIECE": 2**17},
    "io.tables.summaries": {"SAMPLE_ROWS": 6},
    "report.embedding": {"_POOL": 40, "_POINTS": 30},
    "storage.labels": {"BAND": 2**10, "GRAIN": 2**8, "MOST_HELD": 2**12, "_BANDS_OF_A_TASK": 2},
    "storage.source": {"_GLANCE_ROWS": 4},
}
# The leader looks at the start of an input, however long. At this scale that would seem a large
# part of it, so its first rows or bytes count as cached.
_CACHED_ROWS, _CACHED_BYTES = 1024, 2**19


@dataclass
class Disk:
    """Each read takes a time in proportion to its bytes, however many are under way."""

    leads: bool = False
    seconds_per_byte: float = 0.0
    bytes_read: int = 0

    def read(self, size: int, *, at_start: bool = False) -> None:
        if at_start and self.leads:
            return
        with _COUNTING:
            self.bytes_read += size
        time.sleep(size * self.seconds_per_byte)


DISK, _COUNTING = Disk(), Lock()


def restart(seconds_per_byte: float) -> int:
    """Set the speed, and return the bytes that were read since the last call."""
    count, DISK.bytes_read, DISK.seconds_per_byte = DISK.bytes_read, 0, seconds_per_byte
    return count


def install(*, leads: bool = False) -> None:
    """Slow the reads of Zarr, Parquet and text, and those of scratch."""
    DISK.leads = leads
    import_module("dimpipe.job.run")  # so that what it imports has the real chunk size
    for module, sizes in _SCALED.items():
        for name, size in sizes.items():
            _replace_everywhere(import_module(f"dimpipe.{module}"), name, size)
    # Only there, where it is the chunk of a written vector.
    import_module("dimpipe.storage.zarr.writing").CHUNK_BYTES = 2**12
    for owner, name, slowed in (
        ("storage.zarr.chunks:Chunks", "_fetch", _slow_chunks),
        ("io.parquet.table:ParquetTable", "batches", _slow_batches),
        ("storage.stored:RawArray", "read", _slow_values),
        ("io.files", "open_stream", _slow_stream),
        ("storage.ranges", "read_range", _slow_range),
    ):
        found = resolve_name(f"dimpipe.{owner}")
        _replace_everywhere(found, name, slowed(getattr(found, name)))


def _replace_everywhere(owner, name: str, value) -> None:
    """Set an attribute, and the same in the modules that have imported it."""
    earlier = getattr(owner, name)
    setattr(owner, name, value)
    for title, module in list(sys.modules.items()):
        imported = not name.startswith("_") and vars(module).get(name) is earlier
        if title.startswith("dimpipe.") and imported:
            setattr(module, name, value)


def _slow_chunks(fetch):
    def slowed(chunks, key, *arguments):
        encoded = fetch(chunks, key, *arguments)
        first = key == chunks.key((0,) * len(chunks.shape))
        # A model does not grow with the rows, so its bytes stand for no more than themselves.
        of_model = "model.zarr" in str(chunks.folder)
        DISK.read(0 if encoded is None else len(encoded), at_start=first or of_model)
        return encoded

    return slowed


def _slow_batches(batches):
    def slowed(table, file, names, height, group=None, threads=1):
        top = (group or 0) * CHUNK_ROWS
        for columns in batches(table, file, names, height, group, threads):
            DISK.read(sum(column.nbytes for column in columns), at_start=top < _CACHED_ROWS)
            top += len(columns[0])
            yield columns

    return slowed


def _slow_values(read):
    def slowed(array, region, workspace):
        values = read(array, region, workspace)
        DISK.read(values.nbytes)
        return values

    return slowed


def _slow_range(read_range):
    def slowed(path, start, stop):
        DISK.read(len(found := read_range(path, start, stop)))
        return found

    return slowed


class _SlowFile:
    def __init__(self, file) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell

    def read(self, size: int) -> bytes:
        text = self._file.read(size)
        DISK.read(len(text), at_start=self.tell() <= _CACHED_BYTES)
        return text


def _slow_stream(open_stream):
    @contextmanager
    def slowed(path):
        with open_stream(path) as (stream, file):
            yield _SlowFile(stream), file

    return slowed
