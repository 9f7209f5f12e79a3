"""Opens an input: finds its files, reads each, stacks them, and joins on their labels."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from dimpipe.base.step import Step
from dimpipe.base.wording import in_python_terms
from dimpipe.data.alignment import Features
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.dataset import Dataset
from dimpipe.engine.session import reserving
from dimpipe.errors import DataError, JobError
from dimpipe.io.annotating import (
    FILE,
    check_classes,
    check_weights,
    derived_labels,
    keeping_targets,
    with_carried,
    with_categories,
    with_conditions,
    with_derived_labels,
    with_matrix_annotations,
    with_targets,
    with_weights,
)
from dimpipe.io.arrays.container import read_container, read_label_vectors
from dimpipe.io.beside import read_side_by_side
from dimpipe.io.columns import with_shape, without_column
from dimpipe.io.combining import padded, stack, with_absent_categories
from dimpipe.io.examples import read_example
from dimpipe.io.files import NoRowsError, expand, no_rows, real_paths
from dimpipe.io.folders import find_files
from dimpipe.io.formats import (
    FRAME,
    IMAGE,
    TEXT,
    Format,
    find_format,
    format_of,
    object_reader,
    resolve,
)
from dimpipe.io.frames import frame_values
from dimpipe.io.hive import keys_of, with_folder_keys
from dimpipe.io.label_files import Labels, check_join, join
from dimpipe.io.long_labels import with_persisted_labels
from dimpipe.io.missing import handle_missing
from dimpipe.io.options import Input, LabelFile
from dimpipe.io.prefetch import prefetch_map, threads_for
from dimpipe.io.remote import local_copies
from dimpipe.io.request import (
    MOST_UNSPILLED_BYTES,
    Request,
    placeholder_labels,
    relax_guessed_labels,
)
from dimpipe.io.signatures import misnamed
from dimpipe.params import EXAMPLE, Mistake
from dimpipe.storage.paths import is_remote
from dimpipe.units import MB

PathLike = str | os.PathLike[str]

# For what is fetched to open a file at a URL.
_OPENING_BYTES = 2 * MB


@in_python_terms()
def read(path: Any, **options: Any) -> Dataset:
    """Open files, or a data frame, a DataArray or an AnnData. The keywords are those of `input`."""
    held = path if object_reader(path) else None
    try:
        checked = Input.model_validate({"path": path if held is None else "X", **options})
    except ValidationError as error:
        raise JobError(Mistake.of(error, "input").message) from None
    return open_request(Request(checked), held)


def open_object(x: Any, wanted: Features | None) -> Dataset | None:
    """What is passed to `fit` or `transform`, if it carries names of its own."""
    if (reader := object_reader(x)) == FRAME and not (wanted and wanted.categories):
        return frame_values(x, wanted)
    return open_request(Request(Input.model_validate("X"), wanted), x) if reader else None


def open_input(
    options: Input, *, planning: bool = False, keys: bool = False, steps: Iterable[Step] = ()
) -> Dataset:
    names = tuple(name for step in steps for name in step.annotations_used())
    return open_request(Request(options, planning=planning, keys=keys, for_steps=names))


def open_request(request: Request, held: Any = None) -> Dataset:
    """Read the files, or an object that is `held`; attach the labels; pick the rows and columns."""
    model, request = request.wanted, keeping_targets(_as_stored(request))
    reading = replace(request, optional=request.optional.union(derived_labels(request)))
    if reader := object_reader(held):
        data = with_matrix_annotations(resolve(reader)(held, reading), request)
    else:
        data = _open_files(reading)
    data = with_derived_labels(_with_absent_columns(data, request.wanted), request)
    for label, file in request.options.labels.items():
        if isinstance(file, LabelFile):
            with reserving(data.held_bytes):
                data = _with_labels(data, label, file, request)
        elif label != "ids" and not file.lstrip("-").isdigit():
            data = without_column(data, file, label, request)
    data = with_persisted_labels(data, request)
    data = with_conditions(with_shape(data, request.options.shape), request)
    data = _cropped(with_weights(with_carried(with_targets(data, request), request), request))
    data = check_weights(handle_missing(relax_guessed_labels(data, request), request), request)
    data = check_classes(data, request)
    if model is not None:
        return model.taken_from(with_absent_categories(data, request)) if model.categories else data
    if not (data := with_categories(data, request)).shape[1]:
        raise DataError(f'{data.name}: no column is left. Check "columns" and "categorical".')
    return data


def _cropped(data: Dataset) -> Dataset:
    """The same dataset, on a source without the chunks that none of its columns lie in."""
    if (chosen := data.view.columns) is None or not len(chosen) or data.stages:
        return data
    source, places = data.source.cropped(chosen)
    if source is data.source:
        return data
    source.reader_bytes, source.remote = data.source.reader_bytes, data.source.remote
    # Messages still call a column by its name or number in the file.
    names = np.full(source.shape[1], "", np.dtypes.StringDType())
    names[places] = chosen if (stored := data.stored_names()) is None else stored[chosen]
    view = replace(data.view, columns=places)
    return replace(data, source=source, view=view, source_columns=names)


def _as_stored(request: Request) -> Request:
    """The request, with a model's columns as a file holds them: each category is one column."""
    if (model := request.wanted) is None:
        return request
    categorical = [category.name for category in model.categories]
    wanted = replace(model.without_indicators(), partial=request.options.join == "outer")
    return replace(request.with_options(categorical=categorical), wanted=wanted)


