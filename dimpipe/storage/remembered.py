"""Keeps what was slow to decompress in a scratch file, for the passes that follow."""

from bisect import bisect_left, bisect_right
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, Workspace
from dimpipe.storage.raw import RawArray
from dimpipe.storage.regions import Region
from dimpipe.storage.spool import ScratchFile
from dimpipe.storage.stored import Stored

# Values in another memory order are turned a little at a time.
_WRITTEN_AT_ONCE = 2**18


class Remembered(Stored):
    """Only whole rows are kept, and only in this process: a worker reads the original."""

    def __init__(self, inner: Stored, folder: Path | None) -> None:
        self.inner, self.shape, self.dtype = inner, inner.shape, inner.dtype
        self.chunks, self.read_rate = inner.chunks, inner.read_rate
        self.decoding_bytes, self.resident_bytes = inner.decoding_bytes, inner.resident_bytes
        self._file, self._lock = ScratchFile(folder), Lock()
        self._copy = RawArray(self._file.path, 0, self.shape, self.dtype)
        self._edges: list[int] = []
        """Where each stretch of kept rows starts and stops, in order."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _itself, (self.inner,)

    def read(self, region: Region, workspace: Workspace) -> Array:
        start, stop = region[0].start, region[0].stop
        with self._lock:
            at = bisect_right(self._edges, start)
            kept = at % 2 and stop <= self._edges[at]
        if kept and self._file.path.exists():  # a job takes its scratch folder with it
            return self._copy.read(region, workspace)
        values = self.inner.read(region, workspace)
        if values.size and values.shape[1:] == self.shape[1:]:
            with suppress(OSError):  # a full disk costs only time
                self._keep(start, stop, values)
        return values

    def _keep(self, start: int, stop: int, values: Array) -> None:
        height = max(_WRITTEN_AT_ONCE // values[0].nbytes, 1)
        with self._file.path.open("r+b") as file:
            file.seek(start * values[0].nbytes)
            for top in range(0, len(values), height):
                file.write(np.ascontiguousarray(values[top : top + height]).data)
        with self._lock:
            first, last = bisect_left(self._edges, start), bisect_right(self._edges, stop)
            self._edges[first:last] = [start] * (first % 2 == 0) + [stop] * (last % 2 == 0)


def _itself(inner: Stored) -> Stored:
    return inner
