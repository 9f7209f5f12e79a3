"""What a Parquet file's types, statistics and first rows show of its columns."""

from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dimpipe.io.columns import long_limits
from dimpipe.io.csv.cells import MISSING, may_be_dates, with_name
from dimpipe.io.parquet.table import ParquetTable
from dimpipe.io.tables.annotations import ISO_DATE, kind_of
from dimpipe.io.tables.arrow import numbers
from dimpipe.io.tables.roles import Column, Kind, named_like_an_id
from dimpipe.storage.labels import LONGEST_EXACT

_SAMPLE_ROWS = 1000


def is_number(kind: Any) -> bool:
    return kind_of(kind) == "number" or pa.types.is_boolean(kind)


def _is_number_or_text(kind: Any) -> bool:
    return is_number(kind) or str(kind) in ("string", "large_string", "string_view")


def is_plain(kind: Any) -> bool:
    """Whether a column holds numbers or text, perhaps as categories."""
    return _is_number_or_text(kind.value_type if pa.types.is_dictionary(kind) else kind)


def describe(file: Any, table: ParquetTable, *, of_labels: bool) -> list[Column]:
    """Describe each column. Only those that may be ids, dates or long integers are sampled."""
    long = _perhaps_long(file, table)
    # A first column may be ids under any name. In data, one of floats is not.
    first = [
        name
        for name, kind in islice(table.types.items(), 1)
        if of_labels or name == "index" or not pa.types.is_floating(kind)
    ]
    sampled = [
        name
        for name, kind in table.types.items()
        if name in first or name in long or named_like_an_id(name) or may_be_dates(name)
        if _is_number_or_text(kind)
    ]
    batch = next(table.batches(file, sampled, _SAMPLE_ROWS)) if sampled else []
    samples, text_dates = dict(zip(sampled, batch, strict=True)), _text_dates(file, table)
    columns = []
    for name, kind in table.types.items():
        column = _column(name, kind, samples.get(name))
        numbered_days = column.kind == "text" and is_number(kind)
        dated = numbered_days or name in text_dates or kind_of(kind) == "date"
        # A partition's key only seems distinct, in a file of one row.
        distinct = column.distinct and not isinstance(table.stated.get(name), pa.Array)
        columns.append(replace(column, dated=dated, distinct=distinct, dtype=_type_name(kind)))
    return columns


def _text_dates(file: Any, table: ParquetTable) -> set[str]:
    """The columns of text whose least and greatest values, in the first row group, are dates."""
    texts = {name for name, kind in table.types.items() if kind_of(kind) == "text"}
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


def _perhaps_long(file: Any, table: ParquetTable) -> set[str]:
    """The columns of 64-bit integers, less those whose statistics show them to be short."""
    wide = {name for name, kind in table.types.items() if kind in (pa.int64(), pa.uint64())}
    group = file.metadata.row_group(0)
    for chunk in map(group.column, range(group.num_columns if wide else 0)):
        known = chunk.path_in_schema in wide and chunk.is_stats_set and chunk.statistics.has_min_max
        if known and max(-chunk.statistics.min, chunk.statistics.max) <= LONGEST_EXACT:
            wide.remove(chunk.path_in_schema)
    return wide


def _column(name: str, stored: Any, sample: Any) -> Column:
    kind: Kind = "number" if is_number(stored) else "text"
    if stored in (pa.null(), pa.bool_()):
        kind = "flag" if stored == pa.bool_() else "empty"
    integers = pa.types.is_integer(stored)
    if sample is None:
        return Column(name, kind, integers)
    # Ids need not be of an integer type: databases write decimals, and pandas floats beside a NaN.
    whole = kind == "number" and not (np.abs(np.modf(numbers(sample))[0]) > 0).any()
    distinct = pc.count_distinct(sample).as_py() == len(sample)
    present = sample.drop_null().to_pylist()
    column = Column("", kind, whole, distinct, long_limits(present) if integers else None)
    return with_name(column, name, (str(one).removesuffix(".0") for one in present), MISSING)
