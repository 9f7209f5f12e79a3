"""Finds the Delta, Iceberg or Hudi table that a path lies in.

Such a table keeps the files of its earlier versions, so only its log says which rows it has.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from dimpipe.errors import DataError
from dimpipe.storage.paths import AnyPath, is_http, is_remote

DELTA_LOG = "_delta_log"


def delta_roots(paths: Iterable[AnyPath]) -> dict[AnyPath, AnyPath]:
    """The folder of the Delta table, for each path that is in one. Other tables are refused."""
    known: dict[AnyPath, AnyPath | None] = {}

    def root_of(folder: AnyPath) -> AnyPath | None:
        if folder not in known:
            above = folder.parent != folder
            known[folder] = (
                folder if _is_delta(folder) else root_of(folder.parent) if above else None
            )
        return known[folder]

    resolved = cache(lambda folder: folder if is_remote(folder) else folder.resolve())
    roots = {}
    for path in filter(_may_be_in_a_table, paths):
        real = path if is_remote(path) or not path.is_symlink() else path.resolve()
        if root := root_of(resolved(real.parent if _is_parquet(real) and real.is_file() else real)):
            roots[path] = root
    return roots


def _is_parquet(path: AnyPath) -> bool:
    return ".parq" in path.name.lower() or path.suffix.lower() == ".pq"


def _may_be_in_a_table(path: AnyPath) -> bool:
    if is_remote(path):  # where each question is a request, and a web server may answer any
        return not is_http(path) and (_is_parquet(path) or not path.suffix or "=" in path.name)
    return _is_parquet(path) or not path.suffix or path.is_dir()


def _is_delta(folder: AnyPath) -> bool:
    with suppress(OSError):  # the folders above an input need not be open to us
        if (folder / DELTA_LOG).is_dir():
            return True
        if (folder / ".hoodie").is_dir():
            raise _unread(folder, "a Hudi")
        if (folder / "metadata").is_dir() and any((folder / "metadata").glob("*.metadata.json*")):
            raise _unread(folder, "an Iceberg")
    return False


def _unread(folder: AnyPath, kind: str) -> DataError:
    return DataError(
        f"{folder} is {kind} table, which dimpipe does not read: its files also hold deleted and "
        "superseded rows. Export it to Parquet or Delta, in another folder."
    )
