"""Parquet files. Features are decoded in each pass; only the labels are read beforehand."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from dimpipe.arrays.core import FLOAT32, FLOAT64, DType
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.dataset import Dataset
from dimpipe.engine.executor import capacity
from dimpipe.engine.memory import NUMBA_BYTES
from dimpipe.errors import DataError
from dimpipe.io.files import no_rows
from dimpipe.io.parquet.columns import describe, is_number, is_plain
from dimpipe.io.parquet.index import PandasIndex
from dimpipe.io.parquet.labels import labels_in_place
from dimpipe.io.parquet.lists import (
    array_column,
    array_field,
    beside_array,
    element_type,
    paged_chunks,
    with_grid,
)
from dimpipe.io.parquet.opening import KEPT_FOOTER_BYTES, footer_bytes, open_parquet
from dimpipe.io.parquet.source import Field, ParquetSource
from dimpipe.io.parquet.table import ParquetTable
from dimpipe.io.request import Part, Request, placeholder_labels
from dimpipe.io.tables.annotations import kind_of, typed_annotation
from dimpipe.io.tables.labels import collectors
from dimpipe.io.tables.roles import (
    KEY,
    Column,
    Roles,
    assign_roles,
    dataset_fields,
    named_like_an_id,
    no_features,
    oriented,
    other_columns,
    table_dataset,
    with_keys,
)
from dimpipe.storage.flat import Coding, decoded
from dimpipe.storage.labels import BAND, is_long


def read_parquet(path: Path, request: Request, name: str = "") -> Dataset:
    """`name` is for messages, if the file is a copy of another."""
    name, part = name or str(path), request.parts.get(path, Part())
    with open_parquet(path, name, fresh=True) as file:
        schema, metadata = file.schema_arrow, file.metadata
        heights = [metadata.row_group(at).num_rows for at in range(metadata.num_row_groups)]
        if not sum(heights):
            raise no_rows(name)
        index = PandasIndex.of(name, schema, sum(heights))
        table = ParquetTable(name, schema, {**part.columns, **index.columns})
        _read_ids_as_text(table, request)
        columns = describe(file, table, of_labels=bool(request.labels_only))
        array = array_column(table, request)
        constant = [key for key in part.constant if key in table.stated]
        asked = _setting_aside(request, index.names, constant)
        if array is None:
            roles = assign_roles(name, columns, asked)
            fields = [Field(columns[at].name) for at in roles.features]
        else:
            roles = beside_array(name, columns, array, asked)
            fields = [array_field(file, table, array)]
        chunks = paged_chunks(path, file, table, fields[0], request.files) if array else []
        wanted = {
            label: columns[at].name
            for label, at in with_keys(name, roles, columns, request).labels.items()
            if not label.startswith(KEY) or is_plain(table.types[columns[at].name])
        }
        labels = dataset_fields(_labels(path, file, table, wanted, request), request)
    if "ids" not in labels:
        labels["ids"] = index.as_ids(name, request, partitioned=bool(part.columns))
    labels["source_obs"] = _annotations(path, table, columns, roles, request)
    if not fields:
        return table_dataset(no_features(name, sum(heights)), columns, roles, **labels)
    threads = _threads(heights, request)
    source = ParquetSource(path, table, fields, _dtype(table, fields), heights, threads, chunks)
    footer = footer_bytes(metadata)
    source.reader_bytes = footer + min(KEPT_FOOTER_BYTES, (request.files - 1) * footer)
    source.reader_bytes += NUMBA_BYTES if any(chunks) else 0
    source.footer_bytes = footer if request.files > 1 else 0
    coded = decoded(source, Coding(request.options.missing_numbers))
    if array is None:
        data = table_dataset(coded, columns, roles, **labels)
    else:
        data = with_grid(Dataset(coded, **labels), table.types[array], fields[0])
    return oriented(replace(data, notices=roles.notices), request)


def _read_ids_as_text(table: ParquetTable, request: Request) -> None:
    """Bytes are taken for text only where they are labels, since others may be whole files."""
    asked = {*request.own_labels.values(), *request.annotations}
    for name, kind in table.types.items():
        if "binary" in str(kind).partition("<")[0] and (name in asked or named_like_an_id(name)):
            table.read_as_text(name)


def _setting_aside(request: Request, index: list[str], constant: list[str]) -> Request:
    """The request, with pandas' index as the ids. Unless named, it is no feature; nor is a key
    that has one value in the whole input."""
    options = request.options
    used = [*request.own_labels.values(), *(options.columns or ())]
    if request.wanted is not None and request.wanted.names is not None:
        used += request.wanted.names.tolist()
    index, constant = ([one for one in names if one not in used] for names in (index, constant))
    ids = options.id or next(iter(index), None)
    return request.with_options(id=ids, exclude=[*options.exclude, *index, *constant])


def _annotations(
    path: Path, table: ParquetTable, columns: list[Column], roles: Roles, request: Request
) -> Annotations:
    """The columns that are no features, and those features that options name or floats round."""
    asked = set(request.annotations)
    exact = [
        at
        for at in roles.features
        if not (columns[at].name in asked or columns[at].limits)
        if not pa.types.is_decimal(table.types[columns[at].name])
    ]
    kinds = {
        name: "date" if columns[at].dated else kind
        for name, at in other_columns(columns, exact).items()
        if (kind := kind_of(table.types[name]))
    }
    return Annotations.lazy(kinds, partial(_open_annotations, path.absolute(), table, request))


def _open_annotations(
    path: Path, table: ParquetTable, request: Request, names: Sequence[str]
) -> dict[str, Annotation]:
    found = {}
    with open_parquet(path, table.name) as file:
        rows = file.metadata.num_rows
        skips = request.skips(8 * rows)
        for name in names:
            one = typed_annotation(partial(_bands, file, table, name, skips), request)
            found[name] = placeholder_labels(request, name, one, rows) if skips else one
    return found


def _bands(file: Any, table: ParquetTable, column: str, first_only: bool) -> Iterator[Any]:
    batches = table.batches(file, [column], BAND)
    return (band for (band,) in islice(batches, 1 if first_only else None))


def _dtype(table: ParquetTable, fields: list[Field]) -> DType:
    """Float32 if every feature is a float that it holds, and otherwise float64."""
    elements = set()
    for field in fields:
        kind = table.types[field.name]
        element = element_type(kind) if field.shape else kind
        if not (is_number(element) or pa.types.is_null(element)):
            raise DataError(
                f'{table.name}, column "{field.name}": expected numbers, found {kind}. Convert it.'
            )
        elements.add(element)
    return FLOAT32 if elements <= {pa.float32(), pa.float16()} else FLOAT64


def _threads(heights: list[int], request: Request) -> int:
    """Arrow's threads in one read: those left idle by a pass, which uses one per row group."""
    available = capacity()
    return 1 if available.cluster else max(available.threads // (len(heights) * request.files), 1)


def _labels(
    path: Path, file: Any, table: ParquetTable, wanted: dict[str, str], request: Request
) -> dict[str, Any]:
    """Read the column that is `wanted` for each label. A plan reads one batch of a long file."""
    rows = file.metadata.num_rows
    skips = request.skips(8 * rows)
    labels = collectors(wanted, request, request.options.missing_values)
    in_place, found = is_long(rows * request.files) and not skips, dict[str, Any]()
    for label, column in wanted.items():
        if pa.types.is_nested(kind := table.types[column]):
            raise DataError(
                f'{table.name}: "{column}" cannot label rows, as it is a {kind}. Name another.'
            )
        if in_place and label in ("target", "groups"):
            found[label] = labels_in_place(path, file, table, column, request)
        if found.get(label) is None:
            for band in _bands(file, table, column, skips):
                labels[label].append(band)
            found[label] = labels[label].finish()
    if not skips:
        return found
    return {one: placeholder_labels(request, one, found[one], rows) for one in found}
