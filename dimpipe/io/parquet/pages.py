"""Decodes a column of equal lists of floats from its pages, straight into a tile.

Arrow rebuilds the lists value by value, which takes longer than a PCA of them. Here the levels are
only checked, and a read can start at any page. Whatever is unusual, such as a null, a list of
another length, a rare encoding or damage, is left to Arrow, which reads it or says what is wrong.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate
from operator import length_hint
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from isal.isal_zlib import crc32

from dimpipe.arrays.core import Array, DType, Workspace
from dimpipe.io.parquet.opening import chunk_span, version_of
from dimpipe.units import MB

# Names and numbers are those of the format's `parquet.thrift`.
_STORED = {"FIXED_LEN_BYTE_ARRAY": "<f2", "FLOAT": "<f4", "DOUBLE": "<f8"}
_CODECS = {"UNCOMPRESSED", "SNAPPY", "ZSTD", "GZIP", "BROTLI"}
_PLAIN, _PLAIN_DICTIONARY, _RLE, _RLE_DICTIONARY = 0, 2, 3, 8
_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 5, 7, 8  # the fields of a page's header
_TRUE, _FALSE, _INTEGERS, _BINARY, _STRUCT = 1, 2, (4, 5, 6), 8, 12

_HEADER_BYTES, _SPARE_BYTES = 256, 8
# A page is decoded whole, and again by each tile that has a part of it.
_LARGEST_PAGE = 4 * MB
_LEVELS = np.arange(256, dtype=np.uint8)


@dataclass(frozen=True)
class _Page:
    start: int
    stored_size: int
    size: int
    checksum: int | None
    count: int
    encoding: int
    level_sizes: tuple[int, int] | None = None
    """In version 2, whose repetition and definition levels are not compressed."""
    compressed: bool = True


@dataclass(frozen=True)
class ListChunk:
    """The column's part of one row group."""

    path: Path
    span: tuple[int, int]
    count: int
    codec: str
    stored: DType
    defined: int
    """The definition level of a value that is not null."""

    def fill(self, first_row: int, out: Array, space: Workspace) -> bool:
        """Read rows into a C-ordered array, unless they are unusual. Says if it did."""
        width, cells = out.shape[1], out.reshape(-1)
        dictionary, pages = _pages(self, version_of(self.path))
        edges = list(accumulate((page.count for page in pages), initial=-first_row * width))
        if edges[-1] < len(cells):
            return False
        table = None
        try:
            with self.path.open("rb") as file:
                for at in range(bisect_right(edges, 0) - 1, bisect_left(edges, len(cells))):
                    page, place = pages[at], edges[at]
                    if page.encoding != _PLAIN and table is None:
                        table = self._table(file, dictionary, out.dtype, space)
                    values = self._values(file, page, -place % width, width, space)
                    part = cells[max(place, 0) : edges[at + 1]]
                    self._decode(values, page.encoding, table, max(-place, 0), part)
        except (ValueError, IndexError, OSError):
            return False
        return True

    def _table(self, file: IO[bytes], page: _Page | None, dtype: DType, space: Workspace) -> Array:
        if page is None:
            raise ValueError("there is no dictionary")
        raw = self._bytes(file, page, space)[:-_SPARE_BYTES]
        return np.frombuffer(raw, self.stored, page.count).astype(dtype)

    def _values(
        self, file: IO[bytes], page: _Page, next_row: int, width: int, space: Workspace
    ) -> Array:
        """A page's encoded values, if none is null and rows start at `next_row`, `width` apart."""
        raw, levels = self._bytes(file, page, space), space.array("levels", (page.count,), np.uint8)
        repeats, definitions = page.level_sizes or (None, None)
        raw = _after_levels(raw, repeats, 1, levels)
        starts = levels[next_row::width]
        if starts.any() or np.count_nonzero(levels) != len(levels) - len(starts):
            raise ValueError("the lists are unequal")
        raw = _after_levels(raw, definitions, self.defined.bit_length(), levels)
        if levels.min() != self.defined:
            raise ValueError("a value is null")
        return raw

    def _decode(self, values: Array, encoding: int, table: Any, skip: int, out: Array) -> None:
        from dimpipe.io.parquet.runs import expand, look_up

        if encoding != _PLAIN:
            expand(values[1:], int(values[0]), table, skip, out)
            return
        size = self.stored.itemsize
        plain = np.frombuffer(values[:-_SPARE_BYTES], self.stored, len(out), skip * size)
        if size == 2:  # NumPy converts halves several times more slowly
            look_up(_every_half(), plain.view("<u2"), out)
        else:
            out[:] = plain

    def _bytes(self, file: Any, page: _Page, space: Workspace) -> Array:
        """A page as it was before compression, and the spare bytes that `expand` needs."""
        raw = space.array("page", (max(page.size, page.stored_size) + _SPARE_BYTES,), np.uint8)
        stored = raw[: page.stored_size]
        file.seek(page.start)
        whole = file.readinto(stored) == len(stored)
        if not whole or (page.checksum is not None and crc32(stored.data) != page.checksum % 2**32):
            raise ValueError("the page is damaged")
        if self.codec == "UNCOMPRESSED" or not page.compressed:
            return raw[: page.stored_size + _SPARE_BYTES]
        start = sum(page.level_sizes or ())
        raw[start : page.size] = _inflated(stored[start:], page.size - start, self.codec)
        return raw[: page.size + _SPARE_BYTES]