def _with_absent_columns(data: Dataset, wanted: Features | None) -> Dataset:
    """New rows with all of a model's columns, which under `join: outer` they need not have."""
    if wanted is None or wanted.names is None or data.columns is None:
        return data
    if data.shape[1] == len(wanted.names):
        return wanted.taken_from(data)
    whole = padded(data.name, [data], wanted.names)
    return replace(
        data.with_values(whole.source, whole.columns),
        var=whole.var,
        schema=whole.schema,
        keys=data.keys,
        notices=(*data.notices, *whole.notices),
    )


def _open_files(request: Request) -> Dataset:
    options = request.options
    if options.path.startswith(EXAMPLE):
        return with_matrix_annotations(read_example(request), request)
    found = find_files(options.paths, [file.path for file in options.label_files])
    files, request = found.files, replace(request, parts=found.parts)
    paths, formats = [path for path, _ in files], {format for _, format in files}
    keys = _folder_keys(paths) if formats == {TEXT} else {}
    named = {name for one in keys.values() for name in one}
    stated = (label for label, name in request.own_labels.items() if name in named)
    request = replace(request, optional=request.optional.union(stated))
    library_bytes = max(format.library_bytes for format in formats)
    with reserving(library_bytes):
        if formats == {IMAGE}:
            from dimpipe.io.images.reader import read_images

            data = read_images(options.path, paths, request)
        elif isinstance(options.array, list):
            data = read_side_by_side(request, partial(_one_array, files))
        else:
            data = _stacked(paths, replace(request, files=len(paths)), text=formats == {TEXT})
    data.source.reader_bytes += library_bytes
    if any(format.streamed or format is IMAGE for format in formats):
        # A larger budget keeps parsed values in memory. Every budget pays, so that none needs more.
        unspilled = min(MOST_UNSPILLED_BYTES, data.source.nbytes)
        data.source.reader_bytes += max(unspilled - data.source.resident_bytes, 0)
    data = with_folder_keys(data, keys, request) if keys else data
    return replace(data, notices=(*found.notices, *data.notices))


def _folder_keys(paths: list[Path]) -> dict[str, dict[str, str]]:
    """The keys in each file's folders, if any file has some."""
    if not any("=" in str(path) for path in paths):
        return {}
    return dict(zip(_short_names(paths), (keys_of(path.parent) for path in paths), strict=True))


def _one_array(files: list[tuple[Path, Format]], request: Request) -> Dataset:
    """One of several arrays, from the files that hold it: archives often give each its own."""
    key = str(request.options.array).strip("/")
    holding = [
        path
        for path, format in files
        if format.variables and key in resolve(format.variables)(path, request)
    ]
    paths = holding or [path for path, _ in files]
    return _stacked(paths, replace(request, files=len(paths)), text=False)


def _stacked(paths: list[Path], request: Request, *, text: bool) -> Dataset:
    """The files that have rows, one under another."""
    later, how = iter(zip(paths, _short_names(paths), strict=True)), request.options.join
    chooses = request.options.columns and request.wanted is None and how != "outer"
    parts: list[Dataset] = []
    if chooses or not text or len(paths) == 1:
        parts += islice(filter(None, (_read_part(request, file) for file in later)), 1)
    if chooses and parts and (first := parts[0]).columns is not None:
        # A range or a pattern means the first file's columns, wherever they are in the others.
        wanted = Features(first.columns, None, first.name, var=first.var, partial=how == "inner")
        request = replace(request, wanted=wanted)
    if text and (files := list(later)):
        from dimpipe.io.csv.several import read_tables

        tables = zip(read_tables([path for path, _ in files], request), files, strict=True)
        parts += (_with_name(table, name, request) for table, (_, name) in tables if table)
    elif parts:
        opening = parts[0].source.reader_bytes + _OPENING_BYTES
        threads = threads_for(opening, remote=True) if is_remote(paths[0]) else 1
        parts += filter(None, prefetch_map(partial(_read_part, request), later, threads))
    if not parts:
        raise no_rows(str(paths[-1]))
    return parts[0] if len(parts) == 1 else stack(parts, request)


