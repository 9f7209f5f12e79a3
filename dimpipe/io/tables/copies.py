"""Tables that another library parses. Each is copied to Parquet, and read as any other is."""

import atexit
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from dimpipe.data.dataset import Dataset
from dimpipe.engine.session import current
from dimpipe.io.parquet.reader import read_parquet
from dimpipe.io.request import Request
from dimpipe.storage.paths import remove
from dimpipe.storage.scratch import scratch_folder


def asked_as_numbers(name: str, request: Request) -> bool:
    """Whether a column of coded categories is to be numbers, as `columns` or a model says."""
    options, wanted = request.options, request.wanted
    if wanted is not None and wanted.names is not None:
        return name in wanted.names
    others = (*options.categorical, *request.own_labels.values())
    if options.categorical == "auto" or name in others:
        return False
    return any(isinstance(one, str) and fnmatchcase(name, one) for one in options.columns or ())


def read_tables(path: Path, schema: Any, tables: Iterable[Any], request: Request) -> Dataset:
    """The file at `path`, from its rows as Arrow tables, each of which becomes a row group."""
    folder = scratch_folder(current().scratch)
    atexit.register(remove, folder)  # columns of `obs` may be read at any time
    with pq.ParquetWriter(copy := folder / "table.parquet", schema, compression="lz4") as writer:
        for table in tables:
            writer.write_table(table)
    return read_parquet(copy, request, str(path))
