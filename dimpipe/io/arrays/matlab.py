"""MATLAB files. Up to version 7 a variable is loaded whole; version 7.3 is HDF5."""

import math
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse
from scipy.io.matlab import MatlabFunction, MatlabOpaque, MatReadError, matfile_version

from dimpipe.arrays.core import FLOAT64, Array
from dimpipe.errors import DataError
from dimpipe.io.arrays.variable import Variable, unreadable
from dimpipe.io.files import reading
from dimpipe.io.request import Request, check_memory, spare_memory
from dimpipe.io.sparse.variables import open_compressed
from dimpipe.storage.source import Source
from dimpipe.storage.stored import Loaded

_INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
NUMBERS = ("double", "single", *_INTEGERS, "logical")
# The classes of the MAT-file format, by number from 1.
_CLASSES = ("cell", "struct", "object", "char", "sparse", *NUMBERS[:-1], "function", "opaque")
_REMEDIES = {
    "table": "Save its numbers with table2array, or all of it with parquetwrite",
    "timetable": "Save its numbers with table2array, or all of it with parquetwrite",
    "string": "Save it with cellstr",
    "categorical": "Save it with cellstr",
    "datetime": "Save it with cellstr",
    "cell": "Save its numbers with cell2mat",
    "complex": "Save its abs, or its real and imag parts",
}
_COMPRESSED, _COMPLEX, _LOGICAL = 15, 0x800, 0x200
# Enough of a variable for its class, shape and name, and those of its first cell.
_HEAD_BYTES = 4096
_SAVE_AS_HDF5 = "save it with -v7.3, which is read a part at a time"
_ERRORS = (MatReadError, ValueError, TypeError, IndexError, OSError, zlib.error, struct.error)


@dataclass(frozen=True)
class _Header:
    key: str
    shape: tuple[int, ...]
    kind: str
    size: int
    """Its bytes, once inflated."""


def matlab_variables(path: Path, request: Request) -> dict[str, Variable]:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"# Created by Octave") or (start.isascii() and _is_numbers(start)):
        raise DataError(f"{path} was saved as text. Save it with -v7, or rename it to .txt.")
    with reading(path, "MATLAB file", *_ERRORS):
        version = 2 if start.startswith(b"\x89HDF") else matfile_version(path)[0]
        headers = list(_headers(path)) if version == 1 else []
        if version == 0:
            listed, size = scipy.io.whosmat(path), path.stat().st_size
            headers = [_Header(key, shape, kind, size) for key, shape, kind in listed]
    if version == 2:
        from dimpipe.io.arrays.hdf5 import hdf5_variables

        return hdf5_variables(path, request)
    variables: dict[str, Variable] = {}
    # A struct is loaded to see its fields, and is held while the matrix is loaded.
    needed = sum(header.size for header in headers if header.kind == "struct")
    needed += 2 * max((header.size for header in headers), default=0)
    for header in headers:
        if header.kind != "struct":
            variables[header.key] = _variable(path, header, partial(_load, path, header))
        elif needed > spare_memory():
            what = "a struct that is too large to load"
            variables[header.key] = unreadable(what, "Save it with -v7.3", may_be_data=True)
        else:
            variables.update(_fields(path, header.key, _load(path, header)))
    return variables


def unreadable_class(kind: str, shape: tuple[int, ...] = ()) -> Variable:
    """A variable of a class that is not read. Only a complex one has a shape."""
    what = {"complex": "complex", "cell": "a cell array"}.get(kind, f"a MATLAB {kind}")
    remedy = _REMEDIES.get(kind, "Save its numbers as a matrix")
    return unreadable(what, remedy, may_be_data=math.prod(shape) > max(shape, default=1))


def _is_numbers(text: bytes) -> bool:
    return bool(text.strip()) and not text.translate(None, b"0123456789.eE+- \t\r\n")


def _variable(path: Path, header: _Header, load: Callable[[], Any]) -> Variable:
    shape, kind = header.shape, header.kind
    if kind == "sparse":
        return Variable(shape, FLOAT64, sparse=partial(_sparse, f"{path}/{header.key}", load))
    if kind in ("char", "cellstr"):  # each row of characters is one text
        shape = shape[:1] if kind == "char" else shape
        return Variable(shape, np.dtype(object), items=partial(_texts, load))
    if kind in NUMBERS:
        return Variable(shape, np.dtype(bool if kind == "logical" else kind), partial(_dense, load))
    return unreadable_class(kind, shape if kind == "complex" else ())


