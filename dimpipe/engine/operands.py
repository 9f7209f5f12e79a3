"""What all the tasks of a pass share, and how it reaches the workers of a cluster."""

import pickle
import uuid
from collections.abc import Sequence
from threading import Lock, Semaphore
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle
import numpy as np
from dask.task_spec import DataNode

from dimpipe.arrays.core import Array
from dimpipe.engine.executor import submit
from dimpipe.engine.serialization import digest
from dimpipe.units import MB

_LARGE_BYTES = 1 * MB

# For each client, the large arrays of its last pass. The next pass often wants the same ones.
_ON_WORKERS: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


class Operands:
    """The value that all tasks share. It is one key in the graph, so each worker gets one copy.

    If it is `packed`, it is a pickle whose large arrays travel apart from it.
    """

    def __init__(self, value: Any, threads: int, *, packed: bool = False) -> None:
        self._value, self._threads, self._packed = value, threads, packed
        self._unpacked: Any = None
        self._unpacking = Lock()
        self.running = Semaphore(threads)
        """Limits the tasks that run at once, since a worker may have more threads than fit."""

    def __getstate__(self) -> tuple[Any, int, bool]:
        return self._value, self._threads, self._packed

    def __setstate__(self, state: tuple[Any, int, bool]) -> None:
        Operands.__init__(self, state[0], state[1], packed=state[2])

    def value(self, large_arrays: Sequence[Array]) -> Any:
        if not self._packed:
            return self._value
        with self._unpacking:
            if self._unpacked is None:
                self._unpacked = [pickle.loads(self._value, buffers=large_arrays)]
        return self._unpacked[0]


def packed_for_cluster(value: Any, threads: int, client: Any) -> tuple[Operands, list[Any]]:
    """The operands without their large arrays, and futures for those, each sent only once.

    Each array is sent as a task, not scattered, so the scheduler can send it again if its worker
    dies.
    """
    large: list[Array] = []

    def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes >= _LARGE_BYTES:
            large.append(np.frombuffer(buffer.raw(), np.uint8))
        return buffer.raw().nbytes < _LARGE_BYTES

    packed = cloudpickle.dumps(value, protocol=5, buffer_callback=stays_in_band)
    names = [str(digest(array)) for array in large]
    held = {name: future for name, future in _ON_WORKERS.pop(client, {}).items() if name in names}
    for name, array in zip(names, large, strict=True):
        if name not in held:
            key = f"array-{uuid.uuid4().hex}"
            [held[name]] = submit(client, {key: DataNode(key, array)}, [key])
    _ON_WORKERS[client] = held
    return Operands(packed, threads, packed=True), [held[name] for name in names]
