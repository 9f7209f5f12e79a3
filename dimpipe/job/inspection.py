"""Describes a result, or how some data would be read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dimpipe.declare import Section
from dimpipe.errors import listing
from dimpipe.job.document import Document
from dimpipe.job.overrides import override
from dimpipe.readers.options import Input
from dimpipe.result.manifest import find_manifest
from dimpipe.result.summary import labelled_lines, summarize
from dimpipe.units import format_size


class _Inspection(Section, title="inspect"):
    input: Input


def describe(path: str, overrides: Mapping[str, Any]) -> str:
    if (manifest := find_manifest(Path(path))) is not None:
        made = f"Made at {manifest['started']} by dimpipe {manifest['versions']['dimpipe']}."
        return f"{made}\n{summarize(Path(path), manifest)}"
    document = Document("inspect", {"input": path})
    for address, value in overrides.items():
        override(document, address, value, ["input"])
    return _describe_data(document.validated(_Inspection).input)


def _describe_data(options: Input) -> str:
    from dimpipe.core.dataset import ROW_LABELS
    from dimpipe.readers.dispatch import open_input

    data = open_input(options)
    rows = [("data", f"{data.name}: {data.describe()}, {format_size(data.source.nbytes)}")]
    if min(data.source.grain) > 1:
        rows.append(("chunks", "{:,} x {:,}".format(*data.source.grain)))
    for label in ("columns", *ROW_LABELS):
        if (values := getattr(data, label)) is not None:
            rows.append((label, listing(values[:6]) + ", ..." * (len(values) > 6)))
    return labelled_lines(rows + [("notice", notice) for notice in data.notices])
