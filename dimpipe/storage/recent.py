"""What a thread read last, so that its next band need not decode the same chunk again."""

import threading
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.storage.stored import Stored

# A task reads a few vectors side by side: a target, groups, ids and weights.
_MOST_READERS = 4
_LOCAL = threading.local()


def recall(reader: Any) -> Any:
    """Take back what this thread has kept for a reader, or None."""
    return _kept().pop(reader, None)


def keep(reader: Any, state: Any) -> None:
    """Keep something for as long as the reader lasts, unless others take its place."""
    kept = _kept()
    if len(kept) >= _MOST_READERS:
        kept.pop(next(iter(kept)), None)
    kept[reader] = state


def _kept() -> WeakKeyDictionary[Any, Any]:
    return vars(_LOCAL).setdefault("kept", WeakKeyDictionary())


@dataclass(frozen=True, eq=False)
class ChunkedVector:
    """Reads spans of a stored vector. Spans in rising order decode each chunk about once."""

    stored: Stored

    def __call__(self, start: int, stop: int) -> Array:
        [chunk], [length] = self.stored.chunks, self.stored.shape
        top, values = recall(self) or (0, np.empty(0))
        if not top <= start < stop <= top + len(values):
            if chunk <= stop - start or start // chunk != (stop - 1) // chunk:
                return self.stored.span(start, stop)
            top = start - start % chunk
            values = self.stored.span(top, min(top + chunk, length))
        keep(self, (top, values))
        return np.array(values[start - top : stop - top])
