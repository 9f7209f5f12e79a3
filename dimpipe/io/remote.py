"""Inputs at URLs. Zarr is read where it lies; any other format is first copied to scratch."""

import atexit
import glob
from collections.abc import Iterator
from pathlib import Path

from dimpipe.engine.session import current
from dimpipe.errors import DataError
from dimpipe.storage.paths import AnyPath, as_path, reaching, remove
from dimpipe.storage.scratch import scratch_folder

# Whichever of these a store gives changes when an object does.
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "LastModified", "last_modified", "mtime")


def expand_url(pattern: str) -> list[AnyPath]:
    url = as_path(pattern)
    with reaching(pattern):
        if not glob.has_magic(pattern):
            found = [url] if url.exists() else []
        else:
            found = [as_path(url.fs.unstrip_protocol(match)) for match in url.fs.glob(url.path)]
    if not found:
        raise DataError(f"Nothing is at {pattern}. Check the URL, and that you have access to it.")
    return found


def versions(url: AnyPath) -> Iterator[str]:
    """A line for each object under a URL."""
    with reaching(url):
        objects = url.fs.find(url.path, detail=True)
    for name, details in sorted(objects.items()):
        yield "\0".join([name, *(str(details.get(field)) for field in _VERSION_FIELDS)])


def local_copy(url: AnyPath) -> Path:
    folder = scratch_folder(current().scratch)
    atexit.register(remove, folder)
    current().progress.say(f"copying {url} to scratch")
    with reaching(url):
        url.fs.get(url.path, str(folder / url.name), recursive=url.is_dir())
    return Path(folder / url.name)
