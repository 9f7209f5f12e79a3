"""Writes a table as one Parquet file, or as a folder of shards, with a row group for each band."""

import math
import uuid
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from dimpipe.engine.executor import capacity
from dimpipe.engine.passes import map_tasks
from dimpipe.engine.session import using
from dimpipe.errors import DataError
from dimpipe.io.request import check_memory, spare_memory
from dimpipe.io.tables.bands import arrow_bands
from dimpipe.io.tables.export import table_of
from dimpipe.io.writers import SHARDS_MARKER, Export
from dimpipe.io.writing import BAND_BYTES, BandedTable
from dimpipe.storage.paths import (
    UPLOAD_PART,
    AnyPath,
    is_remote,
    make_folder,
    names_in,
    reaching,
    uploading,
)
from dimpipe.units import MB

SHARD_BYTES = 256 * MB
# Measured: PyArrow holds this much for a column, and for each of its row groups until the end.
_COLUMN_BYTES, _COLUMN_CHUNK_BYTES = 3000, 1200
# A band is read, turned into columns, and encoded.
_BAND_COPIES = 3
# A chunk that is being decoded, and Arrow's buffers.
_READING_BYTES = 32 * MB
# A part of an upload is buffered, and copied to be sent.
_UPLOAD_COPIES = 3


@dataclass(frozen=True)
class _Files:
    """How a table is cut into files of `length` rows, and those into row groups."""

    table: BandedTable
    vector: str | None
    length: int
    band_bytes: int = BAND_BYTES

    @property
    def width(self) -> int:
        return len(self.table.labels) + (len(self.table.names) if self.vector is None else 1)

    @property
    def height(self) -> int:
        """The rows in a group. A wide table needs tall ones, or their descriptions fill memory."""
        per_group, per_row = self.width * _COLUMN_CHUNK_BYTES, _BAND_COPIES * self.table.row_bytes
        cheapest = math.isqrt(self.length * per_group // per_row)
        height = max(self.table.height(self.band_bytes), cheapest)
        return min(_in_chunks(height, self.table), self.length)

    @property
    def memory(self) -> int:
        """For writing one file."""
        groups = math.ceil(self.length / self.height)
        footer = self.width * (_COLUMN_BYTES + groups * _COLUMN_CHUNK_BYTES)
        return footer + _BAND_COPIES * self.height * self.table.row_bytes + _READING_BYTES

    def fitted(self, name: str) -> "_Files":
        """The same files, with smaller bands if the budget needs that."""
        smaller = replace(self, table=replace(self.table, chunk=1), band_bytes=BAND_BYTES // 8)
        files = self if self.memory <= spare_memory() else smaller
        remedy = "" if self.vector else "write the values as one list column, with --vector NAME"
        check_memory(f"{name}: writing {self.width:,} Parquet columns", files.memory, remedy)
        return files

    def write(self, start: int, path: AnyPath) -> None:
        rows = range(start, min(start + self.length, self.table.length))
        bands = arrow_bands(self.table, self.height, self.vector, rows)
        band = next(bands)
        texts = [field.name for field in band.schema if not pa.types.is_floating(field.type)]
        options = {"use_dictionary": texts, "write_page_checksum": True}
        if self.vector is not None:  # no query uses a list's extremes, and they are slow to find
            options["write_statistics"] = band.column_names[:-1]
        with ExitStack() as stack:
            sink = path
            if is_remote(path):
                stack.enter_context(reaching(path))
                sink = stack.enter_context(uploading(path))
            writer = stack.enter_context(pq.ParquetWriter(sink, band.schema, **options))
            while band is not None:
                writer.write_table(band)
                del band  # so that two are never held at once
                band = next(bands, None)


def write_parquet(export: Export, path: Path) -> tuple[int, int]:
    table = table_of(export)
    _Files(table, export.options.vector, table.length).fitted(path.name).write(0, path)
    return table.shape


def write_shards(export: Export, folder: Path) -> tuple[int, int]:
    """Each worker writes whole files. Their names sort in the order of the rows."""
    table = table_of(export)
    files = _shards(table, export.options.vector).fitted(folder.name)
    starts = range(0, table.length, files.length)
    digits = max(len(str(len(starts))), 5)
    ending = f"-{uuid.uuid4().hex[:8]}.parquet" if is_remote(folder) else ".parquet"
    paths = [folder.absolute() / f"part-{at:0{digits}}{ending}" for at in range(len(starts))]
    make_folder(folder)
    upload = _UPLOAD_COPIES * min(UPLOAD_PART, files.length * table.row_bytes)
    each = files.memory + (upload if is_remote(folder) else 0)
    check_memory(f"{folder.name}: uploading a shard", each)
    threads = min(capacity().threads, spare_memory() // each)
    with using(journal=None):  # a resumed run has a new folder to fill
        shards = list(zip(starts, paths, strict=True))
        map_tasks(_write_shard, files, shards, label="writing shards", threads=threads)
    if not names_in(folder).issuperset(path.name for path in paths):
        raise DataError(f"{folder.name}: a worker's shards are missing. Write to a shared disk.")
    (folder / SHARDS_MARKER).write_text("".join(f"{path.name}\n" for path in paths))
    return table.shape


def _shards(table: BandedTable, vector: str | None) -> _Files:
    """Shards of one length, as many for each thread."""
    available = capacity()
    threads, longest = available.workers * available.threads, max(SHARD_BYTES // table.row_bytes, 1)
    count = threads * math.ceil(table.length / (threads * longest))
    length = max(math.ceil(table.length / max(count, 1)), table.height())
    return _Files(table, vector, min(_in_chunks(length, table), table.length))


def _in_chunks(rows: int, table: BandedTable) -> int:
    """About as many rows, in whole chunks if it can be, so that no chunk is read twice."""
    return rows if 2 * rows < table.chunk else math.ceil(rows / table.chunk) * table.chunk


def check_file(name: str, table: BandedTable, vector: str | None) -> None:
    _Files(table, vector, table.length).fitted(name)


def check_shards(name: str, table: BandedTable, vector: str | None) -> None:
    _shards(table, vector).fitted(name)


def _write_shard(files: _Files, shard: tuple[int, Path]) -> None:
    files.write(*shard)
