"""Applies the options that name annotations: `where`, `keep`, `weights` and `categorical`."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, floats_with_nan
from dimpipe.data import dates
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.categories import find_category, with_indicators
from dimpipe.data.dataset import Dataset
from dimpipe.data.lookup import has_row_annotation, row_annotations
from dimpipe.data.schema import Category
from dimpipe.data.weights import checked_weights
from dimpipe.data.where import split_conditions, where_columns, where_rows
from dimpipe.errors import DataError
from dimpipe.io.columns import lookup_of, option_name, whole_if_possible, with_grid, without_column
from dimpipe.io.request import ANNOTATIONS, Request
from dimpipe.io.tables.roles import left_out
from dimpipe.io.tables.spellings import check_spellings
from dimpipe.storage.labels import StoredLabels, held_if_short, is_long, mapped_labels
from dimpipe.storage.tally import tally
from dimpipe.units import counted

FILE = "file"
"""The annotation that says which of several stacked files a row comes from."""

# Under `categorical: auto`, text is no category if its commonest levels cover fewer rows than this.
_LEAST_COVERED = 0.1
# Nor is it if there are more levels than this share of the rows, unless they are few.
_MOST_DISTINCT, _FEW_LEVELS = 0.5, 10


def derived_labels(request: Request) -> dict[str, str]:
    """The labels that may name an annotation which no file holds: `file`, or a date's part."""
    return {
        label: name
        for label, name in request.own_labels.items()
        if name == FILE or ("." in name and name.rpartition(".")[2] in dates.PARTS)
    }


def with_derived_labels(data: Dataset, request: Request) -> Dataset:
    for label, name in derived_labels(request).items():
        absent = label in request.optional and name not in data.source_obs
        if getattr(data, label) is None and not absent:
            found = row_annotations(data, [name], option_name(label))[name]
            data = data.labelled(label, as_label(found))
    return data


def as_label(annotation: Annotation) -> Any:
    """The values as a target or groups have them: numbers with NaN for a gap, or text with ""."""
    category = annotation.as_category()
    levels, codes = category.levels, category.values
    assert levels is not None
    with_gap = np.append(levels, np.array([""], object) if levels.dtype.kind == "O" else np.nan)
    if is_long(len(codes)) and isinstance(codes, StoredLabels):
        return mapped_labels(with_gap.take, codes)
    return whole_if_possible(with_gap[codes[:]])


def with_matrix_annotations(data: Dataset, request: Request) -> Dataset:
    """One file's data, with those columns of its matrix in `obs` that options name as annotations.

    Unless `columns` names them, those that are kept or are weights are no longer features.
    """
    names = [name for name in request.annotations if name not in data.source_obs]
    if not (names := [name for name in names if has_row_annotation(data, name)]):
        return data
    data = replace(data, source_obs=data.source_obs | Annotations(row_annotations(data, names)))
    apart = request.set_apart.intersection(names)
    if not apart or request.wanted is not None:
        return data
    data = with_grid(data)
    own = data.grid.flat_indices.astype(str) if data.columns is None else data.columns  # type: ignore[union-attr]
    return data.select_columns(np.flatnonzero(~np.isin(own, list(apart))))


def picked_rows(data: Dataset, request: Request) -> Array:
    """A mask of the rows that `where` will keep."""
    picked = where_rows(data, split_conditions(data, request.options.where)[0]).keep
    if picked is None:
        return np.ones(data.shape[0], bool)
    return picked if data.keep is None else picked[data.keep]


def with_conditions(data: Dataset, request: Request) -> Dataset:
    """The rows and columns that `where` picks. A plan does not search a long file for the rows."""
    if not request.options.where:
        return data
    on_rows, on_columns = split_conditions(data, request.options.where)
    if request.wanted is None:  # a model's columns are settled
        data = where_columns(with_grid(data) if on_columns else data, on_columns)
    unread = ANNOTATIONS in request.guessed or not data.source.readable
    if on_rows and (unread or request.skips(8 * data.shape[0])):
        notice = f'{data.name}: the plan is for all the rows. A run reads those that "where" keeps.'
        return data.with_notices(notice)
    return where_rows(data, on_rows)


def with_carried(data: Dataset, request: Request) -> Dataset:
    """Note the columns under `keep`. New rows may lack those that the job of their model named."""
    names = request.options.keep
    if "keep" in request.optional:
        names = [name for name in names if name in data.source_obs]
    row_annotations(data, names, "keep")
    return replace(data, carried=tuple(dict.fromkeys(names)))


def with_weights(data: Dataset, request: Request) -> Dataset:
    """Attach the weights, as they are. `check_weights` follows, once rows have been left out."""
    if (name := request.options.weights) is None:
        return data
    values = _numbers_in(data, name, "weights")
    if ANNOTATIONS in request.guessed:  # the file's start may hold only zeros, or rows to drop
        values = mapped_labels(_positive, values)
    return replace(data, weights=data.kept(values))


