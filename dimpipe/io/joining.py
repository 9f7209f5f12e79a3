"""Holds the annotations that a job uses to its `join`, as stacking does the features."""

from collections.abc import Sequence
from dataclasses import replace

from dimpipe.data.annotations import Annotations
from dimpipe.data.concatenation import all_gaps
from dimpipe.data.dataset import Dataset
from dimpipe.data.lookup import has_row_annotation
from dimpipe.errors import DataError
from dimpipe.io.request import Request
from dimpipe.io.tables.roles import left_out
from dimpipe.stats.column_stats import column_stats
from dimpipe.units import counted


def join_annotations(name: str, parts: Sequence[Dataset], request: Request) -> list[str]:
    """Refuse, leave out or count the annotations that only some parts have. Returns the notices."""
    options, notices = request.options, []
    automatic = list(request.table_order) if options.categorical == "auto" else []
    for column in dict.fromkeys([*automatic, *request.annotations]):
        others = [part for part in parts if column not in part.source_obs.kinds]
        if not 0 < len(others) < len(parts):
            continue
        having = next(part for part in parts if column in part.source_obs.kinds)
        for part in others:
            _check_not_numbers(part, column, having)
        if not (lacking := [part for part in others if not has_row_annotation(part, column)]):
            continue
        optional = "keep" in request.optional and column in options.keep
        if options.join == "exact" and not optional:
            raise DataError(
                f'{lacking[0].name} has no column "{column}", which {having.name} has. Add or '
                'rename it; or, to take it as missing there, set "join: outer" under "input".'
            )
        if options.join == "inner" and column in automatic:
            request.table_order.remove(column)
            notices.append(left_out(name, [column], "for being absent from some file"))
        else:
            notices.append(_absent(name, column, sum(part.shape[0] for part in lacking)))
    return notices


def _check_not_numbers(part: Dataset, column: str, having: Dataset) -> None:
    """A feature of that name passes only if it is empty, and so shows no type."""
    if part.columns is None or column not in part.columns or not part.source.readable:
        return
    values = part.select_columns([part.columns.tolist().index(column)])
    if column_stats(values).missing[0] < part.shape[0]:
        raise DataError(
            f'The column "{column}" holds numbers in {part.name}, but not in {having.name}. If '
            'they are codes, list it under "categorical"; otherwise correct or "exclude" it.'
        )


def with_absent_categories(data: Dataset, request: Request) -> Dataset:
    """New rows with gaps for each category of a model that, under `join: outer`, they lack."""
    absent = [one for one in request.options.categorical if not has_row_annotation(data, one)]
    if not absent or request.options.join != "outer":
        return data
    gaps = Annotations(dict.fromkeys(absent, all_gaps(data.source.shape[0])))
    notices = (_absent(data.name, column, data.shape[0]) for column in absent)
    return replace(data, source_obs=data.source_obs | gaps, notices=(*data.notices, *notices))


def _absent(name: str, column: str, rows: int) -> str:
    return f'{name}: "{column}" is absent from {counted(rows, "row")}, where it counts as missing.'
