"""Which files of an input are its data. Any other that might be is reported, or refused."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from dimpipe.errors import DataError, listing
from dimpipe.io.files import TOOL_FOLDERS, expand, extension, is_marker, natural_order, walk
from dimpipe.io.formats import (
    IMAGE,
    PARQUET,
    TEN_X,
    TEXT,
    ZARR,
    Format,
    companions,
    find_format,
    format_of,
    format_of_file,
    is_part,
    is_store,
    named_format,
    unknown_format,
)
from dimpipe.io.lakes import delta_roots
from dimpipe.io.remote import local_copies
from dimpipe.io.request import Part
from dimpipe.io.signatures import content_of, head
from dimpipe.io.sparse.tenx_files import matrices_in
from dimpipe.storage.paths import is_remote
from dimpipe.storage.remote import map_requests
from dimpipe.units import counted

_NOTES = ("readme", "license", "licence")
# Backups, unfinished copies, checksums, and GDAL's overviews and masks.
_LEFTOVER = re.compile(
    r".*(~|\.(bak|old|orig|te?mp|part|partial|crdownload|_copying_|inprogress|crc|md5|sha\d+|ovr|msk))",
    re.IGNORECASE,
)


@dataclass
class Found:
    """The files or stores to read, in order."""

    files: list[tuple[Path, Format]] = field(default_factory=list)
    parts: dict[Path, Part] = field(default_factory=dict)
    """What a table states of each of its Parquet files."""
    notices: list[str] = field(default_factory=list)


def find_files(patterns: list[str], labels: list[str]) -> Found:
    """`labels` are the files of labels, which may lie in the folder but are not its data."""
    matches = [expand(pattern) for pattern in patterns]
    named = list(chain(*matches))
    map_requests(_list_ahead, filter(is_remote, named))
    delta_roots(path for path in named if path.is_dir())  # refuses early
    found = Found()
    for paths in matches:
        # A partition whose rows were deleted leaves an empty folder.
        own = [path for path in paths if not _is_empty_partition(path)] or paths
        files = (_files_in(path, labels, found.notices) for path in _without_companions(own))
        # A pattern such as data/** matches a folder and also its files, which count once.
        found.files += dict(chain(*files)).items()
    if any(format is PARQUET for _, format in found.files):
        _apply_tables(found, named)
    copies = local_copies(dict(found.files))
    found.files = [(copies.get(path, path), format) for path, format in found.files]
    found.parts = {copies.get(path, path): part for path, part in found.parts.items()}
    return found


def _list_ahead(url: Path) -> None:
    """List a remote folder now, in parallel with others. The path remembers the answer."""
    if not is_store(url) and url.is_dir():
        url.iterdir()


def _without_companions(paths: list[Path]) -> list[Path]:
    """A pattern such as GSM1_* also matches the lists of names that are read with a matrix."""
    mains = (path for path in paths if extension(path) in (".mtx", ".bed"))
    used = set(chain(*map(companions, mains))) if len(paths) > 1 else set()
    return [path for path in paths if path not in used]


def _is_empty_partition(path: Path) -> bool:
    return "=" in path.name and path.is_dir() and not any(entries_in(path))


def _files_in(path: Path, labels: list[str], notices: list[str]) -> list[tuple[Path, Format]]:
    """A file or store itself, or else the data files in a folder, which must be of one format."""
    if not path.is_dir() or find_format(path):
        return [(path, format_of(path))]
    if samples := matrices_in(path):
        return [(matrix, TEN_X) for matrix in samples]
    if (path / "run.json").is_file() and any(path.glob("*.zarr")):  # a result stands for its rows
        return [(rows, ZARR) for rows in expand(str(path / "data.zarr"))]
    entries = dict(entries_in(path))
    kinds = Counter(filter(None, entries.values()))
    if len(kinds) > 1:  # a file of labels in the data's own format may be data as well
        places = {os.path.abspath(label) for label in labels}
        entries = {
            at: kind for at, kind in entries.items() if os.path.abspath(str(at)) not in places
        }
        kinds = Counter(filter(None, entries.values()))
    main = IMAGE if kinds[IMAGE] > kinds.total() / 2 else next(iter(kinds), None)
    others = natural_order(
        file for file, format in entries.items() if format is not main or not main
    )
    for file in others:
        if not entries[file] and _is_unread_part(file, main):
            raise DataError(f"{unknown_format(file)} If it is not data, move it out of {path}.")
    if main is None or (len(kinds) > 1 and main is not IMAGE):
        held = listing(sorted({extension(file) or file.name for file in entries}))
        raise DataError(
            f"{path} should hold data files of one format, but holds {held or 'nothing'}. Name a "
            f"file in it, or a pattern such as {path / '*.csv'}."
        )
    files = [file for file in natural_order(entries) if entries[file] is main]
    for file in others if main is TEXT else ():
        if not file.suffix and (line := _first_line(file)) and line == _first_line(files[0]):
            raise DataError(
                f"{file} has the header of {files[0].name}, but no extension. Give it the same "
                f"one, or move it out of {path}."
            )
    used = set(chain(*map(companions, files))) if others and main.companions else set()
    if unused := [file.relative_to(path) for file in others if file not in used]:
        notices.append(f"{path}: left out, as not data: {listing(unused)}.")
    return [(file, main) for file in files]


def entries_in(folder: Path) -> Iterator[tuple[Path, Format | None]]:
    """Every file and store under a folder, with its format, except for markers and notes."""
    for parent, folders, files in walk(folder):
        parent = parent if is_remote(folder) else Path(parent)
        for name in folders.copy():
            inner, hidden = parent / name, is_marker(name)
            format = None if hidden else find_format(inner)
            if hidden or format:
                folders.remove(name)
            if format or (hidden and name[0] == "_" and name not in TOOL_FOLDERS):
                yield inner, format
        for name in files:
            file = parent / name
            if not is_marker(name) and not _is_note(file):
                yield file, None if _LEFTOVER.fullmatch(name) else format_of_file(file)


def _first_line(file: Path) -> bytes:
    return head(file).partition(b"\n")[0]


def _is_note(file: Path) -> bool:
    return file.stem.lower() in _NOTES and named_format(file.suffix) in (None, TEXT)


def _is_unread_part(file: Path, main: Format | None) -> bool:
    """Whether a file of no known format is one of the data files, by its name or its contents."""
    if _LEFTOVER.fullmatch(file.name) or file.is_dir() or not file.stat().st_size:
        return False
    if is_part(file) or file.name.startswith("part-"):
        return True
    if (content := content_of(file)) is None:
        return False
    if main is IMAGE:
        return content.name.endswith("image")
    # Such as 2.csv.zst beside 1.csv.
    return main is not None and main in map(named_format, (content.extension, *file.suffixes))


def _apply_tables(found: Found, named: list[Path]) -> None:
    """Keep only the current files of Delta tables, and note the partition of each Parquet file."""
    from dimpipe.io.parquet.delta import delta_parts
    from dimpipe.io.parquet.partitions import hive_parts

    files = [file for file, format in found.files if format is PARQUET]
    roots = delta_roots(files)
    found.parts = hive_parts([file for file in files if file not in roots])
    folders = [path.resolve() for path in named if path.is_dir()]
    for root in dict.fromkeys(roots.values()):
        current = delta_parts(root)
        for file in current:
            if not file.exists() and any(map(file.is_relative_to, folders)):
                raise DataError(
                    f"{file} is missing, though the log of {root} lists it. Restore it."
                )
        own = {file: current.get(file.resolve()) for file in roots if roots[file] == root}
        found.parts |= {file: part for file, part in own.items() if part}
        if old := [file for file in own if not own[file]]:
            count = counted(len(old), "file")
            found.notices.append(f"{root}: {count} left out, as not in the table's latest version.")
    found.files = [one for one in found.files if one[0] in found.parts or one[1] is not PARQUET]
    if not found.files:
        raise DataError(
            f"{named[0]} holds no rows of the latest version of the Delta table {root}. Name the "
            "table, or copy an old file out of it to read that."
        )
