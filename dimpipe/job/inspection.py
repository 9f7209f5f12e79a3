"""Describes a result, or how some data would be read."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dimpipe.errors import DataError
from dimpipe.io.options import Input
from dimpipe.job.config.document import Document
from dimpipe.job.config.overrides import overridden
from dimpipe.params import Section
from dimpipe.result.manifest import is_result, labelled_lines, read_manifest, summarize, under_label
from dimpipe.storage.paths import as_path
from dimpipe.units import GB, counted, first_few, format_size

if TYPE_CHECKING:
    from dimpipe.data.annotations import Annotations
    from dimpipe.data.dataset import Dataset

_MOST_SCANNED_BYTES = 1 * GB
_MOST_LISTED, _FEW_LISTED = 200, 10


class _Inspection(Section, title="inspect"):
    input: Input


def describe(path: str, overrides: Mapping[str, Any]) -> str:
    if is_result(folder := as_path(path)):
        manifest = read_manifest(folder)
        made = f"Made at {manifest['started']} by dimpipe {manifest['versions']['dimpipe']}."
        return f"{made}\n{summarize(folder, manifest)}"
    return _describe_data(input_options("inspect", path, overrides))


def input_options(command: str, path: str, overrides: Mapping[str, Any]) -> Input:
    document = overridden(Document(command, {"input": path}), overrides, ["input"])
    return document.validated(_Inspection).input


def scanned_rows(data: "Dataset") -> "Dataset":
    """As many of the first rows as can be looked through at once."""
    import numpy as np

    if data.source.nbytes <= _MOST_SCANNED_BYTES:
        return data
    height = max(data.shape[0] * _MOST_SCANNED_BYTES // data.source.nbytes, 1)
    return data.select_rows(np.arange(data.shape[0]) < height)


def _describe_data(options: Input) -> str:
    from dimpipe.data.dataset import ROW_LABELS
    from dimpipe.io.dispatch import open_input

    data = open_input(options)
    rows = [("data", f"{data.name}: {data.describe()}, {format_size(data.source.nbytes)}")]
    if data.grid is not None and len(data.grid.shape) > 1:
        rows.append(("each row", str(data.grid)))
    for label in ROW_LABELS:
        if (values := getattr(data, label)) is not None:
            rows.append((label, first_few(values, '"{}"', 6)))
    rows += under_label("obs", _annotations(data.obs)) + under_label("var", _annotations(data.var))
    rows += under_label("values", _ranges(data))
    return labelled_lines(rows + [("notice", notice) for notice in data.notices])


def _annotations(table: "Annotations") -> list[str]:
    """Each one's name, kind, and levels or range."""
    from dimpipe.data.conditions import describe_values

    opened = table.opened(list(table)[:_MOST_LISTED])
    longest = max(map(len, opened), default=0)
    lines = [
        f"{name:<{longest}}  {one.kind:<8}  {describe_values(one)}" for name, one in opened.items()
    ]
    return lines + [f"and {len(table) - len(opened):,} more"] * (len(table) > len(opened))


def _ranges(data: "Dataset") -> list[str]:
    """Each column's range and count of missing values. A code such as -999 stands out here."""
    import numpy as np

    from dimpipe.stats.column_stats import column_stats

    lines, (height, width), data = [], data.shape, scanned_rows(data)
    if data.shape[0] < height:
        lines.append(f"in the first {counted(data.shape[0], 'row')}:")
    try:
        found = column_stats(data)
    except DataError as error:  # an infinity, or damage: the rest is still worth showing
        return [str(error)]

    def span(columns: Any) -> str:
        lowest = np.fmin.reduce(found.lowest[columns])
        highest = np.fmax.reduce(found.highest[columns])
        missing = found.missing[columns].sum()
        return f"{lowest:.6g} to {highest:.6g}" + (f", {missing:,} missing" if missing else "")

    listed = width
    if width > _MOST_LISTED:
        listed = 0 if data.columns is None else _FEW_LISTED
    places = range(listed) if data.grid is None else data.grid.flat_indices[:listed]
    names = [str(name) for name in (places if data.columns is None else data.columns[:listed])]
    longest = max(map(len, names), default=0)
    lines += [f"{name:<{longest}}  {span([at])}" for at, name in enumerate(names)]
    if listed < width:
        rest = f"{width - listed:,} more" if listed else f"all {width:,}"
        lines.append(f"{rest} columns: {span(slice(listed, None))}")
    return lines
