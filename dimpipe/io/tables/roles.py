"""Decides which columns of a table are features, labels or neither, whatever its format."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from dimpipe.data.annotations import Annotations
from dimpipe.data.annotations import Kind as AnnotationKind
from dimpipe.data.dataset import Dataset
from dimpipe.data.schema import Schema
from dimpipe.errors import DataError, LeftOut, listing
from dimpipe.io.columns import ColumnLookup, Limits, check_rounding, option_name, select_from_matrix
from dimpipe.io.request import Request
from dimpipe.storage.flat import Transposed
from dimpipe.storage.labels import as_text
from dimpipe.storage.source import MemorySource, Source
from dimpipe.units import counted

Kind = Literal["number", "flag", "empty", "text"]

KEY = "key:"
"""The prefix of the labels that become a Dataset's `keys`: its columns that look like ids."""
OBS = "obs:"
"""The prefix of those that become annotations."""

_ROW_NAMES = re.compile(
    r"|row[._ ]?names?|Unnamed: 0(\.[0-9]+)?|\.\.\.1|__index_level_[0-9]+__|__null_dask_index__",
    re.IGNORECASE,
)
_NAMED_LIKE_AN_ID = re.compile(
    r"(?i:(.*[._ -]|patient|subject|sample|donor|person|user|customer)?id|id[._ -].*)|.*[a-z]I[Dd]"
)
# What featureCounts and its kin write beside the samples' counts.
_OF_A_GENE = re.compile(
    r"(?i)(gene|chrom|tx|transcript|exon|effective|eff)?[._ ]?(chr|chrom|chromosome|start|end|stop"
    r"|length|width|strand)([._ ]?pos(ition)?)?"
)


@dataclass(frozen=True)
class Column:
    """What a table's first rows show of one column."""

    name: str
    kind: Kind
    whole: bool = False
    """Whether it holds only integers."""
    distinct: bool = False
    """Whether every row has a value of its own."""
    limits: Limits | None = None
    """Its least and greatest integers, if they are too long for float64."""
    dated: bool = False
    """Whether its "text" is dates."""
    dtype: str = ""
    """NumPy's name for the type of its numbers, if the format has types."""
    like_dates: bool = False
    """Whether its numbers are all as dates would be, though its name does not say so."""
    varied: bool = False
    """Whether nearly every row has a value of its own."""

    @property
    def annotation_kind(self) -> AnnotationKind:
        if self.kind == "text":
            return "date" if self.dated else "text"
        return "number" if self.kind == "number" else "category"

    @property
    def type_name(self) -> str:
        """For a `Schema`. From text, "int64" only says that the first rows are whole."""
        if self.dtype or self.kind == "flag":
            return self.dtype or "bool"
        return "int64" if self.whole and self.kind == "number" else ""


@dataclass(frozen=True)
class Roles:
    """The positions of a table's features and labels, and notices of the columns left out."""

    features: list[int]
    labels: dict[str, int]
    notices: tuple[str, ...]
    categorical: tuple[int, ...] = ()
    """The columns that are to become indicators."""


def assign_roles(name: str, columns: Sequence[Column], request: Request) -> Roles:
    """Choose the labels and features. Text and ids are features only if the user names them."""
    if request.labels_only:
        return Roles([], _labels_of_label_file(name, columns, request), ())
    lookup = _lookup(name, columns)
    names = lookup.names
    labels = _named_labels(lookup, request)
    chosen, named, excluded = _selection(lookup, request)
    all_keys = _keys(columns)
    labels = _with_id_column(columns, all_keys, labels, named - excluded, request)
    apart = set() if request.options.transpose else request.set_apart
    wanted = named if request.wanted else set()  # a model's columns stay features
    taken = excluded | set(labels.values())
    categorical = _categorical(columns, [at for at in chosen if at not in taken], request)
    taken |= {*categorical, *(at for at in chosen if names[at] in apart and at not in wanted)}
    chosen = [at for at in chosen if at not in taken]

    # A named column of text is read as numbers, so that the error shows its first cell.
    text = [at for at in chosen if at not in named and columns[at].kind == "text"]
    keys = sorted(set(chosen).intersection(all_keys) - named)
    keys = [at for at in keys if columns[at].kind == "number"]
    blank = [at for at in chosen if not names[at] and columns[at].kind == "empty"]
    turned = set(chosen).difference(named, text) if request.options.transpose else ()
    of_genes = [at for at in sorted(turned) if _OF_A_GENE.fullmatch(names[at])]
    unused = {*text, *keys, *blank, *of_genes}
    features = [at for at in chosen if at not in unused]
    if not (features or categorical or request.wanted):
        raise DataError(
            f"{name} has no column of numbers to use: it has {listing(names)}. Check "
            '"columns" and "exclude", or set "categorical: auto"; if cells were not told apart, '
            'set "separator" under "input".'
        )
    notices = [
        left_out_as_text(name, [names[at] for at in text]),
        left_out(name, [names[at] for at in keys], 'as ids ("columns" can name them)'),
        left_out(name, [names[at] for at in of_genes], 'as no samples ("columns" can name them)'),
        _like_dates(name, [names[at] for at in features if columns[at].like_dates]),
        *check_rounding(name, ((names[at], columns[at].limits) for at in features)),
    ]
    if request.options.categorical:
        used = {*features, *categorical}
        in_order = (names[at] for at in _selection(lookup, request)[0] if at in used)
        known = set(request.table_order)
        request.table_order.extend(one for one in in_order if one not in known)
    return Roles(features, labels, tuple(filter(None, notices)), tuple(categorical))


