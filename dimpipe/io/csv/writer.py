"""Writes a table as CSV or TSV, formatting and compressing its bands on several threads."""

import gzip
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dimpipe.io.prefetch import prefetch_map, threads_for
from dimpipe.io.request import check_memory
from dimpipe.io.tables.bands import arrow_bands
from dimpipe.io.tables.export import table_of
from dimpipe.io.writers import Export, ending_of
from dimpipe.units import FORMULA, MB

_NUMBER = r"^[-+]?[0-9]+\.?[0-9]*$"
_BAND_BYTES = 3 * MB
# Formatting a band takes its numbers, and their text in a buffer that doubles as it grows.
_FORMATTING_BYTES = 32 * MB
# What Arrow holds for each column of a band, however short.
_COLUMN_BYTES = 3000


def write_csv(export: Export, path: Path) -> tuple[int, int]:
    table, ending = table_of(export), str(ending_of(path.name))
    separator, compress = "\t" if ".tsv" in ending else ",", ending.endswith(".gz")
    formatting = max(_FORMATTING_BYTES, _COLUMN_BYTES * len(table.names))
    check_memory(f"{path.name}: writing {len(table.names):,} columns", formatting, "write an .npy")

    def formatted(numbered: tuple[int, Any]) -> Any:
        number, band = numbered
        names = band.column_names
        if number == 0:
            names = _escape_formulas(pa.array(names)).to_pylist()
        band = pa.table([_escape_formulas(column) for column in band.columns], names)
        style = pyarrow.csv.WriteOptions(include_header=number == 0, delimiter=separator)
        text = pa.BufferOutputStream()
        pyarrow.csv.write_csv(band, text, style)
        # Gzip members can be concatenated. Digits gain little from a slower level.
        return gzip.compress(text.getvalue(), 1, mtime=0) if compress else text.getvalue()

    bands = enumerate(arrow_bands(table, table.height(_BAND_BYTES)))
    with path.open("wb") as file:
        file.writelines(prefetch_map(formatted, bands, threads_for(formatting)))
    return table.shape


def _escape_formulas(column: Any) -> Any:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(pa.string())
    if not pa.types.is_string(column.type):
        return column
    formulas = pc.and_not(
        pc.match_substring_regex(column, FORMULA), pc.match_substring_regex(column, _NUMBER)
    )
    return pc.if_else(formulas, pc.binary_join_element_wise("'", column, ""), column)
