"""What the journal does with Python values: digests them, stores them and reads them back."""

import dataclasses
import hashlib
import pickle
from functools import cache, cached_property
from pathlib import PurePath
from types import MethodType
from typing import IO, Any

import cloudpickle
import google_crc32c
import numpy as np
import zarr
from pydantic import BaseModel

from dimpipe.data.annotations import Annotations
from dimpipe.storage.labels import StoredLabels
from dimpipe.storage.source import MemorySource, Source
from dimpipe.storage.stored import Stored

_ARRAY_PARTS = {"_reconstruct", "_frombuffer", "scalar", "ndarray", "dtype"}
_PLAIN = {"slice", "range", "set", "frozenset", "complex", "bytearray"}
_SPARSE = {"csr_array", "csr_matrix", "csc_array", "coo_array"}
_MODULES = ("numpy._core.multiarray", "numpy._core.numeric", "scipy.sparse._c")


def digest(value: Any) -> str | None:
    """A hash that is the same for equal values in any process; None if it cannot be pickled."""
    pickler = _Digester()
    try:
        pickler.dump(value)
    except (pickle.PicklingError, RecursionError, TypeError, ValueError):
        return None
    return pickler.hashed.hexdigest()


class _Digester(cloudpickle.Pickler):
    """Pickles into a hash, with a short, repeatable substitute for each awkward kind of value."""

    def __init__(self) -> None:
        self.hashed = hashlib.sha256()
        super().__init__(_Sink(self.hashed.update), protocol=5)
        self.fast = True  # no memo, so it does not matter which equal objects are the same one

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return tuple, ((value.shape, value.dtype.str, _checksum(value)),)
        if isinstance(value, MemorySource):
            return tuple, ((value.values,),)
        # Their contents need no hash: the job's fingerprint covers the input, and the keys of
        # earlier passes cover what they wrote to scratch.
        if isinstance(value, Source | zarr.Array):
            return tuple, ((value.shape, str(value.dtype)),)
        if isinstance(value, Stored) and not value.resident_bytes:
            return tuple, ((value.shape, str(value.dtype)),)
        if isinstance(value, StoredLabels):  # without what it has cached
            return tuple, ((value.read, value.length, value.levels),)
        if isinstance(value, Annotations):
            return tuple, (tuple(value),)
        if isinstance(value, BaseModel):  # its set of the fields that were given has no fixed order
            return tuple, ((type(value).__name__, vars(value)),)
        # Cloudpickle would copy a class method's code, and never end if that names its class.
        if isinstance(value, MethodType):
            return tuple, ((value.__self__, value.__name__),)
        if isinstance(value, PurePath):  # scratch folders differ from run to run
            return tuple, ()
        # What a task has cached would be absent where its result came from the journal.
        kind: type = type(value)
        if dataclasses.is_dataclass(value) and (cached := _cached_names(kind)):
            state = {name: one for name, one in vars(value).items() if name not in cached}
            return tuple, ((type(value).__name__, state),)
        return super().reducer_override(value)


@cache
def _cached_names(kind: type) -> set[str]:
    return {name for name in dir(kind) if isinstance(getattr(kind, name, None), cached_property)}


def _checksum(values: np.ndarray[Any, Any]) -> int:
    values = values.T if values.flags.f_contiguous else values
    parts = [values] if values.flags.c_contiguous else np.array_split(values, 16)
    checksum = 0
    for part in parts:
        raw = np.ascontiguousarray(part).reshape(-1).view(np.uint8)
        checksum = google_crc32c.extend(checksum, raw)
    return checksum


class _Sink:
    """A file that hands what is written to a function."""

    def __init__(self, write: Any) -> None:
        self.write = write


def stored_size(value: Any) -> int | None:
    """The bytes that `dump` would write, found without a copy; None if it cannot."""
    sizes: list[int] = []
    try:
        dump(value, _Sink(lambda part: sizes.append(memoryview(part).nbytes)))
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    return sum(sizes)


def dump(value: Any, file: Any) -> None:
    # Large arrays reach `write` as views, which not every kind of file accepts.
    flat = _Sink(
        lambda part: file.write(part.raw() if isinstance(part, pickle.PickleBuffer) else part)
    )
    pickle.dump(value, flat, protocol=5)


def load(file: IO[bytes]) -> Any:
    return _DataUnpickler(file).load()


class _DataUnpickler(pickle.Unpickler):
    """Builds arrays, plain containers and dimpipe's own dataclasses, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        plain = {"numpy": _ARRAY_PARTS, "builtins": _PLAIN, "scipy": _SPARSE}.get(package, ())
        if name in plain and (module in ("numpy", "builtins") or module.startswith(_MODULES)):
            return super().find_class(module, name)
        if package == "dimpipe" and "__main__" not in module and "." not in name:
            found = super().find_class(module, name)
            if isinstance(found, type) and dataclasses.is_dataclass(found):
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is not data")