def _like_dates(name: str, columns: Sequence[str]) -> str:
    notice = f'{name}: the numbers of {listing(columns)} may be dates. If so, "exclude" them.'
    return notice if columns else ""


def _categorical(columns: Sequence[Column], chosen: list[int], request: Request) -> list[int]:
    """Those that `categorical` names; for auto, text and flags that are no ids or dates."""
    asked = request.options.categorical
    if not asked or request.options.transpose:
        return []
    if asked != "auto":
        return [at for at, column in enumerate(columns) if column.name in asked]
    others = {*_keys(columns)}
    return [
        at
        for at in chosen
        if columns[at].kind in ("text", "flag") and not columns[at].dated
        if at not in others and columns[at].name not in request.set_apart
    ]


def other_columns(columns: Sequence[Column], features: Collection[int]) -> dict[str, int]:
    """The position of each named column that is no feature. Of two with one name, the first."""
    used, found = set(features), {}
    for at, column in enumerate(columns):
        if at not in used and column.name and column.name not in found:
            found[column.name] = at
    return found


def with_annotations(roles: Roles, columns: Sequence[Column], request: Request) -> Roles:
    """Add to the labels the columns that will be asked for, so that one reading gathers them."""
    asked = set(request.annotations)
    annotations = {
        OBS + name: at
        for name, at in other_columns(columns, roles.features).items()
        if name in asked or at in roles.categorical or (request.keys and columns[at].dated)
    }
    return replace(roles, labels=roles.labels | annotations)


def no_features(name: str, rows: int) -> Source:
    """The source of a table that is read for its labels or its categories alone."""
    return MemorySource(np.broadcast_to(0.0, (rows, 1)), name)


def table_dataset(
    source: Source, columns: Sequence[Column], roles: Roles, **fields: Any
) -> Dataset:
    """A table's features with their names and types. If it has none, `source` is `no_features`."""
    features = [columns[at] for at in roles.features]
    if not features:
        nameless = Dataset(source, np.array([""], object), schema=Schema.of_types([""]), **fields)
        return nameless.select_columns([])
    names = np.array([column.name for column in features], object)
    schema = Schema.of_types([column.type_name for column in features])
    return Dataset(source, names, schema=schema, **fields)


def find_labels(name: str, columns: Sequence[Column], request: Request) -> dict[str, int]:
    """The positions of the labels, in a table whose columns are not to be features."""
    labels = _named_labels(_lookup(name, columns), request)
    return _with_id_column(columns, _keys(columns), labels, set(), request)


def _lookup(name: str, columns: Sequence[Column]) -> ColumnLookup:
    return ColumnLookup(name, len(columns), [column.name for column in columns])


def _selection(lookup: ColumnLookup, request: Request) -> tuple[list[int], set[int], set[int]]:
    """The columns that are chosen, those of them named one by one, and those that are excluded."""
    options, wanted = request.options, request.wanted
    # Under `transpose`, the wanted names are those of the table's rows.
    if wanted is not None and wanted.names is not None and not options.transpose:
        chosen = wanted.positions(lookup.file, list(lookup.names))
        return chosen, set(chosen), set()
    selectors = options.columns or []
    chosen = lookup.select(selectors, "columns") if selectors else list(range(lookup.width))
    named = {at for one in selectors if isinstance(one, str) for at in lookup.find(one)}
    return chosen, named, set(lookup.select(options.exclude, "exclude"))


def _labels_of_label_file(name: str, columns: Sequence[Column], request: Request) -> dict[str, int]:
    """The ids and values in a table of labels. A lone column beside the ids need not be named."""
    labels = find_labels(name, columns, request)
    if len(columns) == 1:
        labels = {"target": 0}
    keys = [at for at in _keys(columns) if at not in labels.values()]
    if "ids" not in labels and keys and any(column.name == "file" for column in columns):
        labels["ids"] = keys[0]  # they may repeat between the files that it names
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
    if "target" not in labels:
        labels["target"] = others[0]
    request.label_columns[labels["target"]] = columns[labels["target"]].name
    return labels


