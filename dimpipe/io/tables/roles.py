"""Decides which columns of a table are features, labels or neither, whatever its format."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError, listing
from dimpipe.io.columns import ColumnLookup, Extent, check_rounding, option_name, select_from_matrix
from dimpipe.io.options import LabelFile
from dimpipe.io.request import Request
from dimpipe.storage.flat import Transposed
from dimpipe.storage.labels import as_text
from dimpipe.units import counted

Kind = Literal["number", "flag", "empty", "text"]

KEY = "key:"
"""Begins the label under which a reader gathers one of a dataset's `keys`."""

_ROW_NAMES = re.compile(
    r"|row[._ ]?names?|Unnamed: 0(\.[0-9]+)?|\.\.\.1|__index_level_[0-9]+__|__null_dask_index__",
    re.IGNORECASE,
)
_NAMED_LIKE_AN_ID = re.compile(r"(?i:(.*[._ -])?id|id[._ -].*)|.*[a-z]I[Dd]")


@dataclass(frozen=True)
class Column:
    """As far as the table's first rows show."""

    name: str
    kind: Kind
    whole: bool = False
    """Whether it holds only integers."""
    distinct: bool = False
    """Whether every row has a value of its own."""
    extent: Extent | None = None
    """Of integers that are too long for float64."""


@dataclass(frozen=True)
class Roles:
    features: list[int]
    labels: dict[str, int]
    notices: tuple[str, ...]


def assign_roles(name: str, columns: Sequence[Column], request: Request) -> Roles:
    options, names = request.options, [column.name for column in columns]
    lookup = ColumnLookup(name, len(names), names)
    if options.transpose:  # its labels and its wanted columns are those of the turned table
        request = replace(request, wanted=None)
    labels = _labels(lookup, request)
    wanted = request.wanted if request.wanted and request.wanted.names is not None else None
    if wanted is not None:
        chosen = named = wanted.positions(name, names)
        excluded = set()
    else:
        selectors = options.columns or []
        chosen = lookup.select(selectors, "columns") if selectors else list(range(len(names)))
        named = [at for one in selectors if isinstance(one, str) for at in lookup.find(one)]
        excluded = set(lookup.select(options.exclude, "exclude"))
    asked = set(named) - excluded - set(labels.values())
    free = sorted(set(range(len(names))) - asked - set(labels.values()))
    first_named = next((at for at, one in enumerate(names) if one), 1)
    keys = [at for at in free if _is_key(columns[at], leading=at < first_named)]
    if "ids" not in labels and (found := _id_column(columns, free, keys)) is not None:
        labels["ids"] = found
    if request.labels_only:
        return Roles([], labels, ())
    aside = excluded | set(labels.values())
    text = [at for at in chosen if at not in aside and columns[at].kind == "text"]
    keys = [at for at in set(keys) & set(chosen) - aside if columns[at].kind == "number"]
    # A named column of text is read as numbers, so that the error shows its first cell.
    text = [at for at in text if at not in asked]
    aside |= {*text, *keys, *(at for at in chosen if not names[at] and columns[at].kind == "empty")}
    features = [at for at in chosen if at not in aside]
    if not features:
        raise DataError(
            f"{name} has no column of numbers to use: it has {listing(names)}. Check "
            '"columns" and "exclude"; if cells were not told apart, set "separator" under "input".'
        )
    notices = [
        left_out(name, [names[at] for at in text], "as text or dates"),
        left_out(name, [names[at] for at in sorted(keys)], 'as ids ("columns" can name them)'),
        *check_rounding(name, ((names[at], columns[at].extent) for at in features)),
    ]
    return Roles(features, labels, tuple(filter(None, notices)))


def roles_of(name: str, columns: Sequence[Column], request: Request) -> Roles:
    """As `assign_roles`. In a table of labels, a lone column beside the ids need not be named."""
    roles = assign_roles(name, columns, request)
    if not request.labels_only:
        return roles
    labels = roles.labels if len(columns) > 1 else {"target": 0}
    others = [at for at, one in enumerate(columns) if at not in labels.values() and one.name]
    if "target" in labels and "ids" not in labels and any(columns[at].distinct for at in others):
        raise DataError(
            f"{name}: one of {listing(columns[at].name for at in others)} may hold the rows' ids. "
            'Name it as the "id" of this file.'
        )
    if "target" not in labels and len(others) != 1:
        raise DataError(
            f"{name} has the columns {listing(column.name for column in columns)}. Name one as "
            'its "column".'
        )
    labels = {"target": others[0]} | labels if others else labels
    request.label_columns[labels["target"]] = columns[labels["target"]].name
    return Roles([], labels, ())


