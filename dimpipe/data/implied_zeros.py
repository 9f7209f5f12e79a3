"""LIBSVM files name only the columns that hold a value, so any other index is a column of zeros."""

from dataclasses import replace

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import View
from dimpipe.storage.stacked import StackedPart, StackedSource

INDEX = "libsvm_index"
"""The annotation in `var` that marks such a file."""


def index_table(indices: Array) -> Annotations:
    return Annotations({INDEX: Annotation(indices)})


def with_implied_zeros(data: Dataset, names: Array) -> Dataset:
    """These columns, if the file's indices stop short of some. Otherwise the data as it is."""
    stored = data.stored_names()
    if INDEX not in data.var or stored is None or not data.has_stored_values:
        return data
    if np.array_equal(stored, names) or not all(map(str.isdecimal, names.tolist())):
        return data
    places = {name: at for at, name in enumerate(stored.tolist())}
    columns = np.array([places.get(name, -1) for name in names.tolist()])
    if (columns >= 0).all():
        return data
    return replace(
        data,
        source=StackedSource([StackedPart(data.source, columns)], data.name, len(names)),
        view=View(allow_missing=data.view.allow_missing),
        columns=names,
        source_columns=None,
        moments=None,
        var=index_table(names.astype(np.int64)),
    )