def keeping_targets(request: Request) -> Request:
    """Several targets are read as kept columns are. New rows need not have them."""
    options = request.options
    if not options.targets or ("target" in request.optional and "keep" not in request.optional):
        return request
    keep = list(dict.fromkeys([*options.keep, *options.targets]))
    return request.with_options(keep=keep)


def with_targets(data: Dataset, request: Request) -> Dataset:
    """Attach the columns that `target` lists, none of which may be a feature."""
    if not (names := request.options.targets) or "target" in request.optional:
        return data
    values = mapped_labels(_as_columns, *(_numbers_in(data, name, "target") for name in names))
    for name in names:
        data = without_column(data, name, "target", request)
    return replace(data, target=None, targets=held_if_short(data.kept(values)))


def _as_columns(*columns: Array) -> Array:
    return np.column_stack(columns)


def _numbers_in(data: Dataset, name: str, option: str) -> Any:
    """The column that an option names, as floats, for each row of the source."""
    found = row_annotations(data, [name], option)[name]
    if found.kind != "number":
        first = next(iter(filter(None, found.select(slice(1000)).texts())), "")
        raise DataError(
            f'{data.name}: "{option}" should be numbers, but "{name}" holds values such as '
            f'"{first}". Correct them, or name another column.'
        )
    return mapped_labels(floats_with_nan, found.values)


def _positive(weights: Array) -> Array:
    return np.where(weights > 0, weights, 1)


def check_weights(data: Dataset, request: Request) -> Dataset:
    if data.weights is None or request.skips(8 * data.shape[0]):
        return data
    return checked_weights(data, f'column "{request.options.weights}"')


def check_classes(data: Dataset, request: Request) -> Dataset:
    """Refuse a slip in the spelling of the target or the groups, which would split one in two."""
    notices = []
    for label in sorted({"target", "groups"} - request.optional - request.guessed):
        values = getattr(data, label)
        if label in request.options.labels and values is not None and values.dtype.kind == "O":
            counts = _class_counts(values)
            place = f'{data.name}, "{label}"'
            notices += check_spellings(place, counts, counts.__getitem__, request)
    return data.with_notices(*notices)


def _class_counts(texts: Any) -> dict[str, int]:
    """The rows of each text; or nothing, if a long vector has too many to be classes."""
    if not isinstance(texts, StoredLabels):
        return Counter(texts.tolist())
    if texts.levels is None or (found := tally(texts)) is None:
        return {}
    return dict(zip(found.values.tolist(), found.counts.tolist(), strict=True))


def categorical_names(data: Dataset, request: Request) -> list[str]:
    """The columns that are to become indicators."""
    if request.options.categorical != "auto":
        return list(dict.fromkeys(request.options.categorical))
    numbers = lookup_of(data)
    return [
        name
        for name in request.table_order
        if name in data.source_obs and name not in numbers.names
    ]


def with_categories(data: Dataset, request: Request) -> Dataset:
    """Add the indicators of the categorical columns, with the levels of the rows that are left."""
    options, categories, free_text, notices = request.options, [], [], []
    for name, found in row_annotations(
        data, categorical_names(data, request), "categorical"
    ).items():
        coded = found.as_category()
        data = replace(data, source_obs=data.source_obs | Annotations({name: coded}))
        coded = data.kept(coded)
        category = find_category(name, coded, options.max_levels)
        if options.categorical == "auto" and _is_free_text(coded, options.max_levels):
            free_text.append(name)
            continue
        _check_own_names(data, category)
        categories.append(category)
        assert coded.levels is not None
        counts = dict(zip(coded.levels.tolist(), coded.counts().tolist(), strict=False))
        present = [level for level, count in counts.items() if count]
        place = f'{data.name}, column "{name}"'
        notices += check_spellings(place, present, counts.__getitem__, request)
        if category.pooled:
            notices.append(
                f'{data.name}: the {counted(len(category.pooled), "rarest level")} of "{name}" are '
                f'pooled, to leave {options.max_levels}. "max_levels" sets that count.'
            )
    if categories and ANNOTATIONS in request.guessed:
        notices.append(f"{data.name}: levels are judged from a part of it. A run may find more.")
    why = 'as text that seldom repeats ("categorical" can name them)'
    notices += filter(None, [left_out(data.name, free_text, why)])
    data = data.with_notices(*notices)
    return with_indicators(data, categories, request.table_order) if categories else data


def _check_own_names(data: Dataset, category: Category) -> None:
    """A store may hold these very indicators already, which are then made afresh."""
    if data.columns is None or any(one.name == category.name for one in data.categories):
        return
    if taken := sorted(set(data.columns).intersection(category.indicators)):
        raise DataError(
            f'{data.name}: the column "{taken[0]}" has the name of a level of "{category.name}". '
            'Rename it, or "exclude" one of the two.'
        )


def _is_free_text(category: Annotation, max_levels: int) -> bool:
    counts = np.sort(category.counts()[:-1])[::-1]
    levels, rows = np.count_nonzero(counts), counts.sum()
    if not rows or levels > max(_FEW_LEVELS, _MOST_DISTINCT * rows):
        return True
    return bool(counts[:max_levels].sum() < _LEAST_COVERED * rows)
