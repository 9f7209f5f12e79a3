"""Finds the files of an input, locally or at URLs, and opens them."""

import glob
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from dimpipe.errors import DataError, suggestion
from dimpipe.io.lakes import DELTA_LOG, delta_roots
from dimpipe.io.options import Input
from dimpipe.io.signatures import misnamed
from dimpipe.params import EXAMPLE
from dimpipe.storage.paths import (
    AnyPath,
    check_access,
    is_http,
    is_remote,
    reaching,
    unchecked_path,
    zarr_metadata,
)
from dimpipe.storage.remote import RemotePath

# The module whose `open` reads each, and what it raises besides EOFError and OSError.
_DECOMPRESSORS = {
    ".gz": ("isal.igzip", "isal.isal_zlib:error"),
    ".bz2": ("bz2", "builtins:OSError"),
    ".xz": ("lzma", "lzma:LZMAError"),
}
_MARKER = re.compile(r"_[^.=]*|Thumbs\.db|desktop\.ini")
TOOL_FOLDERS = {
    *("_temporary", "_spark_metadata", DELTA_LOG, "_change_data", "_symlink_format_manifest"),
    *("__MACOSX", "__pycache__"),
}
"""Folders that tools keep for themselves, though they may hold what looks like data."""


def input_paths(options: Input) -> list[AnyPath]:
    """Every file or folder that an input is read from, its labels included."""
    paths = expand_all([*options.paths, *(file.path for file in options.label_files)])
    # Rows can be deleted from a Delta table with no change to its data files.
    return [*paths, *dict.fromkeys(root / DELTA_LOG for root in delta_roots(paths).values())]


def expand_all(patterns: Iterable[str]) -> list[AnyPath]:
    """The paths of several patterns. A built-in example has none."""
    return [path for one in patterns if not one.startswith(EXAMPLE) for path in expand(one)]


def real_paths(patterns: Iterable[str]) -> set[str]:
    """What the patterns stand for, with links resolved, to tell whether inputs share a file."""
    found = ([one] if one.startswith(EXAMPLE) else expand(one) for one in patterns)
    names = (str(path) for paths in found for path in paths)
    return {name if "://" in name else os.path.realpath(name) for name in names}


def expand(pattern: str) -> list[AnyPath]:
    """The paths that a name, a glob or a URL stands for. It is an error if there are none."""
    if "://" in pattern:
        return natural_order(_expand_url(pattern))
    path = Path(pattern)
    if path.exists():
        return [path]
    if glob.has_magic(pattern):
        # Only the part below the deepest existing folder is a pattern: that may have "[" in it.
        base = next(folder for folder in path.parents if folder.exists())
        matches = glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)
        found = {match: base / match for match in matches}
        paths = [one for match, one in found.items() if _is_wanted(match, one.is_dir, pattern)]
        if not paths:
            raise DataError(f"No file matches {pattern}. Check the pattern.")
        return natural_order(paths)
    siblings = [entry.name for entry in path.parent.glob("*")]
    hint = suggestion(path.name, siblings) if siblings else "Check the path."
    raise DataError(f"{path} does not exist. {hint}")


def _expand_url(pattern: str) -> list[AnyPath]:
    if not is_remote(path := unchecked_path(pattern)):
        return expand(str(path))
    url = RemotePath(str(path).rstrip("/"))
    with reaching(pattern):
        if not glob.has_magic(pattern):
            found = [url] if url.exists() or (is_http(url) and zarr_metadata(url)) else []
            if not found:
                check_access(url)
        else:
            found = [one for one in url.matches() if _is_wanted(one.path, one.is_dir, url.path)]
    if not found:
        raise DataError(f"Nothing is at {pattern}. Check the URL, and that you have access to it.")
    return found


def natural_order(paths: Iterable[Path]) -> list[Path]:
    """The paths sorted with their numbers by value, so that part2 comes before part10."""

    def key(path: Path) -> tuple[list[Any], str]:
        parts = re.split("([0-9]+)", str(path).casefold())
        return [int(part) if at % 2 else part for at, part in enumerate(parts)], str(path)

    return sorted(paths, key=key)


def walk(folder: AnyPath) -> Iterator[tuple[Any, list[str], list[str]]]:
    """`os.walk` through links, except those that lead back to a folder on the way to them."""
    if is_remote(folder):
        yield from _walk_url(folder)
        return
    for parent, folders, files in os.walk(folder, onerror=_fail, followlinks=True):
        folders[:] = sorted(name for name in folders if not _loops(os.path.join(parent, name)))
        yield parent, folders, files


def _walk_url(folder: RemotePath) -> Iterator[tuple[RemotePath, list[str], list[str]]]:
    folders = [path.name for path in folder.iterdir() if path.is_dir()]
    yield folder, folders, [path.name for path in folder.iterdir() if path.is_file()]
    for name in folders:
        yield from _walk_url(folder / name)


def _fail(error: OSError) -> None:
    if not is_marker(name := os.path.basename(error.filename)) and name != "lost+found":
        raise error  # a folder that cannot be listed may hold data


def _loops(folder: str) -> bool:
    return os.path.islink(folder) and any(map(Path(folder).samefile, Path(folder).parents))


def is_marker(name: str) -> bool:
    """Whether a file or folder is hidden, or is a marker such as Spark's `_SUCCESS`."""
    return name.startswith((".", "~$")) or bool(_MARKER.fullmatch(name))


def _is_wanted(match: str, is_folder: Callable[[], bool], pattern: str) -> bool:
    """Whether a match is no marker, and lies in no tool's folder that the pattern does not name."""
    *folders, name = match.rstrip("/").split("/")
    unnamed = {*folders, name} - {*pattern.split("/")}
    if any(part in TOOL_FOLDERS or part.startswith(".") for part in unnamed):
        return False
    return not is_marker(name) or is_folder()


def extension(path: Path) -> str:
    """The suffix in lower case, ignoring any compression: `.csv` for `A.CSV.gz`."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in _DECOMPRESSORS else suffix


@contextmanager
def open_stream(path: Path) -> Iterator[tuple[Any, Any]]:
    """The file's contents, decompressed; and the file itself, whose position shows progress."""
    with path.open("rb") as file:
        if path.suffix.lower() not in _DECOMPRESSORS:
            yield file, file
            return
        module, damage = map(resolve_name, _DECOMPRESSORS[path.suffix.lower()])
        with reading(path, f"{path.suffix} file", EOFError, OSError, damage):
            yield module.open(_ShortReads(file)), file


class _ShortReads(io.RawIOBase):
    """Keeps a decompressor from reading far ahead: a plan estimates rows by file position."""

    def __init__(self, file: Any) -> None:
        self.file = file

    def readinto(self, buffer: Any) -> int:
        return self.file.readinto(memoryview(buffer)[: 2**15])


@contextmanager
def reading(path: Path, kind: str, *errors: type[Exception]) -> Iterator[None]:
    """Report a library's `errors` as damage to the file. Those of the operating system pass."""
    try:
        yield
    except errors as error:
        if getattr(error, "errno", None):
            raise
        raise not_whole(path, kind, str(error)) from None


def not_whole(path: Path, kind: str, cause: str) -> DataError:
    damage = f"{path} is not a whole {kind} ({cause}). Copy it again, or correct its name."
    return DataError(misnamed(path) or damage)


class NoRowsError(DataError):
    """A file has no rows. Among several files, it is skipped."""


def no_rows(name: str) -> NoRowsError:
    return NoRowsError(f"{name} is empty: it has no rows. Check that it was written in full.")