def with_keys(name: str, roles: Roles, columns: Sequence[Column], request: Request) -> Roles:
    """With the ids, and columns named like ids, among the labels, unless they are excluded."""
    options = request.options
    if not request.keys or options.transpose:
        return roles
    lookup = ColumnLookup(name, len(columns), [column.name for column in columns])
    used = {*roles.features, *(at for label, at in roles.labels.items() if label != "ids")}
    for selector in options.exclude:
        with suppress(DataError):  # of several files, not all need have it
            used.update(lookup.select([selector], "exclude"))
    joined = any(isinstance(one, LabelFile) and one.id for one in options.labels.values())
    named = roles.labels.get("ids") if "ids" in request.own_labels or joined else None
    keys = {
        KEY + column.name: at
        for at, column in enumerate(columns)
        if at == named or (named_like_an_id(column.name) and _is_key(column, leading=False))
        if at not in used
    }
    return replace(roles, labels=roles.labels | keys)


def dataset_fields(labels: dict[str, Any], request: Request) -> dict[str, Any]:
    """Gathered labels as a Dataset's fields. A plan that has not read the keys has none."""
    fields = {label: values for label, values in labels.items() if not label.startswith(KEY)}
    read = labels.keys() - fields.keys() - request.guessed
    return fields | {"keys": {one.removeprefix(KEY): labels[one] for one in labels if one in read}}


def left_out(name: str, columns: Sequence[str], why: str) -> str:
    count = counted(len(columns), "column")
    return f"{name}: {count} left out {why}: {listing(columns)}." if columns else ""


def _labels(lookup: ColumnLookup, request: Request) -> dict[str, int]:
    labels = {
        label: lookup.one(column, option_name(label))
        for label, column in request.own_labels.items()
        if label == "ids" or not request.options.transpose
        if label not in request.optional or column in lookup.names
    }
    for other in request.options.labels.values():
        # A file that is joined by "name" is joined to the column "name" here.
        if isinstance(other, LabelFile) and other.id is not None and other.id in lookup.names:
            labels.setdefault("ids", lookup.one(other.id, "id"))
    return labels


def _is_key(column: Column, *, leading: bool) -> bool:
    """Row names, or a column named like an id that holds no measurements."""
    if column.kind == "empty":
        return False
    if _ROW_NAMES.fullmatch(column.name) and (column.name or leading or column.kind == "text"):
        return True
    if column.name == "index":  # as pandas' reset_index leaves it
        return column.whole and column.distinct
    return named_like_an_id(column.name) and (column.whole or column.kind == "text")


def named_like_an_id(name: str) -> bool:
    return bool(_NAMED_LIKE_AN_ID.fullmatch(name))


def _id_column(columns: Sequence[Column], free: list[int], keys: list[int]) -> int | None:
    # A column called "id" says more than the row numbers that R or pandas wrote beside it.
    distinct = [at for at in keys if columns[at].distinct]
    named = [at for at in distinct if columns[at].name.lower() == "id"]
    row_names = [at for at in keys if _ROW_NAMES.fullmatch(columns[at].name)]
    first = [0] if free[:1] == [0] and columns[0].kind == "text" and columns[0].distinct else []
    return next(iter(named + row_names + distinct + first), None)


def oriented(data: Dataset, request: Request) -> Dataset:
    """Under `transpose`, the header gives the ids, and the ids give the columns' names."""
    if not request.options.transpose:
        return data if request.wanted is None else request.wanted.taken_from(data)
    if data.view.columns is not None:
        raise DataError(f'{data.name}: {data.notices[-1]} Name them under "exclude".')
    names = None if data.ids is None else as_text(np.asarray(data.ids))
    turned = Dataset(Transposed(data.source), names, data.columns, notices=data.notices)
    labels = {label: row for label, row in request.own_labels.items() if label != "ids"}
    options = request.options.model_copy(update={"columns": None, "exclude": []})
    return select_from_matrix(turned, replace(request, options=options), labels)
