"""Files and stores outside a result folder, which appear only once they are whole."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dimpipe.engine.session import current
from dimpipe.errors import JobError
from dimpipe.io.writers import SHARDS_MARKER
from dimpipe.result.lock import locked
from dimpipe.result.manifest import WORK, find_manifest
from dimpipe.result.remote import RemoteDraft, clear_work
from dimpipe.storage.paths import (
    UPLOAD_PART,
    AnyPath,
    is_remote,
    keys_under,
    names_in,
    overlap,
    reaching,
    remove,
    remove_keys,
    uploading,
)
from dimpipe.storage.zarr.chunks import COMPLETE
from dimpipe.storage.zarr.staged import separator_of

_SHARD = re.compile(r"part-(\d+(-\w+)?|unfinished)\.parquet")
# Shards at a URL cannot appear all at once. Until they are all there, this spoils the folder.
_WARNING = "part-unfinished.parquet"
_WARNING_TEXT = b"dimpipe is writing this folder, or was cut off. Wait, or run its command again."


def check_free(
    path: AnyPath, inputs: list[AnyPath], *, overwrite: bool, store: bool = False
) -> None:
    """Refuse a path that is part of an input, or that holds something which may not be replaced."""
    for source in inputs:
        if overlap(path, source):
            raise JobError(f"The output {path} overlaps the input {source}. Choose another.")
    if is_remote(path) and store and _was_cut_off(path):
        return
    if path.is_dir() and not (store and _is_our_store(path)):
        raise JobError(f"{path} is a folder that dimpipe will not replace. Choose another name.")
    if (path.exists() if is_remote(path) else os.path.lexists(path)) and not overwrite:
        raise JobError(f"{path} exists already. Add --overwrite to replace it, or choose another.")


def _was_cut_off(url: AnyPath) -> bool:
    """Whether a folder at a URL holds only the start of what dimpipe was writing there."""
    keys, work = keys_under(url), work_folder(url)
    if _WARNING in keys:
        return all(map(_SHARD.fullmatch, keys))
    if "zarr.json" in keys or not work.exists():
        return False
    return all(map(separator_of, keys)) or RemoteDraft(url, work, None).is_interrupted()


def _is_our_store(path: AnyPath) -> bool:
    """Whether it holds only our shards, or is a store of `convert`'s. A result's is not one."""
    if (marker := path / SHARDS_MARKER).is_file():
        others = names_in(path) - {SHARDS_MARKER, *marker.read_text().splitlines()}
        return not others or (_WARNING in others and all(map(_SHARD.fullmatch, others)))
    arrays = (path / "X/zarr.json", path / "X/data/zarr.json")
    ours = any(COMPLETE.encode() in array.read_bytes() for array in arrays if array.is_file())
    around = find_manifest(path.absolute().parent)
    return ours and not (around and path.name in around["entries"])


def work_folder(path: AnyPath) -> AnyPath:
    """It is named after `path`, so that the next attempt clears what a killed one left."""
    return path.with_name(f"{WORK}-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}")


@contextmanager
def atomic_path(path: AnyPath, *, shards: bool = False) -> Iterator[AnyPath]:
    """Yields a path to write, which takes the place of `path` on success."""
    work = work_folder(path)
    if not is_remote(path):
        drafting = _renamed
    elif path.suffix.lower() == ".zarr":
        drafting = _published
    else:
        drafting = _written_in_place if shards else _uploaded
    with locked(work, path), drafting(path, work) as draft:
        yield draft


@contextmanager
def _renamed(path: AnyPath, work: AnyPath) -> Iterator[AnyPath]:
    """The draft's folder may hold scratch."""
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


@contextmanager
def _uploaded(path: AnyPath, work: AnyPath) -> Iterator[AnyPath]:
    """One file. An object store shows it only once it is whole."""
    with tempfile.TemporaryDirectory(prefix="dimpipe-", dir=current().scratch) as folder:
        yield (draft := Path(folder, path.name))
        with reaching(path), draft.open("rb") as file, uploading(path) as upload:
            shutil.copyfileobj(file, upload, UPLOAD_PART)
    clear_work(work)


@contextmanager
def _published(path: AnyPath, work: AnyPath) -> Iterator[AnyPath]:
    draft = RemoteDraft(path, work, None)
    if draft.is_interrupted():
        draft.finish()
    clear_work(work)
    with draft.staging() as folder:
        try:
            yield folder
        except BaseException:
            draft.abandon()
            clear_work(work)
            raise
        draft.publish()
    clear_work(work)


@contextmanager
def _written_in_place(path: AnyPath, work: AnyPath) -> Iterator[AnyPath]:
    """A folder of shards. The new ones have new names, so the old stay until they are replaced."""
    before = set(keys_under(path))
    with reaching(path):
        (path / _WARNING).write_bytes(_WARNING_TEXT)
    try:
        yield path
    except BaseException:
        remove_keys(path, set(filter(_SHARD.fullmatch, keys_under(path))) - before)
        raise
    remove_keys(path, before - {SHARDS_MARKER, _WARNING})
    remove_keys(path, [_WARNING])
    clear_work(work)
