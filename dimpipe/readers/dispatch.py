"""Picks the reader for a path, and notices when an input has changed."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dimpipe.core.dataset import Dataset
from dimpipe.declare import EXAMPLE, Mistake
from dimpipe.errors import DataError, JobError, suggestion
from dimpipe.readers.examples import read_example
from dimpipe.readers.options import Input
from dimpipe.readers.zarr import is_zarr, read_zarr
from dimpipe.store.npy import NpySource


def read(path: str | os.PathLike[str], **options: Any) -> Dataset:
    """Open data without loading it. The keywords are those of a job's `input` section."""
    try:
        return open_input(Input(path=os.fspath(path), **options))
    except ValidationError as error:
        raise JobError(Mistake.of(error, "input").message) from None


def open_input(options: Input) -> Dataset:
    if options.path.startswith(EXAMPLE):
        return read_example(options)
    path = Path(options.path)
    if not path.exists():
        neighbours = [entry.name for entry in path.parent.glob("*")]
        hint = suggestion(path.name, neighbours) if neighbours else "Check the path."
        raise DataError(f"{path} does not exist. {hint}")
    if is_zarr(path):
        return read_zarr(path, options)
    if path.suffix.lower() == ".npy" and path.is_file():
        return Dataset(NpySource(path, options.path))
    raise DataError(f"{path} is neither a Zarr store nor an NPY file. Save it as one of those.")


def input_paths(options: Input) -> list[Path]:
    """Every file or folder that an input is read from."""
    return [] if options.path.startswith(EXAMPLE) else [Path(options.path)]


def fingerprint(paths: list[Path]) -> str:
    """Changes when any file under these paths does, judging by name, size and time."""
    digest = hashlib.sha256()
    for path in paths:
        for file in _files(path):
            status = os.stat(file)
            inside = file[len(str(path)) :]
            digest.update(os.fsencode(f"{inside}\0{status.st_size}\0{status.st_mtime_ns}\0"))
    return digest.hexdigest()


def _files(path: Path) -> Iterator[str]:
    if path.is_file():
        yield str(path)
    for folder, folders, files in os.walk(path, followlinks=True):
        folders.sort()
        yield from (os.path.join(folder, file) for file in sorted(files))
