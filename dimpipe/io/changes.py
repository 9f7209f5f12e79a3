"""Notices that an input has changed, between two runs or during one, without reading its values."""

import glob
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, takewhile
from pathlib import Path

from fsspec.utils import glob_translate

from dimpipe.errors import DataError, JobError
from dimpipe.io.files import extension, is_marker, real_paths, walk
from dimpipe.io.folders import entries_in
from dimpipe.io.formats import companions, find_format, is_store, named_format
from dimpipe.params import EXAMPLE
from dimpipe.storage.paths import AnyPath, is_http, is_remote, reaching
from dimpipe.storage.remote import Status, map_requests

_WORTH_LISTING = 8
_INSIDE_A_STORE = re.compile(r"(?<=\.zarr)/.*")

Versions = dict[str, str | None]
"""For each file or store, text that changes when it does; or None if there is no such text."""


class InputChangedError(DataError):
    """An input changed while it was being read."""


class Snapshot:
    """The version of each file and store of an input, taken before any is read."""

    def __init__(self, paths: Sequence[AnyPath], patterns: Iterable[str] = ()) -> None:
        self._urls = [path for path in paths if is_remote(path)]
        self._urls += [
            file for url in self._urls if extension(url) == ".bed" for file in companions(url)
        ]
        self._remote = _remote_versions(self._urls)
        self._local: dict[Path, str] = {}
        """Only what is read: a log that grows beside the data spoils no run."""
        roots = [_fixed_part(pattern) for pattern in patterns if glob.has_magic(pattern)]
        digest = hashlib.sha256(repr(self._remote).encode())
        for path in (path for path in paths if not is_remote(path)):
            # The names that a pattern matches may be labels. Those above them are the job's.
            root = next(filter(path.is_relative_to, roots), path)
            for part, is_read in _parts(path):
                version = _local_version(part)
                name = part.relative_to(root) if part.is_relative_to(root) else ""
                digest.update(os.fsencode(f"{name}\0{version}\0"))
                if is_read:
                    self._local[part] = version
                    for other in companions(part):
                        self._local[other] = _local_version(other)
                        digest.update(self._local[other].encode())
        self.fingerprint = digest.hexdigest()
        self.unknown = next((url for url, version in self._remote.items() if not version), None)
        """An address that does not show whether it has changed, if there is one."""

    def check(self) -> None:
        """Refuse if something has been altered or removed since. A new file has not been read."""
        now = _remote_versions(self._urls)
        changed = [url for url, then in self._remote.items() if now.get(url) != then]
        changed += [str(path) for path, then in self._local.items() if _local_version(path) != then]
        if changed:
            raise InputChangedError(
                f"{changed[0]} changed while it was being read, so the result could mix old and "
                "new values, and was not kept. Run again once nothing is writing to it."
            )


def data_files(patterns: Iterable[str]) -> Iterator[str]:
    """The real path of each file or store that the patterns stand for, in folders too."""
    for name in sorted(real_paths(patterns)):
        if "://" in name or name.startswith(EXAMPLE):
            yield name.rstrip("/")
        else:
            yield from (os.path.realpath(part) for part, is_read in _parts(Path(name)) if is_read)


def check_unmatched(patterns: Iterable[str], output: AnyPath, entries: Iterable[str] = ()) -> None:
    """Refuse an output that an input's pattern would match, or one of whose `entries` it would."""
    for pattern in filter(glob.has_magic, patterns):
        if ("://" in pattern) != is_remote(output):
            continue
        place, spelled = str(output), pattern.rstrip("/")
        if not is_remote(output):
            root = _fixed_part(pattern)
            if not output.resolve().is_relative_to(root.resolve()):
                continue
            place = output.resolve().relative_to(root.resolve()).as_posix()
            spelled = Path(pattern).relative_to(root).as_posix()
        for name in (place, *(f"{place}/{entry}".removeprefix("./") for entry in entries)):
            if re.match(glob_translate(spelled), name):
                raise JobError(
                    f"The output {output} overlaps the input {pattern}, which would match {name} "
                    "once that is written. Choose an output elsewhere, or narrow the pattern."
                )


def _fixed_part(pattern: str) -> Path:
    """The folders of a pattern above its first wildcard. One that exists may have "[" in it."""
    places = reversed([Path(pattern), *Path(pattern).parents])
    return [*takewhile(lambda place: not glob.has_magic(place.name) or place.exists(), places)][-1]


def _parts(path: Path) -> Iterator[tuple[Path, bool]]:
    """A file or a store, or else those in a folder; and whether each may be read as data."""
    if not path.is_dir() or find_format(path):
        yield path, True
        return
    for entry, format in sorted(entries_in(path), key=lambda found: found[0]):
        yield entry, format is not None


def _local_version(path: Path) -> str:
    """A hash of the names, sizes and times of a file, or of all those in a store."""
    digest, start = hashlib.sha256(), len(str(path))
    with suppress(FileNotFoundError):
        for file in _files(path):
            status = os.stat(file)
            digest.update(os.fsencode(f"{file[start:]}\0{status.st_size}\0{status.st_mtime_ns}\0"))
    return digest.hexdigest()


def _files(path: Path) -> Iterator[str]:
    if not path.is_dir():
        yield str(path)
        return
    for folder, _, files in walk(path):
        yield from (os.path.join(folder, name) for name in sorted(files) if name != ".DS_Store")


def _remote_versions(urls: list[AnyPath]) -> Versions:
    siblings: dict[AnyPath, list[AnyPath]] = {}
    for url in urls:
        siblings.setdefault(url.parent, []).append(url)
    listed = dict(chain(*map_requests(_listed_versions, siblings.values())))
    others = map_requests(_versions_under, (url for url in urls if url.path not in listed))
    versions = {str(url): listed[url.path] for url in urls if url.path in listed}
    return versions | {url: text for some in others for url, text in some.items()}


def _listed_versions(siblings: list[AnyPath]) -> list[tuple[str, str | None]]:
    """The versions of the files in one folder, if a listing saves requests and is allowed."""
    if len(siblings) >= _WORTH_LISTING and not is_http(folder := siblings[0].parent):
        with reaching(folder), suppress(PermissionError, FileNotFoundError):
            files = (one for one in folder.fs.ls(folder.path, detail=True) if one["type"] == "file")
            return [(file["name"], Status.of(file).version) for file in files]
    return []


def _versions_under(url: AnyPath) -> Versions:
    with reaching(url):
        if is_http(url):
            # A web server tells of one file at a time, so only a lone file's version is known.
            is_file = not is_store(url) and named_format(extension(url))
            return {str(url): Status.of(url.fs.info(url.path)).version if is_file else None}
        if url.is_file():  # there may be no right to list
            return {str(url): Status.of(url.fs.info(url.path)).version}
        objects, whole = url.fs.find(url.path, detail=True), is_store(url)
    parts: dict[str, list[tuple[str, str | None]]] = {}
    for name, details in sorted(objects.items()):
        part = url.path if whole else _INSIDE_A_STORE.sub("", name)
        if not is_marker(part.rpartition("/")[2]) or whole:
            parts.setdefault(part, []).append((name, Status.of(details).version))
    return {url.fs.unstrip_protocol(part): _combined(files) for part, files in parts.items()}


def _combined(files: list[tuple[str, str | None]]) -> str | None:
    known = all(version for _, version in files)
    return hashlib.sha256(repr(files).encode()).hexdigest() if known else None
