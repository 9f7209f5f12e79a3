"""Opens an input: finds its files, reads each, stacks them, and joins on their labels."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dimpipe.data.alignment import Features
from dimpipe.data.dataset import Dataset
from dimpipe.engine.session import reserving
from dimpipe.errors import DataError, JobError, listing, suggestion
from dimpipe.io.arrays.container import in_memory, read_container
from dimpipe.io.columns import with_shape, without_column
from dimpipe.io.combining import join, stack
from dimpipe.io.examples import read_example
from dimpipe.io.files import contents, expand, extension, local_copy
from dimpipe.io.formats import (
    IMAGE,
    TEXT,
    ZARR,
    Format,
    find_format,
    format_of,
    format_of_file,
    function,
)
from dimpipe.io.missing import handle_missing
from dimpipe.io.options import Input, LabelFile
from dimpipe.io.prefetch import SHORT_FILE, prefetch_map, threads_for
from dimpipe.io.request import (
    NoRowsError,
    Request,
    no_rows,
    placeholder_labels,
    relax_guessed_labels,
)
from dimpipe.params import EXAMPLE, Mistake
from dimpipe.storage.paths import AnyPath, is_remote

PathLike = str | os.PathLike[str]

# A compressed file that is short may yet fill a piece of text.
_SHORT_FILE_WORK = 24 * SHORT_FILE


def read(path: PathLike | Sequence[PathLike], **options: Any) -> Dataset:
    """Open data. The keywords are those of a job's `input` section."""
    try:
        return open_input(Input.model_validate({"path": path, **options}))
    except ValidationError as error:
        raise JobError(Mistake.of(error, "input").message) from None


def open_input(options: Input, *, planning: bool = False, keys: bool = False) -> Dataset:
    return open_request(Request(options, planning=planning, keys=keys))


def open_request(request: Request) -> Dataset:
    data = _open_files(request)
    for label, file in request.options.labels.items():
        if isinstance(file, LabelFile):
            with reserving(data.held_bytes):
                data = _with_labels(data, label, file, request)
        elif label != "ids" and not file.lstrip("-").isdigit():
            data = without_column(data, file, label, request)
    data = with_shape(data, request.options.shape)
    return handle_missing(relax_guessed_labels(data, request), request)


def _with_labels(data: Dataset, label: str, file: LabelFile, request: Request) -> Dataset:
    outlined = not data.source.readable or request.skips(8 * data.shape[0])
    # A plan cannot join by ids that it has not read.
    outlined = outlined or "ids" in request.guessed
    values, ids, column = _read_labels(file, label, replace(request, planning=outlined))
    if label != "ids" and column:
        data = without_column(data, column, label, request)
    if outlined:
        return data.labelled(label, placeholder_labels(request, label, values, data.shape[0]))
    return join(data, label, file, values, ids)


def _is_input(file: LabelFile, request: Request) -> bool:
    """Whether the labels are in one of the files that hold the features."""
    patterns = [one for one in request.options.paths if not one.startswith(EXAMPLE)]
    inputs = {os.path.realpath(str(path)) for pattern in patterns for path in expand(pattern)}
    return any(os.path.realpath(str(path)) in inputs for path in expand(file.path))


def _open_files(request: Request) -> Dataset:
    options = request.options
    if options.path.startswith(EXAMPLE):
        return read_example(request)
    found = [_readable(path) for pattern in options.paths for path in expand(pattern)]
    files = [file for path in found for file in _files_in(path)]
    paths, formats = [path for path, _ in files], {format for _, format in files}
    library_bytes = max(format.library_bytes for format in formats)
    with reserving(library_bytes):
        if formats == {IMAGE}:
            data = function("images.read_images")(options.path, paths, request)
        else:
            short = formats == {TEXT} and all(one.stat().st_size < SHORT_FILE for one in paths)
            threads = threads_for(_SHORT_FILE_WORK) if short and len(paths) > 2 else 1
            data = _stacked(paths, replace(request, files=len(paths)), threads)
    data.source.reader_bytes += library_bytes
    return data


def _readable(path: AnyPath) -> AnyPath:
    return local_copy(path) if is_remote(path) and find_format(path) != ZARR else path


