"""Opens new rows as those of training were opened, asking only for the columns that count."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.alignment import Features
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import View
from dimpipe.data.schema import Schema
from dimpipe.data.variants import are_variants
from dimpipe.errors import listing
from dimpipe.io.dispatch import open_request
from dimpipe.io.files import extension
from dimpipe.io.options import Input
from dimpipe.io.request import Request
from dimpipe.storage.stacked import StackedPart, StackedSource

# The input options that new rows inherit from training: always, and in a file of the same format.
_DATA_OPTIONS = (
    *("array", "missing_values", "drop_incomplete_rows"),
    *("id", "target", "groups", "keep", "categorical"),
)
_FORMAT_OPTIONS = (
    *("transpose", "encoding", "separator", "decimal"),
    *("skip_rows", "skip_footer", "header"),
)


def open_like_training(
    options: Input,
    training: Mapping[str, Any],
    features: Features,
    used: Array,
    for_steps: Sequence[str] = (),
) -> Dataset:
    """Open new rows, with unset options taken from `training`, and with the model's columns.

    Only those in the mask `used` need be there; the values of the others are arbitrary.
    """
    request = replace(_request(options, training), for_steps=tuple(for_steps))
    names = features.names
    if {"columns", "exclude"} & options.model_fields_set:
        data = open_request(request)
    elif names is None or used.all() or not used.any() or len(set(names)) < len(names):
        data = open_request(replace(request, wanted=features))
    else:
        data = open_request(replace(request, wanted=features.select(np.flatnonzero(used))))
        if data.columns is not None or features.grid is not None:  # else they go by position
            data = _widened(data, features, used)
    if absent := [name for name in request.options.keep if name not in data.carried]:
        notice = f'{data.name} lacks {listing(absent)}, which the job has under "keep".'
        return data.with_notices(notice)
    return data


def _request(options: Input, training: Mapping[str, Any]) -> Request:
    trained = Input.model_validate(training)
    same_format = extension(Path(trained.paths[0])) == extension(Path(options.paths[0]))
    names = (*_DATA_OPTIONS, *_FORMAT_OPTIONS) if same_format else _DATA_OPTIONS
    unset = (name for name in names if name not in options.model_fields_set)
    # A mapping names a separate file of labels, which belongs to the training rows.
    reused = {
        name: getattr(trained, name) for name in unset if not isinstance(training.get(name), dict)
    }
    # New rows may lack what an inherited option names, such as the target.
    optional = {"ids" if name == "id" else name for name in reused}
    if same_format:
        optional.discard("array")
    return Request(options.model_copy(update=reused), None, frozenset(optional), once=True)


def _widened(data: Dataset, features: Features, used: Array) -> Dataset:
    """The used columns, each in its place among all of the model's.

    The other places show the first of them, which copies nothing; in sparse rows, zeros.
    """
    assert features.names is not None
    positions = np.zeros(len(used), np.intp)
    positions[used] = np.arange(data.shape[1])
    wide = replace(data.select_columns(positions), columns=features.names, grid=features.grid)
    if are_variants(data.var):  # they are matched by now, and the copies would look like repeats
        wide = replace(wide, var=features.var)
    if data.sparse:
        stored = data.stored_columns()[positions]
        part = StackedPart(data.source, np.where(used, stored, -1))
        source = StackedSource([part], data.name, len(used))
        source.reader_bytes = data.source.reader_bytes
        wide = replace(wide, source=source, view=View(), source_columns=None)
    if wide.schema is None:
        return wide
    owners = {name: at for at, one in enumerate(features.categories) for name in one.indicators}
    category_of = np.array([owners.get(name, -1) for name in features.names])
    return replace(wide, schema=Schema(wide.schema.types, category_of, features.categories))
