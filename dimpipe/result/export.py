"""Writes a result's rows, or a table of its model, as CSV, Parquet or NPY."""

import os
from pathlib import Path

from dimpipe.errors import JobError, suggestion
from dimpipe.io.writing import write_table
from dimpipe.result.atomic import TABLE_FORMATS, appearing, check_free, table_format
from dimpipe.result.manifest import MANIFEST, read_manifest
from dimpipe.result.model import load_steps
from dimpipe.result.rows import DATA
from dimpipe.result.tables import MODEL_TABLES, model_table, rows_table
from dimpipe.storage.paths import as_path

TABLES = ("rows", *MODEL_TABLES)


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
        write_table(table, draft, kind, vector)
    return table.length, len(table.names)
