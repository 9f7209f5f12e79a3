"""Writes a table as CSV or TSV, formatting and compressing its bands on several threads."""

import gzip
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dimpipe.io.prefetch import prefetch_map, threads_for
from dimpipe.io.tables.arrow import arrow_bands
from dimpipe.io.writing import BandedTable
from dimpipe.units import FORMULA, MB

_NUMBER = r"^[-+]?[0-9]+\.?[0-9]*$"
_BAND_BYTES = 3 * MB
# Formatting a band takes its numbers, and their text in a buffer that doubles as it grows.
_FORMATTING_BYTES = 32 * MB


def write_csv(table: BandedTable, path: Path, separator: str, *, compress: bool) -> None:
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

    bands = enumerate(arrow_bands(table, _BAND_BYTES))
    with path.open("wb") as file:
        file.writelines(prefetch_map(formatted, bands, threads_for(_FORMATTING_BYTES)))


def _escape_formulas(column: Any) -> Any:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    if not pa.types.is_string(column.type):
        return column
    formulas = pc.and_not(
        pc.match_substring_regex(column, FORMULA), pc.match_substring_regex(column, _NUMBER)
    )
    return pc.if_else(formulas, pc.binary_join_element_wise("'", column, ""), column)