def _files_in(path: Path) -> list[tuple[Path, Format]]:
    """A plain folder stands for its files, which must be of one kind but for notes beside them."""
    if not path.is_dir() or find_format(path):
        return [(path, format_of(path))]
    if (path / "run.json").is_file() and any(path.glob("*.zarr")):  # a result stands for its rows
        return [(rows, ZARR) for rows in expand(str(path / "data.zarr"))]
    known = (file for file in contents(path) if not _is_note(file))
    files = [(file, format) for file in known if (format := format_of_file(file))]
    kinds = Counter(format for _, format in files)
    if kinds[IMAGE] > len(files) / 2:
        return [(file, format) for file, format in files if format == IMAGE]
    if len(kinds) != 1:
        held = listing(sorted({extension(file) or file.name for file in contents(path)}))
        raise DataError(
            f"{path} should hold data files of one format, but holds {held or 'nothing'}. Name a "
            f"file in it, or a pattern such as {path / '*.csv'}."
        )
    return files


def _is_note(file: Path) -> bool:
    return file.stem.lower() in ("readme", "license", "licence") and find_format(file) == TEXT


def _stacked(paths: list[Path], request: Request, threads: int) -> Dataset:
    later = iter(paths)
    first = next(filter(None, (_unless_empty(request, path) for path in later)), None)
    if first is None:
        raise no_rows(str(paths[-1]))
    if request.options.columns and request.wanted is None and first.columns is not None:
        # A range or a pattern means the first file's columns, wherever they are in the others.
        request = replace(request, wanted=Features(first.columns, None, first.name))
    parts = [first, *filter(None, prefetch_map(partial(_unless_empty, request), later, threads))]
    return first if len(parts) == 1 else stack(request.options.path, parts)


def _unless_empty(request: Request, path: Path) -> Dataset | None:
    try:
        return _read_file(path, request)
    except NoRowsError:
        # Spark writes parts with no rows. A file of no bytes at all is a failed copy.
        if not path.stat().st_size:
            raise
        return None


def _read_file(path: Path, request: Request) -> Dataset:
    format = format_of(path)
    if format.reader:
        return function(format.reader)(path, request)
    if not format.variables:
        raise DataError(f"{path} is an image among files of other formats. Leave it out.")
    return read_container(str(path), function(format.variables)(path, request), request)


def _read_labels(file: LabelFile, label: str, request: Request) -> tuple[Any, Any, str]:
    """The values in another file, its ids if it has any, and the name of the values' column."""
    options = Input.model_validate({"path": file.path})
    path = _readable(expand(file.path)[0])
    if (format := find_format(path)) and format.variables:
        return _vectors(file, label, function(format.variables)(path, Request(options)))
    own = {"id": file.id, "target": file.column, "missing_values": request.options.missing_values}
    options = options.model_copy(update=own | {"encoding": request.options.encoding})
    asked = Request(options, planning=request.planning, labels_only=label)
    table = _open_files(asked)
    position, column = next(iter(asked.label_columns.items()), (0, ""))
    # A column with no header is named by its position, which says nothing of another file's.
    named = column != str(position) or _is_input(file, request)
    return table.target, table.ids, column if named else ""


def _vectors(file: LabelFile, label: str, variables: dict[str, Any]) -> tuple[Any, Any, str]:
    vectors = {key: variable for key, variable in variables.items() if variable.length}
    others = [key for key in vectors if key != file.id]
    column = file.column or (others[0] if len(others) == 1 else None)
    if not others:
        raise DataError(f"{file.path} holds no list of plain numbers or text. Save one in it.")
    if column is None:
        raise DataError(f'{file.path} holds {listing(others)}. Name one as its "column".')
    for key in (column, file.id):
        if key is not None and key not in vectors:
            raise DataError(f'{file.path} has no array "{key}". {suggestion(key, vectors)}')
    values, ids = vectors[column].values(), file.id and vectors[file.id].values()
    if ids is not None and len(ids) != len(values):
        raise DataError(f'{file.path}: "{column}" and "{file.id}" differ in length. Correct them.')
    return values if label == "ids" else in_memory(values), ids, column
