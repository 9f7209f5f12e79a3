"""The files and the partition values of a Delta table's latest version, by deltalake."""

from collections import ChainMap
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from dimpipe.errors import DataError, JobError, listing, needs_extra
from dimpipe.io.files import walk
from dimpipe.io.lakes import DELTA_LOG
from dimpipe.io.remote import copied
from dimpipe.io.request import Part
from dimpipe.io.tables.arrow import unchunked
from dimpipe.storage.paths import is_remote

# These ask nothing more of a reader that takes the log from deltalake, and each file's own types.
_HARMLESS = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "typeWidening", "variantType"}
# These matter only if the table has used them.
_OPTIONAL = {"deletionVectors", "columnMapping"}


def delta_parts(root: Path) -> dict[Path, Part]:
    try:
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    except ImportError:
        raise JobError(needs_extra(f"{root}, a Delta table,", "delta")) from None
    try:
        table = DeltaTable(_with_local_log(root))
        actions, schema = pa.table(table.get_add_actions()), pa.schema(table.schema().to_arrow())
    except (DeltaError, OSError) as error:
        cause = " ".join(str(error).split())[:300]
        raise DataError(
            f"{root}: deltalake cannot read its log ({cause}). Upgrade deltalake, or export the "
            "table to Parquet."
        ) from None
    _check_features(root, table, actions)
    # A file that was written before a column was added has no value in it.
    absent = {field.name: pa.nulls(1, field.type) for field in schema}
    keys = table.metadata().partition_columns
    values = unchunked(actions["partition"]) if keys and len(actions) else None
    parts = {}
    for at, name in enumerate(actions["path"].to_pylist()):
        stated = {key: values.field(key).slice(at, 1) for key in keys} if values else {}
        parts[_inside(root, unquote(name))] = Part(ChainMap(stated, absent))
    return parts


def _with_local_log(root: Path) -> Path:
    """deltalake finds credentials in a way of its own, so it is given a copy of the log."""
    if not is_remote(root):
        return root
    log = [folder / name for folder, _, names in walk(root / DELTA_LOG) for name in names]
    return copied(log)[log[0]].parents[len(log[0].relative_to(root).parts) - 1]


def _check_features(root: Path, table: Any, actions: Any) -> None:
    listed = set(table.protocol().reader_features or ())
    unapplied = listed - _HARMLESS - _OPTIONAL
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        unapplied.add("columnMapping")
    if "deletionVectors" in listed and actions["deletion_vector"].null_count < len(actions):
        unapplied.add("deletionVectors")
    if unapplied:
        purge = "Run REORG TABLE ... APPLY (PURGE) on it, or export"
        remedy = purge if unapplied == {"deletionVectors"} else "Export"
        raise DataError(
            f"{root} is a Delta table that uses {listing(sorted(unapplied))}, which dimpipe does "
            f"not apply. {remedy} it to Parquet, in another folder."
        )


def _inside(root: Path, name: str) -> Path:
    if name.startswith(("/", "file:")) or "://" in name or ".." in name.split("/"):
        raise DataError(
            f"{root} is a Delta table with files outside its folder, as a shallow clone has. Make "
            "a deep clone, or export it to Parquet."
        )
    return root / name
