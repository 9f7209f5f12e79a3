"""A Parquet file as plain columns: a struct's fields, UUIDs as text, and those that it only states.

A partition's key and pandas' index of consecutive numbers are columns with no stored values.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dimpipe.arrays.core import Array
from dimpipe.errors import DataError
from dimpipe.io.tables.arrow import from_numbers, from_texts, nulls

_SPARK_VECTOR = ["type", "size", "indices", "values"]
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)
_UUID_DASHES = [8, 12, 16, 20]


class ParquetTable:
    """Holds no open file, so that workers can be sent it."""

    def __init__(self, name: str, schema: Any, stated: Mapping[str, Any]) -> None:
        """`stated` gives a column one value, as an array, or a range. The file's own come first."""
        self.name = name
        own = dict(zip(schema.names, schema.types, strict=True))
        self.stated = {key: value for key, value in stated.items() if key not in own}
        self.types: dict[str, Any] = {}
        self._paths: dict[str, tuple[str, ...]] = {}
        self._decoded: set[str] = set()
        found = [
            pair for pair in zip(schema.names, schema.types, strict=True) if pair[0] not in stated
        ]
        for key, value in stated.items():
            kind = pa.int64() if isinstance(value, range) else value.type
            found.append((key, own.get(key, kind)))
        for key, kind in found:
            self._add((key,), kind)

    def _add(self, path: tuple[str, ...], kind: Any) -> None:
        if pa.types.is_struct(kind) and not is_spark_vector(kind):
            for field in kind:
                self._add((*path, field.name), field.type)
            return
        if (name := ".".join(path)) in self.types:
            raise DataError(f'{self.name}: several columns are named "{name}". Rename them.')
        self.types[name] = kind
        if len(path) > 1:
            self._paths[name] = path
        if isinstance(kind, pa.UuidType):
            self.read_as_text(name)

    def read_as_text(self, name: str) -> None:
        """Give a column of bytes as text."""
        self.types[name] = pa.large_string()
        self._decoded.add(name)

    def batches(
        self,
        file: Any,
        names: Sequence[str],
        height: int,
        group: int | None = None,
        threads: int = 1,
    ) -> Iterator[list[Any]]:
        """Some rows of these columns at a time, from the whole file or from one row group."""
        paths = [self._paths.get(name, (name,)) for name in names]
        stored = [".".join(path) for path in paths if path[0] not in self.stated]
        groups, top = None if group is None else [group], 0
        if len(stored) < len(paths):
            top = sum(file.metadata.row_group(at).num_rows for at in range(group or 0))
        for batch in file.iter_batches(height, groups, stored, use_threads=threads > 1):
            yield [self._column(batch, top, *pair) for pair in zip(names, paths, strict=True)]
            top += len(batch)

    def _column(self, batch: Any, top: int, name: str, path: tuple[str, ...]) -> Any:
        stated = self.stated.get(path[0])
        if stated is None:
            column = batch.column(path[0])
        elif isinstance(stated, range):
            column = from_numbers(part_of_range(stated, top, top + len(batch)))
        else:
            column = pa.repeat(stated[0], len(batch))
        if len(path) > 1:
            column = pc.struct_field(column, list(path[1:]))
        if name in self._decoded:
            return _uuids(column) if isinstance(column.type, pa.UuidType) else _texts(column)
        return column.storage if isinstance(column, pa.ExtensionArray) else column


def part_of_range(span: range, start: int, stop: int) -> Array:
    part = span[start:stop]
    return part.start + part.step * np.arange(len(part), dtype=np.int64)


def is_spark_vector(kind: Any) -> bool:
    return pa.types.is_struct(kind) and [one.name for one in kind] == _SPARK_VECTOR


def _uuids(column: Any) -> Any:
    """In the usual form, so that they match those of a text file."""
    stored, count = column.storage, len(column)
    raw = np.frombuffer(stored.buffers()[1], np.uint8, 16 * count, 16 * stored.offset)
    digits = _HEX[np.stack([raw >> 4, raw & 15], axis=1)].reshape(count, 32)
    letters = np.ascontiguousarray(np.insert(digits, _UUID_DASHES, ord("-"), axis=1))
    texts = pa.Array.from_buffers(pa.binary(36), count, [None, pa.py_buffer(letters)])
    texts = texts.cast(pa.large_binary()).cast(pa.large_string())
    return pc.if_else(from_numbers(nulls(column)), pa.nulls(1, texts.type)[0], texts)


def _texts(column: Any) -> Any:
    """Impala and old Hive write text as bytes. Bytes that are no text are given in hexadecimal."""

    def text(raw: bytes) -> str:
        decoded = raw.decode(errors="surrogateescape")
        return decoded if decoded.isprintable() else raw.hex()

    texts = from_texts(text(raw or b"") for raw in column.to_pylist())
    return pc.if_else(column.is_null(), pa.nulls(1, texts.type)[0], texts)
