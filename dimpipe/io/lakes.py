"""Finds the Delta, Iceberg or Hudi table that a path lies in.

Such a table keeps the files of its earlier versions, so only its log says which rows it has.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from dimpipe.errors import DataError, JobError
from dimpipe.storage.paths import AnyPath, is_http, is_remote
from dimpipe.storage.remote import map_requests

DELTA_LOG = "_delta_log"
_SIGNS_OF_A_TABLE = (DELTA_LOG, ".hoodie", "metadata")


def delta_roots(paths: Iterable[AnyPath]) -> dict[AnyPath, AnyPath]:
    """The folder of the Delta table, for each path that is in one. Other tables are refused."""

    @cache
    def root_of(folder: AnyPath) -> AnyPath | None:
        if _is_delta(folder):
            return folder
        return None if folder.parent == folder else root_of(folder.parent)

    resolved = cache(lambda folder: folder.resolve())
    roots = {}
    paths = list(filter(_may_be_in_a_table, paths))
    _prefetch_statuses(filter(is_remote, paths))
    for path in paths:
        real = path if is_remote(path) or not path.is_symlink() else path.resolve()
        if root := root_of(resolved(real.parent if real.is_file() else real)):
            roots[path] = root
    return roots


def _prefetch_statuses(urls: Iterable[AnyPath]) -> None:
    """Look for the signs of a table in every folder above these at once, and not in turn."""

    def ask(sign: AnyPath) -> None:
        with suppress(JobError):
            sign.status()

    folders = set()
    for url in urls:
        folder = url.parent if url.is_file() else url
        while folder not in folders:
            folders.add(folder)
            folder = folder.parent
    roots = (folder for folder in folders if "=" not in folder.name)
    map_requests(ask, (root / sign for root in roots for sign in _SIGNS_OF_A_TABLE))


def _is_parquet(path: AnyPath) -> bool:
    return ".parq" in path.name.lower() or path.suffix.lower() == ".pq"


def _may_be_in_a_table(path: AnyPath) -> bool:
    if is_remote(path):  # where each question is a request, and a web server may answer any
        return not is_http(path) and (_is_parquet(path) or not path.suffix or "=" in path.name)
    return _is_parquet(path) or not path.suffix or path.is_dir()


def _is_delta(folder: AnyPath) -> bool:
    if is_remote(folder) and "=" in folder.name:  # a partition, of which there may be thousands
        return False
    with suppress(OSError, JobError):  # the folders above an input need not be open to us
        if (folder / DELTA_LOG).is_dir():
            return True
        if (folder / ".hoodie").is_dir():
            raise _unsupported(folder, "a Hudi")
        if (folder / "metadata").is_dir() and any((folder / "metadata").glob("*.metadata.json*")):
            raise _unsupported(folder, "an Iceberg")
    return False


def _unsupported(folder: AnyPath, kind: str) -> DataError:
    return DataError(
        f"{folder} is {kind} table, which dimpipe does not read: its files also hold deleted and "
        "superseded rows. Export it to Parquet or Delta, in another folder."
    )
