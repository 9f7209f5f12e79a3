"""NPY and NPZ files, and the sparse matrices that SciPy saves as NPZ. Nothing is unpickled."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from dimpipe.arrays.core import Array, DType
from dimpipe.errors import DataError
from dimpipe.io.arrays.variable import Variable
from dimpipe.io.files import reading
from dimpipe.io.request import Request
from dimpipe.io.sparse.variables import compressed_variable, coordinate_variable
from dimpipe.storage.labels import as_text
from dimpipe.storage.ranges import seek_member
from dimpipe.storage.scratch import Room, Spool
from dimpipe.storage.stored import RawArray, Stored, reversed_axes
from dimpipe.units import MB

Opener = Callable[[int, tuple[int, ...], DType], Stored]
"""Opens an NPY file's values, given the length of its header, the shape in C order and the type."""

UNPACKED_AT_ONCE = 2 * MB
# NumPy parses a header as Python. `zipfile` raises RuntimeError for features that it lacks.
_HEADER_ERRORS = (ValueError, TypeError, SyntaxError, TokenError)
_ERRORS = (*_HEADER_ERRORS, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


def npy_variables(path: Path, request: Request) -> dict[str, Variable]:
    with reading(path, "NPY file", *_ERRORS), path.open("rb") as file:
        return {"": _variable(file, path.stat().st_size, partial(RawArray, path))}


def npz_variables(path: Path, request: Request) -> dict[str, Variable]:
    variables = {}
    with reading(path, "NPZ file", *_ERRORS), zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not 0 <= member.header_offset < path.stat().st_size:
                raise ValueError("its list of contents points outside it")
            packed = member.compress_type != zipfile.ZIP_STORED
            opener = partial(_unpacked, request.room) if packed else _in_place
            with archive.open(member) as file:
                variable = _variable(file, member.file_size, partial(opener, path, member))
            variables[member.filename.removesuffix(".npy")] = replace(variable, packed=packed)
    if not {"format", "shape", "data"} <= variables.keys() or variables["format"].items is None:
        return variables
    # The rest is for the files of `scipy.sparse.save_npz`.
    layout, shape = variables["format"].items(0, 1)[0], variables["shape"].values()
    if layout in ("csr", "csc") and {"indices", "indptr"} <= variables.keys():
        parts = variables["data"], variables["indices"], variables["indptr"]
        return {"": compressed_variable(str(path), shape, *parts, by_rows=layout == "csr")}
    if {"row", "col"} <= variables.keys():
        parts = variables["data"], variables["row"], variables["col"]
        return {"": coordinate_variable(str(path), shape, *parts)}
    raise DataError(f'{path} holds a sparse matrix as "{layout}". Save its .tocsr() instead.')


def _variable(file: IO[bytes], size: int, opener: Opener) -> Variable:
    first_version = npy.read_magic(file) == (1, 0)
    header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    shape, column_major, dtype = header(file)
    if any(length < 0 for length in shape):
        raise ValueError(f"its shape is {shape}")
    if dtype.kind in "OV":
        return Variable(shape, dtype)
    if file.tell() + math.prod(shape) * dtype.itemsize > size:
        raise ValueError("it is cut short")
    if dtype.kind not in "biufc":
        flat = partial(opener, file.tell(), (math.prod(shape),), dtype)
        return Variable(shape, dtype, items=_Texts(flat))
    stored = partial(opener, file.tell(), shape[::-1] if column_major else shape, dtype)
    return Variable(shape, dtype, partial(_reversed, stored) if column_major else stored)


def _reversed(stored: Callable[[], Stored]) -> Stored:
    return reversed_axes(stored())


class _Texts:
    """Reads parts of a list of text, which is unpacked only once."""

    def __init__(self, opener: Callable[[], Stored]) -> None:
        self.opener = opener

    @cached_property
    def stored(self) -> Stored:
        return self.opener()

    def __call__(self, start: int, stop: int) -> Array:
        return as_text(self.stored.span(start, stop))


def _in_place(
    path: Path, member: zipfile.ZipInfo, header: int, shape: tuple[int, ...], dtype: DType
) -> Stored:
    """An uncompressed member of an archive, read where it lies."""
    with path.open("rb") as file:
        return RawArray(path, seek_member(file, member.header_offset) + header, shape, dtype)


def _unpacked(
    room: Room,
    path: Path,
    member: zipfile.ZipInfo,
    header: int,
    shape: tuple[int, ...],
    dtype: DType,
) -> Stored:
    """A compressed member of an archive, unpacked into memory or scratch."""
    spool, rest = Spool(room, dtype), b""
    with reading(path, "NPZ file", *_ERRORS):
        for part in _contents(path, member):
            values = rest + part[header:]
            header = max(header - len(part), 0)
            count = len(values) // dtype.itemsize
            spool.append(np.frombuffer(values, dtype, count))
            rest = values[count * dtype.itemsize :]
    return spool.finish(shape)


def _contents(path: Path, member: zipfile.ZipInfo) -> Iterator[bytes]:
    """A member's bytes, in parts. Deflate goes to ISA-L, which is quicker than `zipfile`."""
    if member.compress_type != zipfile.ZIP_DEFLATED:
        with zipfile.ZipFile(path) as archive, archive.open(member) as file:
            yield from iter(partial(file.read, UNPACKED_AT_ONCE), b"")
        return
    from isal import igzip_lib, isal_zlib

    inflater, checksum = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_DEFLATE), 0
    with path.open("rb") as file:
        seek_member(file, member.header_offset)
        while not inflater.eof:
            packed = b""
            if inflater.needs_input and not (packed := file.read(UNPACKED_AT_ONCE // 2)):
                raise EOFError("it is cut short")
            try:
                part = inflater.decompress(packed, UNPACKED_AT_ONCE)
            except isal_zlib.error as error:  # type: ignore[misc]  # its stub is wrong
                raise ValueError(error) from None
            checksum = isal_zlib.crc32(part, checksum)
            yield part
    if checksum != member.CRC:
        raise ValueError("its checksum does not match")
