"""An input at a URL, as a path that readers can use. The store is asked each thing only once."""

import errno
import posixpath
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, Self

from dimpipe.storage.paths import filesystem, is_http, reaching
from dimpipe.storage.ranges import RangeFile, read_range

REQUESTS_AT_ONCE = 16
"""How many files are asked about, or opened, at once."""

# Whichever of these a store gives changes when an object does. Its size alone need not.
_VERSION_FIELDS = (
    *("ETag", "etag", "generation"),
    *("LastModified", "Last-Modified", "last_modified", "mtime", "modify"),
)


@dataclass(frozen=True)
class Status:
    """What a store says of a file or a folder."""

    is_folder: bool
    st_size: int = 0
    version: str | None = None
    """Text that changes when the file does, if the store gives any."""

    @classmethod
    def of(cls, details: dict[str, Any]) -> Self:
        # A web server calls everything a file, but leads on to a folder's name with a slash.
        if details["type"] == "directory" or details.get("url", "").endswith("/"):
            return cls(True)
        stated = [str(details[name]) for name in _VERSION_FIELDS if details.get(name)]
        version = " ".join([str(details.get("size")), *stated]) if stated else None
        return cls(False, details.get("size") or 0, version)


@dataclass
class _Known:
    """What is known of the paths that come from one pattern, by their URLs."""

    root: str
    statuses: dict[str, Status | None] = field(default_factory=dict)
    members: dict[str, set[str]] = field(default_factory=dict)
    """The names in each folder that has been listed."""

    @cached_property
    def fs(self) -> Any:
        return filesystem(self.root)


class RemotePath:
    """Has the methods of `Path` that readers use. A worker is sent its URL and status, no more."""

    def __init__(self, url: str, known: _Known | None = None) -> None:
        self.url, self._known = url, known or _Known(url)
        self.protocol, _, self._inside = url.partition("://")

    def __reduce__(self) -> tuple[Any, ...]:
        status = self._known.statuses.get(self.url)
        return type(self), (self.url, _Known(self.url, {self.url: status} if status else {}))

    def __str__(self) -> str:
        return self.url

    def __repr__(self) -> str:
        return f"RemotePath({self.url!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and self.url == other.url

    def __lt__(self, other: Self) -> bool:
        return self.url < other.url

    def __hash__(self) -> int:
        return hash(self.url)

    def __truediv__(self, name: object) -> Self:
        return type(self)(f"{self.url}/{name}", self._known)

    def __getattr__(self, name: str) -> Any:
        if name not in ("name", "stem", "suffix", "suffixes", "parts"):
            raise AttributeError(name)
        return getattr(PurePosixPath(self._inside), name)

    @property
    def fs(self) -> Any:
        return self._known.fs

    @property
    def path(self) -> str:
        """Its name within `fs`."""
        return str(self.fs._strip_protocol(self.url))

    @property
    def parent(self) -> Self:
        above = posixpath.dirname(self._inside)
        return type(self)(f"{self.protocol}://{above}", self._known) if above else self

    @property
    def parents(self) -> list[Self]:
        return [] if self.parent is self else [self.parent, *self.parent.parents]

    def with_suffix(self, suffix: str) -> Self:
        return self.parent / (self.stem + suffix)

    def absolute(self) -> Self:
        return self

    resolve = absolute

    def is_relative_to(self, folder: object) -> bool:
        return f"{self.url}/".startswith(f"{folder}/")

    def relative_to(self, folder: object) -> PurePosixPath:
        return PurePosixPath(self.url.removeprefix(f"{folder}/"))

    def status(self) -> Status | None:
        """None if nothing is there."""
        known = self._known
        if self.url not in known.statuses:
            known.statuses[self.url] = None if self._is_ruled_out() else self._asked()
        return known.statuses[self.url]

    def _is_ruled_out(self) -> bool:
        if (names := self._known.members.get(self.parent.url)) is not None:
            return self.name not in names
        above = self._known.statuses.get(self.parent.url)
        return above is not None and not above.is_folder and not is_http(self)

    def _asked(self) -> Status | None:
        with reaching(self), suppress(FileNotFoundError):
            return Status.of(self.fs.info(self.path))
        return None

    def stat(self) -> Status:
        if (status := self.status()) is None:
            raise FileNotFoundError(errno.ENOENT, "nothing is there. Check the URL", self.url)
        return status

    def exists(self) -> bool:
        return self.status() is not None

    def is_file(self) -> bool:
        return self.exists() and not self.stat().is_folder

    def is_dir(self) -> bool:
        return self.exists() and self.stat().is_folder

    def open(self, mode: str = "rb", buffering: int = -1) -> RangeFile:
        assert mode == "rb", "an input is only read"
        return RangeFile(self)

    def read_bytes(self) -> bytes:
        return read_range(self, 0, self.stat().st_size)

    def matches(self) -> list[Self]:
        """The paths that this one matches as a pattern."""
        return self._noted(self.fs.glob(self.path, detail=True))

    def iterdir(self) -> Iterator[Self]:
        """The first call lists everything below, since that takes no more requests."""
        members = self._known.members
        if self.url not in members:
            with reaching(self):
                files = self._noted(self.fs.find(self.path, detail=True))
            found: dict[str, set[str]] = {self.url: set()}
            for path in (file for file in files if file.is_relative_to(self)):
                while path != self:
                    found.setdefault(path.parent.url, set()).add(path.name)
                    path = path.parent
            self._known.statuses.update(dict.fromkeys(found, Status(True)))
            members.update(found)
        return (self / name for name in sorted(members[self.url]))

    def glob(self, pattern: str) -> Iterator[Self]:
        return (path for path in self.iterdir() if fnmatchcase(path.name, pattern))

    def _noted(self, listing: dict[str, dict[str, Any]]) -> list[Self]:
        """The paths in a listing. Some tools mark a folder by an object, which is left out."""
        prefix, paths = self.url.removesuffix(self.path.lstrip("/")), []
        for name, details in listing.items():
            if name.endswith("/") and details["type"] != "directory":
                continue
            paths.append(type(self)(prefix + name.strip("/"), self._known))
            if details.get("size") is not None and not is_http(self):  # a page gives only names
                self._known.statuses[paths[-1].url] = Status.of(details)
        return paths


def map_requests(ask: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """`map` on threads, for a function that waits on a store."""
    with ThreadPoolExecutor(REQUESTS_AT_ONCE, thread_name_prefix="dimpipe") as pool:
        return list(pool.map(ask, items))