def _inflated(stored: Array, size: int, codec: str) -> Array:
    # `decompress` leaves the rest unset if too few bytes come out. Only Brotli's data does not
    # state how many should, so damage to it could go unnoticed.
    if codec != "BROTLI":
        return np.frombuffer(pa.decompress(stored, size, codec), np.uint8)
    inflated = pa.CompressedInputStream(pa.py_buffer(stored), codec).read_buffer(size + 1)
    if len(inflated) != size:
        raise ValueError("the page is not of its stated size")
    return np.frombuffer(inflated, np.uint8)


def _after_levels(raw: Array, size: int | None, bits: int, out: Array) -> Array:
    """Expand the levels that come first, and return the rest. With no `size`, they state it."""
    from dimpipe.io.parquet.runs import expand

    if size is None:
        size, raw = int.from_bytes(raw[:4].tobytes(), "little"), raw[4:]
    if size > len(raw) - _SPARE_BYTES:
        raise ValueError("the levels are longer than their page")
    expand(raw[: size + _SPARE_BYTES], bits, _LEVELS, 0, out)
    return raw[size:]


def list_chunks(path: Path, file: Any, name: str, width: int) -> list[ListChunk | None]:
    """For each row group, its chunk of a column of floats, if the footer shows equal lists."""
    footer = file.metadata
    leaves = [at for at, one in enumerate(file.schema) if one.path.startswith(f"{name}.")]
    if len(leaves) != 1 or (leaf := file.schema.column(leaves[0])).max_repetition_level != 1:
        return []
    chunks: list[ListChunk | None] = []
    for group in map(footer.row_group, range(footer.num_row_groups)):
        chunk, stored = group.column(leaves[0]), np.dtype(_STORED[leaf.physical_type])
        usual = chunk.num_values == group.num_rows * width and chunk.compression in _CODECS
        place = path.absolute(), chunk_span(chunk), chunk.num_values
        form = chunk.compression, stored, leaf.max_definition_level
        chunks.append(ListChunk(*place, *form) if usual else None)
    return chunks


@lru_cache(32)
def _pages(chunk: ListChunk, version: Any) -> tuple[_Page | None, list[_Page]]:
    """A chunk's dictionary and data pages; or no pages, if any is unusual."""
    dictionary, pages, (at, stop) = None, [], chunk.span
    with chunk.path.open("rb", buffering=0) as file:
        while at < stop:
            try:
                file.seek(at)
                text = iter(file.read(_HEADER_BYTES))
                header = _struct(text)
                page = _page(header, file.tell() - length_hint(text))
            except (ValueError, LookupError, TypeError, StopIteration, OSError):
                return None, []
            if _DICTIONARY_PAGE in header:
                dictionary = page
            else:
                pages.append(page)
            at = page.start + page.stored_size
    # One wrong count would shift the rows of every later page.
    whole = sum(page.count for page in pages) == chunk.count
    return (dictionary, pages) if whole else (None, [])


def _page(header: dict[int, Any], start: int) -> _Page:
    about = start, header[3], header[2], header.get(4)
    if (own := header.get(_DATA_PAGE_V2)) is not None:
        page = _Page(*about, own[1], own[4], (own[6], own[5]), own.get(7, True))
    else:
        own = header.get(_DICTIONARY_PAGE) or header[_DATA_PAGE]
        page = _Page(*about, own[1], own[2])
        if _DATA_PAGE in header and not own[3] == own[4] == _RLE:
            raise ValueError("the levels are in the deprecated encoding")
    usual = all(0 < size <= _LARGEST_PAGE for size in (page.size, page.stored_size, page.count))
    usual &= min(page.level_sizes or [0]) >= 0 and sum(page.level_sizes or ()) < page.size
    usual &= isinstance(page.checksum, int | None)
    if not usual or page.encoding not in (_PLAIN, _PLAIN_DICTIONARY, _RLE_DICTIONARY):
        raise ValueError("the page is unusual")
    return page


def _struct(text: Iterator[int]) -> dict[int, Any]:
    """A struct in Thrift's compact protocol, by the numbers of its fields."""
    fields: dict[int, Any] = {}
    number = 0
    while byte := next(text):
        step, kind = divmod(byte, 16)
        number = number + step if step else _signed(text)
        if kind in (_TRUE, _FALSE):
            fields[number] = kind == _TRUE
        elif kind in _INTEGERS:
            fields[number] = _signed(text)
        elif kind == _BINARY:
            fields[number] = [next(text) for _ in range(_varint(text))]
        elif kind == _STRUCT:
            fields[number] = _struct(text)
        else:
            raise ValueError("no page header has such a field")
    return fields


def _varint(text: Iterator[int]) -> int:
    byte = next(text)
    return byte if byte < 0x80 else byte - 0x80 + (_varint(text) << 7)


def _signed(text: Iterator[int]) -> int:
    zigzag = _varint(text)
    return (zigzag >> 1) ^ -(zigzag & 1)


@cache
def _every_half() -> Array:
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
