"""Turns categorical annotations into indicator columns, for training and for new rows alike."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.concatenation import concatenate_tables
from dimpipe.data.dataset import Dataset
from dimpipe.data.levels import Spellings
from dimpipe.data.lookup import row_annotations
from dimpipe.data.schema import Category, Schema, default_names
from dimpipe.errors import listing
from dimpipe.storage.indicators import Indicators, Run, WithIndicators
from dimpipe.storage.labels import as_text
from dimpipe.units import counted


def find_category(name: str, annotation: Annotation, max_levels: int) -> Category:
    """The levels that occur, sorted. Past `max_levels`, the rarest are pooled."""
    coded = annotation.as_category()
    assert coded.levels is not None
    *counts, gaps = coded.counts()
    order = np.argsort(coded.levels, kind="stable")
    order = order[np.take(counts, order) > 0]
    own = np.ones(len(order), bool)
    if len(order) > max_levels:
        own[np.argsort(-np.take(counts, order), kind="stable")[max_levels - 1 :]] = False
    levels = as_text(coded.levels[order])
    return Category(name, tuple(levels[own]), tuple(levels[~own]), bool(gaps))


def with_unseen_levels(category: Category, count: int) -> Category:
    """For a plan: the category with made-up levels, to have so many."""
    unseen = (f"(unseen level {at})" for at in range(len(category.levels), count))
    return replace(category, levels=(*category.levels, *unseen))


def with_indicators(
    data: Dataset, categories: Sequence[Category], order: Sequence[str] = ()
) -> Dataset:
    """The dataset, which no step has edited, with these categories among its features.

    They take the place of any features that stood for them. `order` lists columns by name, to say
    where each category goes; without it, they come last.
    """
    names = [category.name for category in categories]
    coded = {name: one.as_category() for name, one in row_annotations(data, names).items()}
    data = replace(data, source_obs=Annotations(coded) | data.source_obs)
    data = _numbers_of(data, names)
    assert data.columns is not None and data.schema is not None
    stored = data.stored_columns()
    places = _places(data.columns, names, order)
    runs: list[Run] = []
    features: list[Array] = []  # positions among the numbers, followed by all the indicators
    columns, notices, start = data.columns.tolist(), [], 0
    owners: list[int] = []  # each indicator's category
    for at in np.argsort(places, kind="stable").tolist():
        category, annotation = categories[at], coded[names[at]]
        indicators = _indicators(category, annotation)
        runs += [*_consecutive(stored[start : places[at]]), indicators]
        features += [np.arange(start, places[at]), len(columns) + np.arange(indicators.width)]
        columns += category.indicators
        owners += [len(data.schema.categories) + at] * indicators.width
        notices += _new_levels(data, category, annotation)
        start = places[at]
    runs += _consecutive(stored[start:])
    taken = np.concatenate([*features, np.arange(start, len(stored))])
    schema = Schema(
        np.append(data.schema.types, [""] * len(owners)),
        np.append(data.schema.category_of, owners),
        (*data.schema.categories, *categories),
    )
    return replace(
        data,
        source=WithIndicators(data.source, runs),
        columns=np.array(columns, object)[taken],
        view=replace(data.view, columns=None),
        source_columns=None,
        grid=None,
        moments=None,
        schema=schema.select(taken),
        var=concatenate_tables([data.var, Annotations()], [len(stored), len(owners)]).select(taken),
        notices=(*data.notices, *notices),
    )


def _numbers_of(data: Dataset, categorical: list[str]) -> Dataset:
    """The features that stand for none of these columns, with names and a schema."""
    width = data.shape[1]
    columns = default_names(range(width)) if data.columns is None else data.columns
    schema = data.schema or Schema.of_types([""] * width)
    owners = schema.variable_names(columns)[schema.variables()]
    others = [at for at, owner in enumerate(owners) if owner not in categorical]
    return replace(data, columns=columns, schema=schema).select_columns(others)


def _places(columns: Array, categorical: list[str], order: Sequence[str]) -> list[int]:
    """How many of the columns come before each categorical one."""
    numbers, places, seen = set(columns), {}, 0
    for name in order:
        places[name] = seen
        seen += name in numbers
    return [min(places.get(name, len(columns)), len(columns)) for name in categorical]


def _consecutive(positions: Array) -> list[slice]:
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    return [slice(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]


def _levels_as_trained(category: Category, annotation: Annotation) -> list[str]:
    assert annotation.levels is not None
    return list(map(Spellings([*category.levels, *category.pooled]), as_text(annotation.levels)))


def _indicators(category: Category, annotation: Annotation) -> Indicators:
    """A new level counts as a rare one; where none were pooled, it has no indicator."""
    own, width = {level: at for at, level in enumerate(category.levels)}, len(category.indicators)
    other = len(own) if category.pooled else -1
    of_level = [own.get(level, other) for level in _levels_as_trained(category, annotation)]
    of_code = np.array([*of_level, width - 1 if category.has_gaps else -1])
    return Indicators(annotation.values, of_code, width)


def _new_levels(data: Dataset, category: Category, annotation: Annotation) -> list[str]:
    """A notice of the rows whose level the category was not made with."""
    levels, known = _levels_as_trained(category, annotation), {*category.levels, *category.pooled}
    new = np.array([*(level not in known for level in levels), not category.has_gaps])
    counts = data.kept(annotation).counts() * new
    if not counts.any():
        return []
    found = listing(np.append(levels, "no value")[counts > 0], 5)
    taken = "as a rare level" if category.pooled and counts[:-1].any() else "as none of the levels"
    return [
        f'{data.name}: "{category.name}" has a level that training did not see in '
        f"{counted(int(counts.sum()), 'row')} ({found}). It counts {taken}."
    ]
