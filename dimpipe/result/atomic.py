"""Files and stores outside a result folder, which appear only once they are whole."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dimpipe.errors import JobError
from dimpipe.io.writers import SHARDS_MARKER
from dimpipe.result.lock import locked
from dimpipe.result.manifest import WORK, find_manifest
from dimpipe.storage.paths import AnyPath, overlap, remove
from dimpipe.storage.zarr.chunks import COMPLETE


def check_free(path: Path, inputs: list[AnyPath], *, overwrite: bool, store: bool = False) -> None:
    """Refuse a path that is part of an input, or that holds something which may not be replaced."""
    if re.match(r"\w\w+:/", path.as_posix()):
        raise JobError("Only result folders can be written to a URL. Give a local path here.")
    for source in inputs:
        if overlap(path, source):
            raise JobError(f"The output {path} overlaps the input {source}. Choose another.")
    if path.is_dir() and not (store and _is_our_store(path)):
        raise JobError(f"{path} is a folder that dimpipe will not replace. Choose another name.")
    if os.path.lexists(path) and not overwrite:
        raise JobError(f"{path} exists already. Add --overwrite to replace it, or choose another.")


def _is_our_store(path: Path) -> bool:
    """Whether it holds only our shards, or is a store of `convert`'s. A result's is not one."""
    if (marker := path / SHARDS_MARKER).is_file():
        return set(os.listdir(path)) <= {SHARDS_MARKER, *marker.read_text().splitlines()}
    arrays = (path / "X/zarr.json", path / "X/data/zarr.json")
    ours = any(COMPLETE.encode() in array.read_bytes() for array in arrays if array.is_file())
    around = find_manifest(path.absolute().parent)
    return ours and not (around and path.name in around["entries"])


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which is moved to `path` on success. Its folder may hold scratch.

    That folder is named after `path`, so that the next attempt clears what a killed one left.
    """
    work = path.with_name(f"{WORK}-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}")
    with locked(work, path):
        try:
            remove(folder := work / "draft")
            folder.mkdir()
            draft = folder / path.name
            yield draft
            if draft.is_dir() and os.path.lexists(path):
                path.replace(folder / f"{path.name}.replaced")
            draft.replace(path)
        finally:
            shutil.rmtree(work, ignore_errors=True)
