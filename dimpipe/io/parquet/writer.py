"""Writes a table as one Parquet file, with a row group for each band."""

from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from dimpipe.io.tables.arrow import arrow_bands
from dimpipe.io.writing import BAND_BYTES, BandedTable


def write_parquet(table: BandedTable, path: Path, vector: str | None) -> None:
    bands = arrow_bands(table, BAND_BYTES, vector)
    first = next(bands)
    texts = [field.name for field in first.schema if pa.types.is_string(field.type)]
    options = {"use_dictionary": texts, "write_page_checksum": True}
    with pq.ParquetWriter(path, first.schema, **options) as writer:
        for band in chain([first], bands):
            writer.write_table(band)