def with_keys(name: str, roles: Roles, columns: Sequence[Column], request: Request) -> Roles:
    """Add to the labels the columns whose repeats should be looked for, unless excluded."""
    options = request.options
    if not request.keys or options.transpose:
        return roles
    lookup = _lookup(name, columns)
    used = {*roles.features, *(at for label, at in roles.labels.items() if label != "ids")}
    for selector in options.exclude:
        with suppress(DataError):  # of several files, not all need have it
            used.update(lookup.select([selector], "exclude"))
    joined = any(file.id for file in options.label_files)
    named = roles.labels.get("ids") if "ids" in request.own_labels or joined else None
    keys = {
        KEY + column.name: at
        for at, column in enumerate(columns)
        if at == named or (named_like_an_id(column.name) and _is_key(column, leading=False))
        if at not in used
    }
    return replace(roles, labels=roles.labels | keys)


def dataset_fields(labels: dict[str, Any], request: Request) -> dict[str, Any]:
    """Gathered labels as the keywords of a Dataset. Placeholders for keys are dropped."""
    fields: dict[str, Any] = {"keys": {}}
    obs = {label[len(OBS) :]: one for label, one in labels.items() if label.startswith(OBS)}
    fields["source_obs"] = Annotations(obs)
    for label, values in labels.items():
        if label.startswith(OBS):
            continue
        if not label.startswith(KEY):
            fields[label] = values
        elif label not in request.guessed:
            fields["keys"][label.removeprefix(KEY)] = values
    return fields


def left_out(name: str, columns: Sequence[str], why: str, advice: str = "") -> str:
    """A notice of the columns that are left out, or "" if there are none."""
    if not columns:
        return ""
    count = counted(len(columns), "column")
    notice = LeftOut(f"{name}: {count} left out {why}: {listing(columns)}. {advice}".rstrip())
    notice.columns, notice.why = list(columns), why
    return notice


def left_out_as_text(name: str, columns: Sequence[str]) -> str:
    advice = '"categorical" makes features of text; "keep" carries any along.'
    return left_out(name, columns, "as text or dates", advice)


def _named_labels(lookup: ColumnLookup, request: Request) -> dict[str, int]:
    """The positions of the labels that options name. Under `transpose`, only ids are a column."""
    labels = {
        label: lookup.one(column, option_name(label))
        for label, column in request.own_labels.items()
        if label == "ids" or not request.options.transpose
        if label not in request.optional or column in lookup.names
    }
    for other in request.options.label_files:
        # A file that is joined by "name" is joined to the column "name" here.
        if other.id is not None and other.id in lookup.names:
            labels.setdefault("ids", lookup.one(other.id, "id"))
    return labels


def _keys(columns: Sequence[Column]) -> list[int]:
    """The positions of the columns that identify rows."""
    first_named = next((at for at, column in enumerate(columns) if column.name), 1)
    return [at for at, column in enumerate(columns) if _is_key(column, leading=at < first_named)]


def _is_key(column: Column, *, leading: bool) -> bool:
    """Whether a column holds row names, or is named like an id and holds no measurements.

    A `leading` column comes before every named one, where pandas and R write their row names.
    """
    if column.kind == "empty":
        return False
    if _ROW_NAMES.fullmatch(column.name) and (column.name or leading or column.kind == "text"):
        return True
    if column.name == "index":  # as pandas' reset_index leaves it
        return column.whole and column.distinct
    return named_like_an_id(column.name) and (column.whole or column.kind == "text")


def named_like_an_id(name: str) -> bool:
    return bool(_NAMED_LIKE_AN_ID.fullmatch(name))


def _with_id_column(
    columns: Sequence[Column],
    keys: list[int],
    labels: dict[str, int],
    features: set[int],
    request: Request,
) -> dict[str, int]:
    """The labels, with the likeliest column as the ids if no option names one."""
    if "ids" in labels:
        return labels
    taken = features | set(labels.values())
    keys = [at for at in keys if at not in taken]
    distinct = [at for at in keys if columns[at].distinct]
    # A column called "id" says more than the row numbers that R or pandas wrote beside it.
    candidates = [at for at in distinct if columns[at].name.lower() == "id"]
    candidates += [at for at in keys if _ROW_NAMES.fullmatch(columns[at].name)]
    candidates += distinct
    if columns and 0 not in taken and (first := columns[0]).kind == "text":
        # Names such as genes' symbols repeat now and then.
        names = request.options.transpose or (first.varied and not first.dated)
        candidates += [0] * (first.distinct or names)
    return labels | {"ids": candidates[0]} if candidates else labels


def oriented(data: Dataset, request: Request) -> Dataset:
    """The table with samples as rows, and with the columns that a model wants.

    Under `transpose`, the header gives the ids, and the ids give the columns' names.
    """
    if not request.options.transpose:
        return data if request.wanted is None else request.wanted.taken_from(data)
    if data.view.columns is not None and data.notices:
        raise DataError(f'{data.name}: {data.notices[-1]} Name them under "exclude".')
    names = None if data.ids is None else as_text(np.asarray(data.ids))
    turned = Dataset(
        Transposed(data.source), names, data.columns, notices=data.notices, var=data.source_obs
    )
    labels = {label: row for label, row in request.own_labels.items() if label != "ids"}
    return select_from_matrix(turned, request.with_options(columns=None, exclude=[]), labels)
