"""Writes a result's rows, or a table of its model, as CSV, Parquet or NPY."""

import gzip
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from dimpipe.arrays.core import Array
from dimpipe.errors import JobError, suggestion
from dimpipe.io.prefetch import mapped_ahead, threads_for
from dimpipe.registry import unique_names
from dimpipe.result.atomic import TABLE_FORMATS, appearing, check_free, table_format
from dimpipe.result.manifest import MANIFEST, read_manifest
from dimpipe.result.model import load_steps
from dimpipe.result.rows import DATA
from dimpipe.result.tables import BAND_BYTES, MODEL_TABLES, Table, model_table, rows_table
from dimpipe.storage.paths import as_path
from dimpipe.units import FORMULA, MB

TABLES = ("rows", *MODEL_TABLES)
_NUMBER = r"^[-+]?[0-9]+\.?[0-9]*$"
# A band of numbers, and its text in a buffer that doubles as it grows.
_TEXT_BAND_BYTES, _SPELLING_BYTES = 3 * MB, 32 * MB


def export(
    result: str | os.PathLike[str],
    file: str | os.PathLike[str],
    what: str = "rows",
    *,
    step: str | None = None,
    vector: str | None = None,
    overwrite: bool = False,
) -> tuple[int, int]:
    """Write a table in the format that the file's name shows, and return its shape.

    With `vector`, a Parquet file holds the values as one list column of that name.
    """
    folder, path = as_path(result), Path(file)
    if what not in TABLES:
        raise JobError(f'There is no table "{what}" to export. {suggestion(what, TABLES)}')
    if what == "rows" and step is not None:
        raise JobError("Only the last step's rows are kept. Leave out --step, or add --what.")
    if (kind := table_format(path.name)) is None:
        raise JobError(f"{path}: end the name with one of {', '.join(TABLE_FORMATS)}.")
    if vector is not None and kind != ".parquet":
        raise JobError(f"{path}: only Parquet has list columns. Rename it, or leave out --vector.")
    entries = read_manifest(folder)["entries"]
    check_free(path, [folder / entry for entry in (*entries, MANIFEST)], overwrite=overwrite)
    if what == "rows" and DATA not in entries:
        raise JobError(f"{folder} holds a model and no rows. Choose another --what, or apply it.")
    table = (
        rows_table(folder / DATA) if what == "rows" else model_table(load_steps(folder), what, step)
    )
    with appearing(path) as draft:
        if kind == ".npy":
            _write_npy(table, draft)
        elif kind == ".parquet":
            _write_parquet(_arrow_bands(table, vector, spreadsheet=False), draft)
        else:
            _write_text(_arrow_bands(table, vector, spreadsheet=True), draft, kind)
    return table.length, len(table.names)


def _write_npy(table: Table, path: Path) -> None:
    with path.open("wb") as file:
        for _, columns in table.bands():
            values = np.ascontiguousarray(np.asarray(columns).T)
            if values.dtype.kind not in "biuf":
                raise JobError(f"{path.name}: this table holds text. Export it as CSV or Parquet.")
            if not file.tell():
                header = np.lib.format.header_data_from_array_1_0(values)
                shape = (table.length, len(table.names))
                np.lib.format.write_array_header_1_0(file, header | {"shape": shape})
            file.write(values.data)


def _arrow_bands(table: Table, vector: str | None, *, spreadsheet: bool) -> Iterator[Any]:
    names = unique_names([*table.labels, *(table.names if vector is None else [vector])])
    if spreadsheet:
        names = _inert(pa.array(names)).to_pylist()
    for labels, columns in table.bands(_TEXT_BAND_BYTES if spreadsheet else BAND_BYTES):
        arrays = [_array(values) for values in labels.values()]
        if vector is None:
            arrays += map(_array, columns)
        else:
            flat = pa.array(np.asarray(columns).T.reshape(-1))
            arrays.append(pa.FixedSizeListArray.from_arrays(flat, len(table.names)))
        yield pa.table([_inert(one) for one in arrays] if spreadsheet else arrays, names)


def _array(values: Array) -> Any:
    return pa.array(values, pa.string() if values.dtype.kind == "O" else None, from_pandas=True)


def _inert(column: Any) -> Any:
    """An apostrophe makes a spreadsheet show as text what it would otherwise run as a formula."""
    if not pa.types.is_string(column.type):
        return column
    formulas = pc.and_not(*(pc.match_substring_regex(column, one) for one in (FORMULA, _NUMBER)))
    return pc.if_else(formulas, pc.binary_join_element_wise("'", column, ""), column)


def _write_parquet(bands: Iterator[Any], path: Path) -> None:
    first = next(bands)
    texts = [field.name for field in first.schema if pa.types.is_string(field.type)]
    options = {"use_dictionary": texts, "write_page_checksum": True}
    with pa.parquet.ParquetWriter(path, first.schema, **options) as writer:
        for band in chain([first], bands):
            writer.write_table(band)


def _write_text(bands: Iterator[Any], path: Path, kind: str) -> None:
    def spelled(numbered: tuple[int, Any]) -> Any:
        number, band = numbered
        separator = "\t" if ".tsv" in kind else ","
        style = pa.csv.WriteOptions(include_header=not number, delimiter=separator)
        pa.csv.write_csv(band, text := pa.BufferOutputStream(), style)
        # A gzip file may be several, end to end. Digits gain little from a slower level.
        return gzip.compress(text.getvalue(), 1, mtime=0) if ".gz" in kind else text.getvalue()

    with path.open("wb") as file:
        file.writelines(mapped_ahead(spelled, enumerate(bands), threads_for(_SPELLING_BYTES)))
