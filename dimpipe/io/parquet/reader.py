"""Parquet files. Features are decoded in each pass; only the labels are read beforehand."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dimpipe.arrays.core import FLOAT32, FLOAT64, DType
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.dataset import Dataset
from dimpipe.engine.executor import capacity
from dimpipe.errors import DataError, listing, suggestion
from dimpipe.io.columns import long_limits
from dimpipe.io.csv.cells import MISSING, may_be_dates, with_name
from dimpipe.io.files import no_rows
from dimpipe.io.parquet.source import Field, ParquetSource, open_parquet, vector_lengths
from dimpipe.io.request import Request, placeholder_labels
from dimpipe.io.tables.annotations import ISO_DATE, AnnotationCollector, kind_of, typed_annotation
from dimpipe.io.tables.arrow import from_texts, numbers
from dimpipe.io.tables.labels import collectors
from dimpipe.io.tables.roles import (
    KEY,
    Column,
    Kind,
    Roles,
    assign_roles,
    dataset_fields,
    find_labels,
    left_out,
    named_like_an_id,
    no_features,
    oriented,
    other_columns,
    table_dataset,
    with_keys,
)
from dimpipe.storage.flat import Coding, decoded
from dimpipe.storage.labels import BAND, LONGEST_EXACT

_SAMPLE_ROWS = 1000
_PARTITION = re.compile("([^=]+)=(.*)")
_SPARK_VECTOR = ["type", "size", "indices", "values"]


def read_parquet(path: Path, request: Request) -> Dataset:
    name, options = str(path), request.options
    with open_parquet(path, name) as file:
        schema, metadata = file.schema_arrow, file.metadata
        heights = [metadata.row_group(at).num_rows for at in range(metadata.num_row_groups)]
        if not sum(heights):
            raise no_rows(name)
        partitions = {key: value for key, value in _partitions(path) if key not in schema.names}
        columns = _columns(file, name) + [Column(key, "text") for key in partitions]
        array = _array(name, schema, request)
        if array is None:
            roles = assign_roles(name, columns, _with_index(request, schema))
            fields = [Field(columns[at].name) for at in roles.features]
        else:
            roles = _beside_array(name, columns, array, _with_index(request, schema))
            fields = [Field(array, _length(file, name, array))]
        wanted = {
            label: columns[at].name
            for label, at in with_keys(name, roles, columns, request).labels.items()
            if not label.startswith(KEY) or at >= len(schema) or _is_plain(schema.types[at])
        }
        labels = dataset_fields(_labels(file, wanted, partitions, request), request)
        labels["source_obs"] = _annotations(path, schema, columns, roles, partitions, request)
    if not fields:
        return table_dataset(no_features(name, sum(heights)), columns, roles, **labels)
    source = ParquetSource(
        path, name, fields, _dtype(name, schema, fields), heights, _threads(heights, request)
    )
    coded = decoded(source, Coding(options.missing_numbers))
    data = Dataset(coded, **labels) if array else table_dataset(coded, columns, roles, **labels)
    return oriented(replace(data, notices=roles.notices), request)


def _annotations(
    path: Path,
    schema: Any,
    columns: list[Column],
    roles: Roles,
    partitions: dict[str, str],
    request: Request,
) -> Annotations:
    """The columns that are no features, and those features that options name or floats round."""
    asked = set(request.annotations)
    types = dict(zip(schema.names, schema.types, strict=True))
    exact = [
        at
        for at in roles.features
        if not (columns[at].name in asked or columns[at].limits)
        if not pa.types.is_decimal(types.get(columns[at].name, pa.null()))
    ]
    kinds = {
        name: "date" if columns[at].dated else kind
        for name, at in other_columns(columns, exact).items()
        if (kind := kind_of(types.get(name, pa.string())))
    }
    return Annotations.lazy(kinds, partial(_open_annotations, path.absolute(), partitions, request))


def _open_annotations(
    path: Path, partitions: dict[str, str], request: Request, names: Sequence[str]
) -> dict[str, Annotation]:
    found = {}
    with open_parquet(path, str(path)) as file:
        rows = file.metadata.num_rows
        skips = request.skips(8 * rows)
        for name in names:
            if name in partitions:
                collector = AnnotationCollector(request, (), ".")
                collector.append(from_texts([partitions[name]]))
                one = collector.finish()
                found[name] = replace(one, values=np.broadcast_to(one.values, rows))
                continue
            one = typed_annotation(partial(_bands, file, name, skips), request)
            found[name] = placeholder_labels(request, name, one, rows) if skips else one
    return found


def _bands(file: Any, column: str, first_only: bool) -> Iterator[Any]:
    batches = file.iter_batches(BAND, columns=[column], use_threads=False)
    return (batch.column(0) for batch in islice(batches, 1 if first_only else None))


def _dtype(name: str, schema: Any, fields: list[Field]) -> DType:
    """Float32 if every feature is a float that it holds, and otherwise float64."""
    kinds = dict(zip(schema.names, schema.types, strict=True))
    elements = set()
    for field in fields:
        kind = kinds.get(field.name, pa.string())  # a partition is text
        element = _inner(kind) or kind
        if not (_is_number(element) or pa.types.is_null(element)):
            raise DataError(
                f'{name}, column "{field.name}": expected numbers, found {kind}. Convert it.'
            )
        elements.add(element)
    return FLOAT32 if elements <= {pa.float32(), pa.float16()} else FLOAT64


def _threads(heights: list[int], request: Request) -> int:
    """Arrow's threads in one read: those left idle by a pass, which uses one per row group."""
    available = capacity()
    return 1 if available.cluster else max(available.threads // (len(heights) * request.files), 1)


def _partitions(path: Path) -> list[tuple[str, str]]:
    """The columns and values that Spark keeps in the names of folders, such as year=2020."""
    matches = takewhile(bool, (_PARTITION.fullmatch(part) for part in path.parent.parts[::-1]))
    pairs = [(unquote(match[1]), unquote(match[2])) for match in matches if match]
    return [(key, "" if value == "__HIVE_DEFAULT_PARTITION__" else value) for key, value in pairs]


def _is_number(kind: Any) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(check(kind) for check in checks)


def _is_number_or_text(kind: Any) -> bool:
    return _is_number(kind) or str(kind) in ("string", "large_string", "string_view")


def _is_plain(kind: Any) -> bool:
    """Whether a column holds numbers or text, perhaps as categories."""
    return _is_number_or_text(kind.value_type if pa.types.is_dictionary(kind) else kind)


def _inner(kind: Any) -> Any:
    """The type of the values in a list or a Spark vector, or None if it is neither."""
    if pa.types.is_struct(kind) and [one.name for one in kind] == _SPARK_VECTOR:
        kind = kind.field("values").type
    lists = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return kind.value_type if any(check(kind) for check in lists) else None


def _columns(file: Any, name: str) -> list[Column]:
    """Describe each column. Only those that may be ids, dates or long integers are sampled."""
    schema = file.schema_arrow
    if len(set(schema.names)) < len(schema.names):
        raise DataError(f"{name}: several columns have one name. Give each its own.")
    long = _perhaps_long(file)
    sampled = [
        field.name
        for at, field in enumerate(schema)
        if at == 0 or field.name in long or named_like_an_id(field.name) or may_be_dates(field.name)
        if _is_number_or_text(field.type)
    ]
    sample = next(file.iter_batches(_SAMPLE_ROWS, columns=sampled)) if sampled else None
    dated = _text_dates(file) | {one.name for one in schema if kind_of(one.type) == "date"}
    columns = []
    for field in schema:
        column = _column(field, sample[field.name] if sample and field.name in sampled else None)
        is_date = field.name in dated or (column.kind == "text" and _is_number(field.type))
        columns.append(replace(column, dated=is_date, dtype=_type_name(field.type)))
    return columns


def _text_dates(file: Any) -> set[str]:
    """The columns of text whose least and greatest values, in the first row group, are dates."""
    texts = {one.name for one in file.schema_arrow if kind_of(one.type) == "text"}
    group, found = file.metadata.row_group(0), set()
    for chunk in map(group.column, range(group.num_columns if texts else 0)):
        if chunk.path_in_schema in texts and chunk.is_stats_set and chunk.statistics.has_min_max:
            ends = chunk.statistics.min, chunk.statistics.max
            if all(ISO_DATE.fullmatch(str(end)) for end in ends):
                found.add(chunk.path_in_schema)
    return found


def _type_name(kind: Any) -> str:
    if pa.types.is_floating(kind):
        return f"float{kind.bit_width}"
    return str(kind) if pa.types.is_integer(kind) or pa.types.is_boolean(kind) else ""


def _perhaps_long(file: Any) -> set[str]:
    """The columns of 64-bit integers, less those whose statistics show them to be short."""
    wide = {one.name for one in file.schema_arrow if one.type in (pa.int64(), pa.uint64())}
    group = file.metadata.row_group(0)
    for chunk in map(group.column, range(group.num_columns if wide else 0)):
        known = chunk.path_in_schema in wide and chunk.is_stats_set and chunk.statistics.has_min_max
        if known and max(-chunk.statistics.min, chunk.statistics.max) <= LONGEST_EXACT:
            wide.remove(chunk.path_in_schema)
    return wide


def _column(field: Any, sample: Any) -> Column:
    kind: Kind = "number" if _is_number(field.type) else "text"
    if field.type in (pa.null(), pa.bool_()):
        kind = "flag" if field.type == pa.bool_() else "empty"
    integers = pa.types.is_integer(field.type)
    if sample is None:
        return Column(field.name, kind, integers)
    # Ids need not be of an integer type: databases write decimals, and pandas floats beside a NaN.
    whole = kind == "number" and not (np.abs(np.modf(numbers(sample))[0]) > 0).any()
    distinct = pc.count_distinct(sample).as_py() == len(sample)
    present = sample.drop_null().to_pylist()
    column = Column("", kind, whole, distinct, long_limits(present) if integers else None)
    return with_name(column, field.name, (str(one).removesuffix(".0") for one in present), MISSING)


def _with_index(request: Request, schema: Any) -> Request:
    """The request, with the index that pandas noted in the file as ids and not as features."""
    noted = (schema.pandas_metadata or {}).get("index_columns", [])
    index = [column for column in noted if column in schema.names]
    options = request.options
    used = [*request.own_labels.values(), *(options.columns or ())]
    if request.wanted is not None and request.wanted.names is not None:
        used += request.wanted.names.tolist()
    keys = [column for column in index if not column.startswith("__") and column not in used]
    if not keys:
        return request
    update = {"id": options.id or keys[0], "exclude": [*options.exclude, *keys]}
    return replace(request, options=options.model_copy(update=update))


def _array(name: str, schema: Any, request: Request) -> str | None:
    """The name of the list column that holds the features, or None if plain columns do."""
    options = request.options
    lists = [one.name for one in schema if _inner(one.type) and _is_number(_inner(one.type))]
    if request.labels_only or (request.wanted and request.wanted.names is not None):
        return None
    if options.array is not None and request.array(lists) is not None:
        if options.array not in lists:
            hint = suggestion(options.array, lists)
            raise DataError(f'{name} has no list column "{options.array}". {hint}')
        return options.array
    if options.columns:
        chosen = [one for one in lists if one in options.columns]
        if chosen and len(options.columns) > 1:
            raise DataError(f'{name}: "{chosen[0]}" is a list. Name it alone, as "array".')
        return next(iter(chosen), None)
    lists = [one for one in lists if one not in options.exclude]
    if len(lists) > 1:
        raise DataError(
            f'{name} has several list columns: {listing(lists)}. Name one as "array" under "input".'
        )
    return next(iter(lists), None)


def _beside_array(name: str, columns: list[Column], array: str, request: Request) -> Roles:
    """The roles of the other columns when a list column is the data: labels, or left out."""
    labels = find_labels(name, columns, request)
    others = [one.name for at, one in enumerate(columns) if at not in labels.values()]
    others.remove(array)
    notice = left_out(name, others, f'beside the list column "{array}"')
    return Roles([], labels, (notice,) if notice else ())


def _length(file: Any, name: str, array: str) -> int:
    """The length of the first list that is not empty."""
    for batch in file.iter_batches(16, columns=[array]):
        if (lengths := vector_lengths(batch.column(0))).max() > 0:
            return int(lengths[lengths > 0][0])
    raise DataError(f'{name}: every list in "{array}" is empty. Choose another "array".')


def _labels(
    file: Any, wanted: dict[str, str], partitions: dict[str, str], request: Request
) -> dict[str, Any]:
    """Read the column that is `wanted` for each label. A plan reads one batch of a long file."""
    rows, options = file.metadata.num_rows, request.options
    skips = request.skips(8 * rows)
    labels = collectors(wanted, request, options.missing_values)
    for label, column in wanted.items():
        if column in partitions:
            value = from_texts([partitions[column]])[0]
            labels[label].append(pa.repeat(value, 1 if skips else rows))
            continue
        for band in _bands(file, column, skips):
            labels[label].append(band)
    found = {label: collector.finish() for label, collector in labels.items()}
    return (
        {one: placeholder_labels(request, one, found[one], rows) for one in found}
        if skips
        else found
    )
