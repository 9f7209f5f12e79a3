"""Weka's ARFF, parsed a row at a time by liac-arff. A sparse file stays sparse."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import arff
import numpy as np
import pyarrow as pa

from dimpipe.arrays.core import FLOAT64
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError
from dimpipe.io.columns import refuse_transpose, select_from_annotated
from dimpipe.io.csv.lines import wrong_encoding
from dimpipe.io.files import no_rows, open_stream
from dimpipe.io.request import Request
from dimpipe.io.tables.copies import asked_as_numbers, read_tables
from dimpipe.io.tables.roles import left_out
from dimpipe.storage.csr import CsrSource
from dimpipe.storage.scratch import Spool

Type = str | list[str]
"""NUMERIC, STRING, DATE, or the values of a nominal attribute."""

CELLS_AT_ONCE = 2**19
_ATTRIBUTE = re.compile(r"""\S+\s+('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^\s{]+)\s*(\S.*)""")
_TYPES = {"numeric": "NUMERIC", "real": "NUMERIC", "integer": "NUMERIC", "string": "STRING"}


class _Decoder(arff.ArffDecoder):
    """The library's own header refuses tabs and dates, and can hang on a list of nominal values."""

    def __init__(self) -> None:
        super().__init__()
        self.dates: set[str] = set()

    def _decode_relation(self, line: str) -> str:
        return ""

    def _decode_attribute(self, line: str) -> tuple[str, Type]:
        if not (match := _ATTRIBUTE.match(line)):
            raise arff.BadAttributeFormat()
        name, kind = arff._unquote(match[1]) or match[1], match[2]
        if kind.startswith("{") and "}" in kind:
            values = arff._parse_values(kind[1 : kind.rindex("}")].strip() or "''")
            if isinstance(values, list):
                return name, list(dict.fromkeys("?" if one is None else one for one in values))
        word = re.split(r"[\s%]", kind)[0].lower()
        if word == "date":
            self.dates.add(name)
        elif word not in _TYPES:
            raise arff.BadAttributeType()
        return name, _TYPES.get(word, "STRING")


def read_arff(path: Path, request: Request) -> Dataset:
    sparse = _is_sparse(path, request)
    with _lines(path, request) as lines:
        decoder = _Decoder()
        with _explained(path, decoder):
            layout = arff.LOD_GEN if sparse else arff.DENSE_GEN
            file = decoder.decode(lines, encode_nominal=True, return_type=layout)
        types, rows = dict(file["attributes"]), _rows(path, decoder, file["data"])
        if sparse:
            return _sparse(path, types, rows, request)
        height = max(CELLS_AT_ONCE // len(types), 16)
        batches = iter(lambda: list(islice(rows, height)), [])
        if (first := next(batches, None)) is None:
            raise no_rows(str(path))
        table = _table(types, first)
        schema = pa.schema(_typed(table, field, decoder, request) for field in table.schema)
        tables = chain([table], (_table(types, batch) for batch in batches))
        return read_tables(path, schema, (_cast(path, one, schema) for one in tables), request)


@contextmanager
def _lines(path: Path, request: Request) -> Iterator[Iterator[str]]:
    encoding = request.options.encoding
    with open_stream(path) as (stream, _):
        try:
            text = io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding)
            yield map(str.strip, text)
        except UnicodeError:
            raise wrong_encoding(str(path), encoding) from None


def _is_sparse(path: Path, request: Request) -> bool:
    with _lines(path, request) as lines:
        rows = (line for line in lines if line and not line.startswith(("%", "@")))
        return next(rows, "").startswith("{")


@contextmanager
def _explained(path: Path, decoder: _Decoder) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise
    except (arff.ArffException, ValueError, csv.Error) as error:
        cause = str(getattr(error, "message", error)).replace("%d", "", 1)
        cause = re.sub(r",? (at|in) line ", "", cause).rstrip(".")[:200]
        raise DataError(f"{path}, line {decoder._current_line:,}: {cause}. Correct it.") from None


def _rows(path: Path, decoder: _Decoder, rows: Iterator[Any]) -> Iterator[Any]:
    with _explained(path, decoder):
        yield from rows


def _table(types: dict[str, Type], rows: list[Any]) -> Any:
    columns = {}
    for (name, kind), values in zip(types.items(), zip(*rows, strict=True), strict=True):
        if isinstance(kind, list):
            columns[name] = pa.DictionaryArray.from_arrays(pa.array(values, pa.int32()), kind)
        else:
            columns[name] = pa.array(values, pa.float64() if kind == "NUMERIC" else pa.string())
    return pa.table(columns)


def _typed(table: Any, field: Any, decoder: _Decoder, request: Request) -> Any:
    """A field of dates, unless they have a format of their own; or of nominal values as numbers."""
    with suppress(pa.ArrowInvalid):
        if field.name in decoder.dates:
            return field.with_type(table[field.name].cast(pa.timestamp("ms")).type)
        if pa.types.is_dictionary(field.type) and asked_as_numbers(field.name, request):
            return field.with_type(table[field.name].chunk(0).dictionary.cast(pa.float64()).type)
    return field


def _cast(path: Path, table: Any, schema: Any) -> Any:
    try:
        return table.cast(schema)
    except pa.ArrowInvalid as error:
        raise DataError(f"{path}: {error}. Write all its dates in one way.") from None


def _sparse(path: Path, types: dict[str, Type], rows: Iterator[Any], request: Request) -> Dataset:
    """Numbers go in the matrix, as do flags of {0,1} but for the last, which is Weka's class."""
    refuse_transpose(str(path), request)
    names, kinds = list(types), list(types.values())
    in_matrix = np.array([kind in ("NUMERIC", ["0", "1"]) for kind in kinds])
    in_matrix[-1] = kinds[-1] == "NUMERIC"
    if not in_matrix.any():
        raise DataError(f"{path} has no numeric attribute. Save it as dense ARFF, or as CSV.")
    places = np.cumsum(in_matrix) - 1
    others: dict[int, list[Any]] = {at: [] for at in np.flatnonzero(~in_matrix).tolist()}
    data, indices, ends = Spool(request.room, FLOAT64), Spool(request.room, np.int32), [0]
    for row in rows:
        for at, values in others.items():  # a nominal value that is left out is the first
            values.append(row.pop(at, 0 if isinstance(kinds[at], list) else None))
        data.append(np.array(list(row.values()), FLOAT64))
        indices.append(places[list(row)])
        ends.append(data.length)
    shape = len(ends) - 1, int(in_matrix.sum())
    source = CsrSource(str(path), shape, data.finish(), indices.finish(), np.array(ends))
    obs = Annotations({names[at]: _annotation(kinds[at], one) for at, one in others.items()})
    matrix = Dataset(source, np.array(names, object)[in_matrix], source_obs=obs)
    return _chosen(matrix, names, request)


def _chosen(matrix: Dataset, names: list[str], request: Request) -> Dataset:
    """The features. `exclude` may name attributes that are not in the matrix."""
    options, others = request.options, list(matrix.source_obs)
    unused = [name for name in others if name not in options.exclude]
    unused = [name for name in unused if name not in request.own_labels.values()]
    if options.categorical == "auto" and not request.table_order:
        apart = set(others).difference(unused) | request.set_apart
        request.table_order.extend(name for name in names if name not in apart)
    used = {*request.annotations, *request.table_order}
    if notice := left_out(matrix.name, [one for one in unused if one not in used], "as text"):
        matrix = replace(matrix, notices=(notice,))
    exclude = [one for one in options.exclude if one not in others]
    return select_from_annotated(matrix, request.with_options(exclude=exclude))


def _annotation(kind: Type, values: list[Any]) -> Annotation:
    if not isinstance(kind, list):
        return Annotation(np.array(values, object))
    codes = np.array([-1 if code is None else code for code in values], np.int32)
    return Annotation(codes, np.array(kind, object))
