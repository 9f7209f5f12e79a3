"""Picks the rows and columns of a dataset whose annotations meet some conditions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.annotations import Annotation
from dimpipe.data.cf import role_of
from dimpipe.data.conditions import (
    around_the_globe,
    describe_values,
    meets,
    runs_downwards,
    spelled,
)
from dimpipe.data.dataset import Dataset
from dimpipe.data.lookup import has_row_annotation, row_annotations
from dimpipe.errors import DataError, suggestion
from dimpipe.storage.labels import mapped_labels, persisted
from dimpipe.storage.masks import count_true
from dimpipe.units import counted

Conditions = Mapping[str, Any]


def split_conditions(data: Dataset, where: Conditions) -> tuple[Conditions, Conditions]:
    """Those on rows and those on columns. `obs/` or `var/` before a name settles which it is."""
    rows: dict[str, Any] = {}
    columns: dict[str, Any] = {}
    for key, condition in where.items():
        table, _, name = key.partition("/")
        if table not in ("obs", "var") or key in data.source_obs:
            table, name = "", key
        on_rows = table != "var" and has_row_annotation(data, name)
        on_columns = table != "obs" and name in data.var
        if on_rows and on_columns:
            raise DataError(
                f'{data.name}: both its rows and its columns have "{name}". Under "where", write '
                f'"obs/{name}" for the rows or "var/{name}" for the columns.'
            )
        if not (on_rows or on_columns):
            stored = data.stored_names()
            known = [*data.source_obs, *data.var, *(() if stored is None else stored)]
            hint = suggestion(name, known)
            raise DataError(f'{data.name} has no column or annotation "{name}" for "where". {hint}')
        (rows if on_rows else columns)[name] = condition
    return rows, columns


def where_rows(data: Dataset, where: Conditions) -> Dataset:
    if not where:
        return data
    mask = _meeting_all(data.name, "row", row_annotations(data, list(where)), where, data.keep)
    picked = data.select_rows(data.kept(mask))
    return picked.with_notices(_notice(data.name, picked.shape[0], data.shape[0], "row"))


def where_columns(data: Dataset, where: Conditions) -> Dataset:
    if not where:
        return data
    picked = data.select_columns(np.flatnonzero(columns_meeting(data, where)))
    return picked.with_notices(_notice(data.name, picked.shape[1], data.shape[1], "column"))


def columns_meeting(data: Dataset, where: Conditions) -> Array:
    """A mask of the columns whose `var` meets every condition."""
    for name in where:
        if name not in data.var:
            raise DataError(
                f'{data.name}: its columns have no annotation "{name}" for "where". '
                f"{suggestion(name, data.var)}"
            )
    return _meeting_all(data.name, "column", data.var.opened(where), where, None)


def _meeting_all(
    file: str, noun: str, found: Mapping[str, Annotation], where: Conditions, left: Array | None
) -> Array:
    """Which of the rows or columns that are `left` meet every condition. At least one must."""
    for name, condition in where.items():
        is_longitude = noun == "column" and role_of(name, found[name].attributes) == "longitude"
        wanted = around_the_globe(condition, found[name]) if is_longitude else condition
        mask = meets(found[name], wanted, f'{file}: "{name}"')
        if left is not None:
            mask = persisted(mapped_labels(np.logical_and, mask, left))
        if not count_true(mask):
            among = found[name] if left is None else found[name].select(left)
            which = "It" if left is None else f"In the {noun}s that meet the earlier conditions, it"
            remedy = 'Correct "where".'
            if runs_downwards(condition):
                remedy = 'Put the lower end under "from".'
                remedy += " To cross 0 or 180, write -80 to 40, or 120 to 260." * is_longitude
            raise DataError(
                f'{file}: no {noun} has "{name}: {spelled(condition)}". {which} holds '
                f"{describe_values(among)}. {remedy}"
            )
        left = mask
    assert left is not None
    return left


def _notice(file: str, kept: int, total: int, noun: str) -> str:
    return f'{file}: "where" keeps {kept:,} of {counted(total, noun)}.'