def _short_names(paths: list[Path]) -> list[str]:
    """The paths, less the folder that they share."""
    whole = [os.path.abspath(str(path)) for path in paths]
    shared = os.path.join(os.path.commonpath(list({*map(os.path.dirname, whole)})), "")
    return [path[len(shared) :].replace(os.sep, "/") for path in whole]


def _read_part(request: Request, file: tuple[Path, str]) -> Dataset | None:
    path, name = file
    return None if (data := _read_file(request, path)) is None else _with_name(data, name, request)


def _with_name(data: Dataset, name: str, request: Request) -> Dataset:
    """One file with its name as an annotation, if it is among several or options ask for that."""
    data = with_matrix_annotations(data, request)
    asked = FILE in request.annotations or FILE in request.own_labels.values()
    if FILE in data.source_obs or not (asked or request.files > 1):
        return data
    own = Annotations({FILE: Annotation.constant(name, data.source.shape[0])})
    return replace(data, source_obs=data.source_obs | own, own_obs=(*data.own_obs, FILE))


def _read_file(request: Request, path: Path) -> Dataset | None:
    """One file, or None if it has no rows, as some of Spark's parts have not."""
    format = format_of(path)
    if format is IMAGE:
        raise DataError(f"{path} is an image among files of other formats. Leave it out.")
    if format is TEXT and (fault := misnamed(path)):  # almost anything parses as text
        raise DataError(fault)
    try:
        if format.reader:
            data = resolve(format.reader)(path, request)
        else:
            data = read_container(str(path), resolve(format.variables)(path, request), request)
    except NoRowsError:
        if not path.stat().st_size:  # a file of no bytes at all is a failed copy
            raise
        return None
    if is_remote(path) and (format.variables or format.companions):  # tables say so themselves
        data.source.remote = not data.source.in_memory
    return data


def _with_labels(data: Dataset, label: str, file: LabelFile, request: Request) -> Dataset:
    """The dataset with one label taken from another file."""
    # A plan cannot join to rows, or by ids, that it has not read.
    unread = not data.source.readable or "ids" in request.guessed
    guess = unread or request.skips(8 * data.shape[0])
    by_id = label != "ids" and data.ids is not None
    if by_id and file.id is not None and not request.options.where:
        check_join(data, file.path, data.shape[0])  # that file has at least as many rows
    labels = _read_labels(file, label, replace(request, planning=guess))
    if label != "ids" and labels.column:
        data = without_column(data, labels.column, label, request)
    if guess and by_id and labels.ids is not None:
        check_join(data, file.path, len(labels.ids))
    if guess:
        return data.labelled(
            label, placeholder_labels(request, label, labels.values, data.shape[0])
        )
    return join(data, label, file, labels, request)


def _read_labels(file: LabelFile, label: str, request: Request) -> Labels:
    options = Input.model_validate({"path": file.path})
    path = expand(file.path)[0]
    if (format := find_format(path)) and format.variables:
        path = local_copies({path: format}).get(path, path)
        variables = resolve(format.variables)(path, Request(options))
        return Labels(*read_label_vectors(file, label, variables))
    changes = {
        "id": file.id,
        "target": file.column,
        "missing_values": request.options.missing_values,
        "encoding": request.options.encoding,
    }
    asked = Request(
        options.model_copy(update=changes), planning=request.planning, labels_only=label
    )
    table = _open_files(asked)
    position, column = next(iter(asked.label_columns.items()), (0, ""))
    # A column with no header is named by its position, which says nothing of another file's.
    unnamed = column == str(position)
    if unnamed and not real_paths(request.options.paths) & real_paths(options.paths):
        column = ""
    own_column = FILE in table.source_obs and FILE not in table.own_obs and column != FILE
    return Labels(table.target, table.ids, column, table.obs[FILE] if own_column else None)