def _fields(path: Path, key: str, value: Any) -> Iterator[tuple[str, Variable]]:
    """The variables in a loaded struct, such as `data/X`."""
    if (kind := _class_of(value)) != "struct":
        yield key, _variable(path, _Header(key, value.shape, kind, 0), partial(_itself, value))
        return
    for name in value.dtype.names:
        yield from _fields(path, f"{key}/{name}", value[name].item())


def _class_of(value: Any) -> str:
    if isinstance(value, MatlabOpaque | MatlabFunction):
        return "object"
    if value.dtype.names:
        return "struct" if value.size == 1 else "array of structs"
    if value.dtype.kind == "O":
        texts = all(cell is None or cell.dtype.kind == "U" or not cell.size for cell in value.flat)
        return "cellstr" if texts else "cell"
    if scipy.sparse.issparse(value) and value.dtype.kind != "c":
        return "sparse"
    names = {"c": "complex", "U": "char", "f": "single" if value.dtype.itemsize == 4 else "double"}
    return names.get(value.dtype.kind, value.dtype.name)


def _headers(path: Path) -> Iterator[_Header]:
    """List a file of version 5 to 7. SciPy's `whosmat` fails on a string, a table or a date."""
    with path.open("rb") as file:
        order = "<" if file.read(128)[126:] == b"IM" else ">"
        while tag := file.read(8):
            code, size = struct.unpack(f"{order}II", tag)
            end, head = file.tell() + size, file.read(min(size, _HEAD_BYTES))
            if end > path.stat().st_size:
                raise ValueError("it is cut short")
            if code == _COMPRESSED:
                head = zlib.decompressobj().decompress(head, _HEAD_BYTES)
                size, head = struct.unpack_from(f"{order}II", head)[1], head[8:]
            header = _header(head, order, size)
            if header.key:  # the contents of objects are in a variable with no name
                yield header
            file.seek(end)


def _header(head: bytes, order: str, size: int) -> _Header:
    flags, *parts = _elements(head, order)
    [bits] = struct.unpack_from(f"{order}I", flags)
    kind = _CLASSES[(bits & 0xFF) - 1]
    if kind == "opaque":  # it has a name, a system of types and a class, but no shape
        return _Header(parts[0].decode("latin-1"), (), parts[2].decode("latin-1"), size)
    shape = tuple(np.frombuffer(parts[0], f"{order}i4").tolist())
    if bits & _COMPLEX:
        kind = "complex"
    elif bits & _LOGICAL and kind != "sparse":
        kind = "logical"
    elif kind == "struct" and math.prod(shape) != 1:
        kind = "array of structs"
    elif kind == "cell" and (len(parts) < 3 or _is_label(parts[2], order)):
        kind = "cellstr"
    return _Header(parts[1].decode("latin-1"), shape, kind, size)


def _is_label(cell: bytes, order: str) -> bool:
    """Whether a cell holds a text, one number or nothing."""
    if not cell:
        return True
    flags, shape, *_ = _elements(cell, order)
    kind = _CLASSES[(struct.unpack_from(f"{order}I", flags)[0] & 0xFF) - 1]
    return kind == "char" or (kind in NUMBERS and np.frombuffer(shape, f"{order}i4").prod() <= 1)


def _elements(head: bytes, order: str) -> Iterator[bytes]:
    """The contents of each data element. One of four bytes or less shares its tag's eight."""
    at = 0
    while at + 8 <= len(head):
        code, size = struct.unpack_from(f"{order}II", head, at)
        if short := code >> 16:
            yield head[at + 4 : at + 4 + short]
            at += 8
        else:
            yield head[at + 8 : at + 8 + size]
            at += 8 + size + -size % 8


def _load(path: Path, header: _Header) -> Any:
    check_memory(f"{path}: loading {header.key}", 2 * header.size, _SAVE_AS_HDF5)
    with reading(path, "MATLAB file", *_ERRORS):
        return scipy.io.loadmat(path, variable_names=[header.key], spmatrix=False)[header.key]


def _itself(value: Any) -> Any:
    return value


def _dense(load: Callable[[], Any]) -> Loaded:
    return Loaded(load())


def _sparse(name: str, load: Callable[[], Any], request: Request) -> Source:
    matrix = load().tocsc()
    parts = tuple(map(Variable.of, (matrix.data, matrix.indices, matrix.indptr)))
    return open_compressed(name, matrix.shape, parts, request, by_rows=False)


def _texts(load: Callable[[], Any], start: int, stop: int) -> Array:
    cells = load().reshape(-1)[start:stop]
    return np.array(["".join(map(str, np.ravel(cell))).rstrip() for cell in cells], object)
